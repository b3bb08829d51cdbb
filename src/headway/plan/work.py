"""What a model asks of a device for each token, derived from the descriptions of its parameters and layers."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from headway import models, sharding
from headway.config import Config
from headway.errors import InputError
from headway.layers import Attention, Block, Experts, GatedDelta, LatentAttention, Layer, Residual
from headway.models import Model
from headway.models.model import Segment
from headway.params import Param
from headway.plan.defaults import precision_of
from headway.plan.updating import Update, cost_of_update
from headway.sharding.padding import length_multiple
from headway.sharding.placement import DEFAULTS
from headway.sharding.table import Sizes


class Period(NamedTuple):
    """The blocks that a segment of the model repeats, for one token of a full row.

    FLOPs are those of the forward pass. Other amounts are counts of numbers, not bytes.
    """

    wide_flops: float
    """Of the products with weights, other than those in eight bits."""
    narrow_flops: float
    """Of the products that are in eight bits."""
    final_flops: float
    """Of the products whose results only join the stream as a block ends. No remat needs them again."""
    mixing_flops: float
    """Of attention and recurrences."""
    values: float
    """What the backward pass needs."""
    products: float
    """What selective remat keeps of that."""
    largest_block: float
    """The `values` of the block that has most."""
    splits: int
    """How often `tensor` splits a product by columns, and the next by rows."""
    final_splits: int
    """Those of them that end a block."""
    keys: float
    """Keys and values, which `sequence` gathers."""
    recurrent: float
    """Inputs and outputs of a recurrence, which `sequence` exchanges."""
    routed: float
    """Copies of the token that go to experts."""
    expert_hidden: float
    """The hidden features of those copies."""
    routers: int


class Held(NamedTuple):
    """How many of a model's numbers one device holds."""

    trainable: int
    by_axes: dict[frozenset[str], int]
    """The trainable ones, by the axes that split them. Their gradients are summed over the others."""
    frozen_bytes: int
    halved: int
    """Those of the blocks that are frozen in bfloat16."""
    update: Update
    narrowed: int
    """Those that also have a copy in eight bits."""
    blocks: tuple[float, ...]
    """For each segment, one repeat's once they are gathered."""
    largest_block: float
    tables: int
    """Those outside the blocks, once gathered."""
    largest_table: int


@dataclass(frozen=True)
class Pass:
    """A device runs `repeats` of a period on `tokens` tokens, `ticks` times in each round of microbatches."""

    period: Period
    blocks: int
    weights: float
    repeats: int
    ticks: int
    tokens: float
    """Of all the devices along `tensor` together."""
    busy: float
    """The share that is not a pipeline's bubble."""
    is_pipelined: bool
    is_padded: bool
    """The repeats do not divide among the stages, which therefore trade their weights in each round."""


class Schedule(NamedTuple):
    """What one device does in a step."""

    rounds: int
    """Of microbatches. Outside a pipeline, a round is one microbatch."""
    tokens: float
    """Of a round, outside the pipeline."""
    passes: list[Pass]
    teacher: "Schedule | None" = None


class Work:
    """A model and the settings that define its result, summed up once for all the layouts that are tried."""

    def __init__(self, model: Model, config: Config, teacher: Model | None = None) -> None:
        self.model, self.config, self.teacher = model, config, teacher
        # The user's rules name the weights of the model that is trained.
        self.teaching = Work(teacher, config.model_copy(update={"sharding": DEFAULTS})) if teacher else None
        """The teacher's work, of which only the forward pass is done."""
        self.precision = precision_of(config)
        self.value_bytes = self.precision.dtype.itemsize
        self.length, self.batch = config.data.seq_len, config.train.batch_size
        self.params = model.params
        # No checkpoint holds fixed weights.
        moments = cost_of_update(
            config.optimizer, self.params, sharding.placements(self.params, {})
        ).state_bytes
        self.saved_bytes = moments + sum(4 * it.size for it in self.params.values() if not it.fixed_as)
        fixed = (it.size * it.itemsize for it in self.params.values() if it.fixed_as)
        self.state_bytes = self.saved_bytes + sum(fixed)
        matrices = [it for it in self.params.values() if it.decays and it.layers]
        own = sum(it.size for it in matrices if not it.belongs_to)
        self.trained_share = sum(it.size for it in matrices if it.is_trained) / own if own else 1.0
        """Of the blocks' matrices, the share that needs a gradient. Adapters count by their size."""
        self.trains_head = any(
            it.is_trained and model.head_weight_name in (name, it.belongs_to)
            for name, it in self.params.items()
        )
        self.periods = [self._period(segment) for segment in model.segments]
        self.has_experts = any(period.routers for period in self.periods)
        self.row_flops = models.training_flops(model, np.array([self.length]), self.length)
        if self.teaching:
            self.state_bytes += self.teaching.state_bytes
            self.row_flops += self.teaching.row_flops
            self.has_experts |= self.teaching.has_experts
        self.blocks_split = not model.unaware
        self._pipelined = [segment == model.pipelined for segment in model.segments]
        self._held: dict[tuple[int, ...], Held] = {}
        # A rule that is wrong on every mesh is reported as it is.
        self.held(dict.fromkeys(sharding.MESH_AXES, 1))

    def layout_faults(self, sizes: Sizes) -> list[str]:
        return models.layout_faults(self.model, sizes, self.teacher)

    def rule_faults(self, sizes: Sizes) -> list[str]:
        """Why the user's `sharding.rules` cannot be kept on this mesh. Empty if they can."""
        try:
            if self.config.sharding.rules:
                self.held(sizes)
        except InputError as error:
            return [str(error).partition(". ")[0]]
        return []

    def held(self, sizes: Sizes) -> Held:
        # Only a user's rules can put a weight on the other axes, and only Muon shares its work over them.
        uses_all = self.config.sharding.rules or self.config.optimizer.name == "muon"
        axes = sizes if uses_all else ("stage", "fsdp", "expert", "tensor")
        key = tuple(sizes[axis] for axis in axes)
        if key not in self._held:
            self._held[key] = self._count_held(sizes)
        return self._held[key]

    def schedule(self, sizes: Sizes, microbatches: int, rows: int) -> Schedule:
        stages = sizes["stage"]
        rounds, in_flight = sharding.rounds(microbatches, stages)
        length = self.length + -self.length % length_multiple(sizes)
        tokens = rows * length / (sizes["data"] * sizes["fsdp"] * sizes["expert"] * sizes["sequence"])
        outside = tokens / stages / rounds
        repeated = 1 if self.blocks_split else sizes["tensor"] * sizes["sequence"]
        passes = []
        for segment, period, weights, piped in zip(
            self.model.segments, self.periods, self.held(sizes).blocks, self._pipelined, strict=True
        ):
            repeats, ticks, own, busy = segment.repeats, 1, outside, 1.0
            if piped := piped and stages > 1:
                repeats, own = math.ceil(repeats / stages), tokens / microbatches
                # The last stages may hold nothing but padding, and no tick waits for those.
                ticks = in_flight + (segment.repeats - 1) // repeats
                busy = in_flight / ticks * segment.repeats / (repeats * stages)
            padded, blocks = piped and segment.repeats % stages > 0, len(segment.period)
            passes.append(Pass(period, blocks, weights, repeats, ticks, own * repeated, busy, piped, padded))
        return Schedule(
            rounds,
            outside,
            passes,
            self.teaching.schedule(sizes, microbatches, rows) if self.teaching else None,
        )

    def _period(self, segment: Segment) -> Period:
        blocks = segment.period
        params = [block.params() for block in blocks]
        matrices = [param for own in params for param in own.values() if param.decays]
        narrowed = [own[name] for own in params for name in self.precision.narrowed(own)]
        narrow = sum(2 * param.size * param.active for param in narrowed)
        layers = [layer for block in blocks for layer in block.walk()]
        experts = [layer for layer in layers if isinstance(layer, Experts)]
        final = [param for block in blocks for param in _final_products(block)]
        return Period(
            wide_flops=sum(2 * param.size * param.active for param in matrices) - narrow,
            narrow_flops=narrow,
            final_flops=sum(2 * param.size * param.active for param in final),
            mixing_flops=sum(block.mixing_flops(np.array([self.length])) for block in blocks) / self.length,
            values=sum(block.kept_values(selective=False) for block in blocks),
            products=sum(block.kept_values(selective=True) for block in blocks),
            largest_block=max(block.kept_values(selective=False) for block in blocks),
            splits=sum(map(_closes, matrices)),
            final_splits=len(final),
            keys=sum(map(_keys_and_values, layers)),
            recurrent=sum(
                2 * (layer.key_heads * layer.key_size + layer.heads * layer.value_size)
                for layer in layers
                if isinstance(layer, GatedDelta)
            ),
            routed=sum(layer.router.active * layer.router.width for layer in experts),
            expert_hidden=sum(layer.router.active * layer.hidden for layer in experts),
            routers=len(experts),
        )

    def _count_held(self, sizes: Sizes) -> Held:
        placed = sharding.placements(self.params, sizes, self.config.sharding, whole=not self.blocks_split)
        own = {name: math.prod(placement.device_shape) for name, placement in placed.items()}
        seen: dict[range | None, int] = {}
        by_axes: Counter[frozenset[str]] = Counter()
        for name, param in self.params.items():
            shape = placed[name].seen_shape
            seen[param.layers] = seen.get(param.layers, 0) + math.prod(shape[1:] if param.layers else shape)
            if param.is_trained:
                by_axes[frozenset(chain(*placed[name].stored))] += own[name]
        trainable = by_axes.total()
        blocks = [[seen.get(layers, 0) for _, layers in segment.members()] for segment in self.model.segments]
        return Held(
            trainable=trainable,
            by_axes=by_axes,
            update=cost_of_update(self.config.optimizer, self.params, placed),
            frozen_bytes=sum(
                own[name] * it.itemsize for name, it in self.params.items() if not it.is_trained
            ),
            halved=sum(
                own[name] for name, it in self.params.items() if it.layers and it.fixed_as == "bfloat16"
            ),
            narrowed=sum(
                own[name] for name in self.precision.narrowed(self.params) if self.params[name].itemsize > 1
            ),
            blocks=tuple(map(sum, blocks)),
            largest_block=max(map(max, blocks)),
            tables=seen[None],
            largest_table=max(
                math.prod(placed[name].seen_shape) for name, it in self.params.items() if it.layers is None
            ),
        )


def _final_products(block: Layer) -> list[Param]:
    last = block.layers[-1] if isinstance(block, Block) else None
    if not isinstance(last, Residual) or last.after:
        return []
    return [param for param in last.params().values() if _closes(param)]


def _closes(param: Param) -> bool:
    """Whether it is the weight that `tensor` splits by rows."""
    return param.axes[-2:] in (("embed", "heads"), ("embed", "mlp"))


def _keys_and_values(layer: Layer) -> int:
    if isinstance(layer, Attention):
        return 2 * layer.kv_heads * layer.head_size
    if isinstance(layer, LatentAttention):
        return layer.heads * (layer.plain_size + layer.rope.size + layer.value_size)
    return 0
