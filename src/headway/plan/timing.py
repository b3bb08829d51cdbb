"""The seconds of a step, by what they are spent on."""

from collections import defaultdict
from typing import NamedTuple

from headway.config.settings import Remat
from headway.plan.links import Group
from headway.plan.sheets import Hardware
from headway.plan.work import Pass, Schedule, Work
from headway.sharding.table import Sizes


class Constants(NamedTuple):
    """All that is fitted. `python -m benchmarks.published` finds them."""

    gpu: float
    """The share of a GPU's peak rate that products and attention reach together. A CPU is given the same."""
    tpu: float
    links: float
    """The share of a link's bandwidth that collectives reach."""


FITTED = Constants(gpu=0.51, tpu=0.72, links=0.66)
# A value is written, read by the next op and read again in the backward pass; its gradient is written and read.
CROSSINGS = 5
# The float32 weight is read and written, and its gradient is read twice: once for the norm.
UPDATE_BYTES = 16
# Of what both passes spend on these, the share of the forward one.
FORWARD_SHARES = {"memory bus": 2 / CROSSINGS, "tensor": 2 / 5, "sequence": 1 / 2, "expert": 1 / 2}


class Timer:
    """Times the steps that one mesh can run."""

    def __init__(self, work: Work, hardware: Hardware, sizes: Sizes, constants: Constants = FITTED) -> None:
        self._work, self._hardware, self._sizes = work, hardware, sizes
        share = constants.tpu if hardware.platform == "tpu" else constants.gpu
        self._wide = share * hardware.flops(work.precision.dtype.name)
        self._narrow = share * hardware.flops(work.precision.compute)
        self._bus = 1e9 * hardware.memory_bandwidth
        self._teacher = Timer(work.teaching, hardware, sizes, constants) if work.teaching else None

        def along(*axes: str) -> Group:
            return Group(hardware, sizes, axes, constants.links)

        self._along = {axis: along(axis) for axis in ("stage", "fsdp", "expert", "sequence", "tensor")}
        self._outside = along("stage", "fsdp")
        self._everyone = along(*sizes)
        self._summing_gradients = sum(
            2 * along(*(axis for axis in sizes if axis not in split)).gather(4 * numbers)
            for split, numbers in work.held(sizes).by_axes.items()
        )

    def seconds(self, remat: Remat, schedule: Schedule, rows: int) -> tuple[dict[str, float], str]:
        """Parts that add up to the step, and the name of what bounds it."""
        work, held = self._work, self._work.held(self._sizes)
        spent: dict[str, float] = defaultdict(float)
        # The weights' traffic, and the host's, can run beside the rest.
        beside: dict[str, float] = defaultdict(float)
        for part in schedule.passes:
            times = schedule.rounds * part.ticks * part.repeats
            for name, seconds in self._of_period(part, remat).items():
                spent[name] += times * seconds * part.busy
                spent["bubble"] += times * seconds * (1 - part.busy)
            group = self._along["fsdp"] if part.is_pipelined else self._outside
            each = self._weight_traffic(group, part.weights / part.blocks, gathers=2)
            beside["fsdp"] += times * part.blocks * each
            if remat == "offload":
                kept = part.tokens / self._sizes["tensor"] * part.period.products * work.value_bytes
                beside["offload"] += times * 2 * kept / (1e9 * self._hardware.host_bandwidth)
            if part.is_pipelined:
                spent["stage"] += schedule.rounds * self._stage_traffic(part, schedule)
        # DPO finds a trained head's logits twice: its gradient waits for each pair's margin.
        products = 2 + work.trains_head * (1 + work.config.data.pairs)
        head = (
            schedule.tokens / self._sizes["tensor"] * 2 * products * work.model.vocab_size * work.model.width
        )
        spent["compute"] += schedule.rounds * head / self._wide
        spent["tensor"] += schedule.rounds * 4 * self._along["tensor"].gather(self._stream(schedule.tokens))
        beside["fsdp"] += schedule.rounds * self._weight_traffic(self._outside, held.tables, gathers=1)
        if self._teacher and schedule.teacher:
            spent["teacher"], gathering = self._teacher.forward_seconds(schedule.teacher)
            beside["fsdp"] += gathering
        # With several rounds, each reads its float32 gradient, and reads and writes the running sum.
        summing = 12 * schedule.rounds * (schedule.rounds > 1)
        spent["memory bus"] += (
            (UPDATE_BYTES + summing) * held.trainable + 2 * held.update.state_bytes
        ) / self._bus
        spent["optimizer"] = held.update.flops / self._wide
        if held.update.traded:
            spent["optimizer"] += self._everyone.exchange(held.update.traded * work.value_bytes)
        # The sum over copies of the model waits for the last microbatch.
        spent["data"] = self._summing_gradients

        empty = spent["compute"] * (1 - work.batch / rows)
        spent["compute"] -= empty
        spent["empty rows"] = empty
        # An accelerator's other work hides so much of the traffic beside it.
        cover = 0 if self._hardware.platform == "cpu" else sum(spent.values()) - spent["data"]
        for name, seconds in beside.items():
            # Nothing hides the first block's.
            spent[name] = max(seconds - cover, seconds / len(work.model.blocks))
        limits = spent | {name: seconds for name, seconds in beside.items() if seconds > cover}
        bound = max(limits, key=limits.__getitem__)
        return {name: seconds for name, seconds in spent.items() if seconds}, bound

    def forward_seconds(self, schedule: Schedule) -> tuple[float, float]:
        """Of a model with no backward pass: all that the step waits for, and the gathering of its weights."""
        work, tensor = self._work, self._sizes["tensor"]
        spent = schedule.tokens / tensor * 2 * work.model.vocab_size * work.model.width / self._wide
        gathering = self._outside.gather(work.held(self._sizes).tables * work.value_bytes)
        for part in schedule.passes:
            period, both_ways = part.period, self._of_period(part, "none")
            products = (
                period.wide_flops + period.mixing_flops
            ) / self._wide + period.narrow_flops / self._narrow
            others = sum(share * both_ways.get(name, 0) for name, share in FORWARD_SHARES.items())
            spent += part.ticks * part.repeats * (part.tokens / tensor * products + others)
            spent += self._stage_traffic(part, schedule) / 2 if part.is_pipelined else 0
            group = self._along["fsdp"] if part.is_pipelined else self._outside
            each = group.gather(part.weights / part.blocks * work.value_bytes)
            gathering += part.ticks * part.repeats * part.blocks * each
        return schedule.rounds * spent, schedule.rounds * gathering

    def _of_period(self, part: Pass, remat: Remat) -> dict[str, float]:
        period, along, value_bytes = part.period, self._along, self._work.value_bytes
        own, trained = part.tokens / self._sizes["tensor"], self._work.trained_share
        products = own * (period.wide_flops / self._wide + period.narrow_flops / self._narrow)
        redone = products * (1 - period.final_flops / (period.wide_flops + period.narrow_flops or 1))
        mixing = own * period.mixing_flops / self._wide
        # `tensor` leaves whole the rows that go to experts.
        moved = own * period.values + (part.tokens - own) * period.routed
        values = moved * value_bytes * CROSSINGS / self._bus
        is_redone, is_all_redone = remat != "none", remat == "full"
        seconds = {
            # Attention's backward pass finds the scores again, which is half a forward pass.
            "compute": (2 + trained) * products + 3.5 * mixing,
            "remat": is_all_redone * redone + is_redone * (mixing + values * 2 / CROSSINGS),
            # Two products read a weight. One that is trained is also cast, and given a float32 gradient.
            "memory bus": values
            + part.weights * (2 * value_bytes + trained * (8 + 2 * value_bytes)) / self._bus,
        }
        if along["tensor"].size > 1:
            # A gather and a scatter each way, and the gather again, whose result no policy keeps.
            collectives = 5 * period.splits + is_all_redone * (period.splits - period.final_splits)
            seconds["tensor"] = collectives * along["tensor"].gather(self._stream(part.tokens))
        if along["sequence"].size > 1:
            keys = along["sequence"].gather(own * along["sequence"].size * period.keys * value_bytes)
            recurrent = along["sequence"].exchange(own * period.recurrent * value_bytes)
            seconds["sequence"] = (2 + is_redone) * (keys + recurrent)
        if along["expert"].size > 1 and period.routers:
            if self._hardware.platform == "cpu":
                each = along["expert"].gather(along["expert"].size * self._stream(part.tokens))
            else:
                each = along["expert"].exchange(part.tokens * period.routed / period.routers * value_bytes)
            # There and back in each pass. Remat needs the experts' inputs again, but not their outputs.
            seconds["expert"] = period.routers * (4 + is_redone) * each
        return seconds

    def _weight_traffic(self, group: Group, weights: float, gathers: int) -> float:
        """A block is gathered again for the backward pass, and a table is not. Gradients return in float32."""
        gradients = group.gather(4 * weights * self._work.trained_share)
        return gathers * group.gather(weights * self._work.value_bytes) + gradients

    def _stage_traffic(self, part: Pass, schedule: Schedule) -> float:
        stages, tensor = self._along["stage"], self._sizes["tensor"]
        handing_on = part.ticks * stages.shift(self._stream(part.tokens) / tensor)
        in_and_out = 2 * stages.gather(self._stream(schedule.tokens) * stages.size / tensor)
        weights = part.is_padded * stages.exchange(4 * part.repeats * part.weights / self._sizes["fsdp"])
        return 2 * (handing_on + in_and_out + weights)

    def _stream(self, tokens: float) -> float:
        return tokens * self._work.model.width * self._work.value_bytes
