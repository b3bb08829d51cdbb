import math
from types import SimpleNamespace

import pytest

from headway import InputError, models
from headway.config import load
from headway.plan.hardware import local_hardware
from headway.plan.links import Group
from headway.plan.planning import make_plan
from headway.plan.sheets import GIB, data_sheet
from headway.plan.timing import FITTED
from headway.sharding import MESH_AXES
from tests import tiny

# Llama 3.1 8B's sizes.
PARAMETERS, NORMS = 8_030_261_248, (2 * 32 + 1) * 4096
LLAMA = tiny.llama_config(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=False,
)
MODEL = models.describe(LLAMA, "8B")
EXPERTS = models.describe(
    LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}, "8x7B"
)


def plan(*sets, gib=72, count=8, model=MODEL, **figures):
    config = load(sets=["train.batch_size=32", "data.seq_len=4096", "precision.compute=bfloat16", *sets])
    hardware = data_sheet("h100").model_copy(update={"memory_gib": gib, "usable_share": 1} | figures)
    return make_plan(model, config, hardware, count)


def on(*sets, gib=10_000, model=MODEL, **sizes):
    """The best layout on a given mesh."""
    fixed = [f"sharding.{axis}={sizes.get(axis, 1)}" for axis in MESH_AXES]
    return plan(*fixed, *sets, count=math.prod(sizes.values()), gib=gib, model=model).best


@pytest.mark.parametrize("axis", ["fsdp", "tensor"])
def test_the_state_is_split_but_for_the_norms(axis):
    parts, own = on(**{axis: 8}).memory_parts, (PARAMETERS - NORMS) // 8 + NORMS
    assert (parts["weights"], parts["optimizer"], parts["gradients"]) == (4 * own, 8 * own, 4 * own)


def test_full_remat_keeps_each_blocks_input():
    deeper = models.describe(LLAMA | {"num_hidden_layers": 42}, "deeper")
    kept = [on("train.remat=full", fsdp=8, model=it).memory_parts["activations"] for it in (MODEL, deeper)]
    assert kept[1] - kept[0] == 10 * (32 // 8) * 4096 * 4096 * 2


def test_less_memory_takes_microbatches_first_and_then_more_remat():
    layouts = {gib: on(fsdp=8, gib=gib) for gib in range(120, 27, -3)}
    assert all(layout.memory <= gib * GIB for gib, layout in layouts.items())
    chosen = list(dict.fromkeys((layout.remat, layout.microbatches) for layout in layouts.values()))
    assert chosen[:2] == [("none", 1), ("none", 2)]
    assert list(dict.fromkeys(remat for remat, _ in chosen)) == ["none", "selective", "full"]


def test_layouts_that_fit_come_first_by_speed_and_the_rest_by_memory():
    layouts = plan(gib=40).layouts
    fitting = [layout for layout in layouts if layout.memory <= 40 * GIB]
    assert 0 < len(fitting) < len(layouts) and layouts[: len(fitting)] == fitting
    assert [it.seconds for it in fitting] == sorted(it.seconds for it in fitting)
    assert (rest := [it.memory for it in layouts[len(fitting) :]]) == sorted(rest)
    assert all(math.prod(layout.mesh_sizes.values()) == 8 for layout in layouts)


def test_given_sizes_stay_and_the_others_are_chosen():
    planned = plan("sharding.tensor=2", "sharding.stage=2", "train.remat=full", count=16)
    assert {(it.mesh_sizes["tensor"], it.mesh_sizes["stage"], it.remat) for it in planned.layouts} == {
        (2, 2, "full")
    }
    open_axes = [f"sharding.{axis}" for axis in ("data", "fsdp", "expert", "sequence")]
    assert planned.chosen == [*open_axes, "train.microbatches"]
    assert math.prod(planned.config.sharding.sizes.values()) == 16


def test_one_long_row_is_split_and_not_padded():
    best = plan("train.batch_size=1", "data.seq_len=131072", count=32).best
    assert best.fits and best.rows == 1 and best.mesh_sizes["sequence"] > 1


def test_experts_are_split_only_where_there_are_any():
    assert {layout.mesh_sizes["expert"] for layout in plan().layouts} == {1}
    split = on(expert=8, model=EXPERTS)
    experts = 32 * 8 * 3 * 4096 * 14336
    assert (
        on(data=8, model=EXPERTS).memory_parts["weights"] - split.memory_parts["weights"]
        == 4 * experts * 7 // 8
    )
    assert split.time_parts["expert"] > 0


def test_an_expert_axis_without_experts_is_pointed_out():
    assert "has no experts" in plan("sharding.expert=2").notes()[0]


def test_a_slow_network_is_left_to_a_quiet_axis():
    best = plan("train.batch_size=64", count=16, network_bandwidth=0.5).best
    assert best.mesh_sizes["data"] * best.mesh_sizes["stage"] > 1, best
    assert plan("sharding.fsdp=16", count=16, network_bandwidth=0.5).best.time_bound == "fsdp"


@pytest.mark.parametrize("bandwidth", [0.1, 0.3, 0.5])
def test_remat_is_not_chosen_for_nothing_where_traffic_would_hide_it(bandwidth):
    layouts = plan("sharding.fsdp=16", count=16, gib=200, network_bandwidth=bandwidth).layouts
    assert len({it.seconds for it in layouts}) == 1
    assert [it.remat for it in layouts] == ["none", "selective", "full"]


def test_a_pipeline_idles_while_it_fills_and_where_it_is_padded():
    def idle(stages):
        layout = on(
            f"train.microbatches={2 * stages}",
            f"train.batch_size={2 * stages}",
            "train.remat=none",
            stage=stages,
        )
        parts = layout.time_parts
        return parts["bubble"] / (parts["bubble"] + parts["compute"] + parts["memory bus"])

    # Of 8 + 3 ticks, 3 are idle. With 5 stages, 4 of 14 are, and 3 of 35 layers. The head is outside.
    assert idle(4) == pytest.approx(3 / 11, rel=0.1)
    assert idle(5) == pytest.approx(1 - 10 / 14 * 32 / 35, rel=0.1)


def test_a_collective_takes_the_links_that_its_devices_share():
    hardware = data_sheet("h100").model_copy(update={"latency_us": 0})
    sizes = dict.fromkeys(MESH_AXES, 1) | {"fsdp": 4, "tensor": 8}
    assert Group(hardware, sizes, ("tensor",), 1).gather(8e9) == pytest.approx(7 / 450)
    assert Group(hardware, sizes, ("fsdp",), 1).gather(8e9) == pytest.approx(6 / 50)
    assert Group(hardware, sizes, ("fsdp", "tensor"), 1).exchange(32e9) == pytest.approx(24 / 50)


def test_eight_bits_are_faster_only_where_the_hardware_has_them():
    def compute(precision, **figures):
        return plan("sharding.fsdp=8", f"precision.compute={precision}", **figures).best.time_parts["compute"]

    assert 0.5 < compute("fp8") / compute("bfloat16") < 0.7
    assert compute("fp8", fp8_tflops=None) == pytest.approx(compute("bfloat16"))


def test_a_batch_that_does_not_divide_is_padded():
    planned = plan("train.batch_size=9", "sharding.fsdp=8")
    assert planned.best.rows == 16 and "7 empty row(s)" in planned.notes()[0]


def test_a_job_that_cannot_fit_is_refused_unless_the_user_insists():
    with pytest.raises(InputError, match=r"72\.0 GiB are usable\. What would fit: 4 devices"):
        plan(count=1).refuse_what_cannot_fit()
    insisted = plan("train.remat=full", "train.microbatches=32", count=1)
    insisted.refuse_what_cannot_fit()
    assert "72.0 GiB are usable" in insisted.notes()[0]


def test_a_cpu_needs_room_for_a_checkpoints_copy_of_the_state():
    config = load(sets=["precision.compute=float32"])
    parts = make_plan(MODEL, config, local_hardware(2**40, 4), 4).best.memory_parts
    assert parts["checkpoint"] == 12 * PARAMETERS / 4 and "checkpoint" not in plan().best.memory_parts


def test_a_cpu_with_no_room_for_that_copy_saves_in_place():
    config = load(sets=["precision.compute=float32", "train.batch_size=1", "data.seq_len=128"])
    # The weights, their moments and their gradients take 16 bytes a parameter, and the copy 12 more.
    tight, roomy = (make_plan(MODEL, config, local_hardware(it * PARAMETERS, 1), 1) for it in (18, 30))
    tight.refuse_what_cannot_fit()
    assert tight.best.saves_in_place and "wait for each checkpoint" in tight.notes()[0]
    assert not roomy.best.saves_in_place and not roomy.notes() and not plan().best.saves_in_place


def test_a_cpu_that_lacks_only_workspace_is_warned_and_not_refused():
    config = load(sets=["precision.compute=float32", "train.batch_size=8", "data.seq_len=128"])
    # Each of the eight devices would gather a whole table, and hold its gradient.
    doubtful, hopeless = (
        make_plan(MODEL, config, local_hardware(it * PARAMETERS / 8, 8), 8) for it in (18, 15)
    )
    doubtful.refuse_what_cannot_fit()
    assert "Warning: these settings need" in doubtful.notes()[0]
    with pytest.raises(InputError, match="What would fit"):
        hopeless.refuse_what_cannot_fit()


def test_weights_that_an_axis_cannot_split_have_their_gradients_summed_over_it():
    # Neither the width nor any other size divides by 7.
    assert on(fsdp=7).time_parts["data"] == pytest.approx(on(data=7).time_parts["data"])


def test_a_cpus_measured_speed_does_not_change_its_ranking():
    config = load(sets=["precision.compute=float32", "data.seq_len=1024"])
    slow, fast = (make_plan(MODEL, config, local_hardware(2**40, 4, flops), 8) for flops in (3e10, 7e11))
    assert [it.settings for it in slow.layouts[:10]] == [it.settings for it in fast.layouts[:10]]
    assert slow.best.seconds == pytest.approx(fast.best.seconds * 70 / 3)


def test_dpo_costs_one_more_product_with_a_trained_head():
    plain, dpo = (on(*sets, fsdp=8).time_parts["compute"] for sets in ([], ["train.objective=dpo"]))
    product = 2 * 4 * 4096 * 128256 * 4096
    assert dpo - plain == pytest.approx(product / (FITTED.gpu * data_sheet("h100").flops("bfloat16")))


@pytest.mark.parametrize(
    ("platform", "kind", "tflops", "link_bandwidth"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", 989, 450),
        ("gpu", "NVIDIA H100 PCIe", 756, 64),
        ("gpu", "NVIDIA GB200", 2500, 900),
        ("gpu", "NVIDIA L4", 312, 32),
        ("tpu", "TPU v5 lite", 197, 200),
        ("tpu", "TPU v5", 459, 600),
        ("tpu", "TPU v4", 275, 600),
    ],
)
def test_a_device_at_hand_gets_the_figures_of_its_kind(platform, kind, tflops, link_bandwidth, monkeypatch):
    devices = [SimpleNamespace(platform=platform, device_kind=kind)] * 4
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(f"jax.{name}", lambda: devices)
    found = local_hardware(GIB, 4)
    assert (found.tflops, found.link_bandwidth, found.linked_devices) == (tflops, link_bandwidth, 4)
