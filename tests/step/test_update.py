import re
from functools import partial

import jax
import numpy as np
import pytest

from headway import sharding
from headway.config.optimizer import OptimizerSettings
from headway.layers import Precision
from headway.ops.backend import runs_natively
from headway.step.optimizer import make_optimizer
from headway.step.state import State, shardings, weight_layout
from headway.step.update import differentiate, update
from tests import tiny
from tests.runs import assert_close

MODEL, WEIGHTS = tiny.random_model(tiny.llama_config(tie_word_embeddings=False))
PACKED = [[30, 3], [5, 6, 9], [33], [2, 11]]
APART = [[length] for row in PACKED for length in row]


def make_batch(rows):
    """The same examples, however they are laid out. The first third of each is its prompt."""
    random = np.random.default_rng(0)
    batch = {
        name: np.zeros((len(rows), 33), np.int32) for name in ("tokens", "positions", "segments", "targets")
    }
    batch["weights"] = np.zeros((len(rows), 33), np.float32)
    for row, lengths in enumerate(rows):
        for number, (length, end) in enumerate(zip(lengths, np.cumsum(lengths), strict=True), 1):
            tokens, at = random.integers(tiny.VOCAB_SIZE, size=length + 1), (row, slice(end - length, end))
            batch["tokens"][at], batch["targets"][at] = tokens[:-1], tokens[1:]
            batch["positions"][at], batch["segments"][at] = range(length), number
            batch["weights"][at] = np.arange(length) >= length // 3
    return batch


def compute(rows=PACKED, remat="none", microbatches=1, **axes):
    """The loss, the gradients, and the program that computed them."""
    count = int(np.prod(list(axes.values())))
    if count > jax.device_count():
        pytest.skip(f"needs {count} devices")
    mesh = sharding.make_mesh(axes, jax.devices()[:count])
    function = partial(
        differentiate, MODEL, precision=Precision("float32"), remat=remat, microbatches=microbatches
    )
    with jax.set_mesh(mesh):
        weights = jax.device_put(WEIGHTS, shardings(weight_layout(MODEL, mesh)))
        batch = jax.device_put(make_batch(rows), sharding.named(mesh, ("batch", "length"), (len(rows), 33)))
        traced = jax.jit(function).trace(weights, {}, {}, batch)
        compiled = traced.lower().compile()
        losses, gradients, _ = compiled(weights, {}, {}, batch)
    return losses["loss"], gradients, str(traced.jaxpr) + compiled.as_text()


@pytest.fixture(scope="module")
def assert_as_one_batch():
    expected_loss, expected, _ = compute()

    def check(loss, gradients):
        assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
        assert_close(jax.device_get(gradients), jax.device_get(expected), 1e-5)

    return check


def test_packed_examples_give_the_loss_and_gradients_that_they_give_apart(assert_as_one_batch):
    assert_as_one_batch(*compute(APART)[:2])


def test_empty_rows_change_nothing_even_as_a_whole_microbatch(assert_as_one_batch):
    assert_as_one_batch(*compute([row for full in PACKED for row in (full, [])], microbatches=2)[:2])


def test_microbatches_of_unequal_length_give_the_loss_of_one_large_batch(assert_as_one_batch):
    loss, gradients, program = compute(microbatches=4)
    assert "length=4" in program
    assert_as_one_batch(loss, gradients)


@pytest.mark.parametrize(("data", "fsdp", "microbatches"), [(4, 1, 1), (1, 4, 1), (2, 2, 2)])
def test_four_devices_give_the_loss_and_gradients_of_one(assert_as_one_batch, data, fsdp, microbatches):
    loss, gradients, program = compute(APART, microbatches=microbatches, data=data, fsdp=fsdp)
    head = gradients["lm_head.weight"]
    assert [shard.data.shape for shard in head.addressable_shards] == [(tiny.VOCAB_SIZE, 32 // fsdp)] * 4
    assert "all-reduce" in program
    assert_as_one_batch(loss, gradients)


@pytest.mark.parametrize("remat", ["selective", "offload", "full"])
def test_remat_changes_no_gradient(assert_as_one_batch, remat):
    loss, gradients, program = compute(remat=remat)
    assert "prevent_cse" in program
    assert_as_one_batch(loss, gradients)


@pytest.mark.skipif(not runs_natively("adamw"), reason="needs the CPU's kernels")
def test_adamw_in_one_pass_clips_decays_and_keeps_its_state_as_optax_does():
    settings = OptimizerSettings(clip_norm=0.1, weight_decay=0.3, beta1=0.8, beta2=0.9, epsilon=1e-3)
    options = {"settings": settings, "precision": Precision("float32"), "remat": "none", "microbatches": 1}

    def three_steps(in_place):
        state = State(np.int32(0), WEIGHTS, {}, make_optimizer(MODEL, settings).init(WEIGHTS), {})
        inputs = make_batch(PACKED), np.float32(0.01)
        step = jax.jit(partial(update, model=MODEL, in_place=in_place, **options), donate_argnums=0)
        step = step.lower(state, *inputs).compile()
        program = step.as_text()
        assert ("headway_adamw" in program) == in_place
        if in_place:
            shape = ",".join(map(str, WEIGHTS["model.layers.0-1.mlp.up_proj.weight"].shape))
            assert not re.search(rf"f32\[{shape}\]\S* (copy|concatenate)\(", program)
        for _ in range(3):
            state, measured = step(state, *inputs)
            assert measured["grad_norm"] > 2 * settings.clip_norm
        return jax.device_get(state)

    found, expected = three_steps(True), three_steps(False)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_close(dict(jax.tree.leaves_with_path(found)), dict(jax.tree.leaves_with_path(expected)), 1e-5)
