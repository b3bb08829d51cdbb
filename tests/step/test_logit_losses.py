"""z-loss and a user's loss, packed and split, against whole logits and plain differentiation, example by example."""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from headway import models, sharding
from headway.layers import Precision
from headway.ops.logit_losses import token_loss, with_z_loss
from headway.ops.on_targets import CPU_TOKENS_AT_A_TIME, Factors
from headway.step.logit_losses import TokenLoss, WithZLoss
from headway.step.state import shardings, weight_layout
from headway.step.update import differentiate
from tests import tiny
from tests.runs import assert_close
from tests.step.test_update import APART, PACKED, make_batch

# `tensor` does not divide the vocabulary.
MODEL, WEIGHTS = tiny.random_model(tiny.llama_config(vocab_size=tiny.VOCAB_SIZE + 1, num_hidden_layers=2))
Z = 0.05
slow = partial(pytest.param, marks=pytest.mark.slow)


def of_token(logits, target):
    """Padding in the vocabulary would spoil the mean, and a chunk's empty rows give the root no gradient."""
    log_p = jax.nn.log_softmax(logits)
    loss = -0.8 * log_p[target] - 0.2 * log_p.mean() + jnp.sqrt((logits**2).mean())
    return {"loss": loss, "rank": (logits > logits[target]).sum().astype(jnp.float32)}


OBJECTIVES = {"z": WithZLoss(weight=Z), "own": TokenLoss(of_token=of_token, measures=("rank",))}


@cache
def reference():
    """Each term's mean, and a function from the terms' shares to the gradient."""
    batch = make_batch(APART)

    def means(weights):
        rows = batch["tokens"], batch["positions"], batch["segments"]
        logits = (
            models.forward(MODEL, weights, *rows, dtype=jnp.float32)[0] @ weights[MODEL.head_weight_name].T
        )
        logits, targets = logits[batch["weights"] > 0], batch["targets"][batch["weights"] > 0]
        log_total, chosen = jax.nn.logsumexp(logits, axis=1), logits[np.arange(len(targets)), targets]
        smoothed = log_total - 0.8 * chosen - 0.2 * logits.mean(axis=1) + jnp.sqrt((logits**2).mean(axis=1))
        terms = [log_total - chosen, Z * log_total**2, smoothed, (logits > chosen[:, None]).sum(axis=1)]
        return jnp.stack(terms).mean(axis=1)

    def with_gradient(weights, shares):
        values, backward = jax.vjp(means, weights)
        return values, backward(shares)[0]

    return partial(jax.jit(with_gradient), WEIGHTS)


@pytest.mark.parametrize(
    ("name", "axes", "mode"),
    [
        ("own", {"fsdp": 2, "tensor": 2}, "auto"),
        slow("z", {"fsdp": 2, "tensor": 2}, "explicit"),
        slow("z", {}, "auto"),
        slow("own", {"sequence": 2, "tensor": 2}, "explicit"),
        slow("own", {"stage": 2, "data": 2}, "auto"),
    ],
    ids=str,
)
def test_packing_microbatches_and_the_layout_change_no_term_and_no_gradient(name, axes, mode):
    (entropy, z, own, rank), expected = reference()(np.float32([1, 1, 0, 0] if name == "z" else [0, 0, 1, 0]))
    mesh = sharding.make_mesh(axes, jax.devices()[: math.prod(axes.values())], mode)
    options = {"precision": Precision("float32"), "remat": "none", "microbatches": 2}
    with jax.set_mesh(mesh):
        weights = jax.device_put(WEIGHTS, shardings(weight_layout(MODEL, mesh)))
        batch = jax.device_put(make_batch(PACKED), sharding.named(mesh, ("batch", None), (len(PACKED), 33)))
        step = jax.jit(partial(differentiate, MODEL, objective=OBJECTIVES[name], **options))
        terms, gradients, _ = jax.device_get(step(weights, {}, {}, batch))
    wanted = {"loss": entropy, "z_loss": z} if name == "z" else {"loss": own, "rank": rank}
    assert_close(terms, jax.device_get(wanted), 1e-5)
    assert_close(gradients, jax.device_get(expected), 1e-5)


def test_z_loss_and_its_gradients_are_numpys_over_several_chunks_and_no_full_logits_exist():
    random, tokens, vocab = np.random.default_rng(0), 2 * CPU_TOKENS_AT_A_TIME + 90, 37
    hidden, head = np.float32(random.normal(size=(1, tokens, 8))), np.float32(random.normal(size=(vocab, 8)))
    targets, weights = random.integers(vocab, size=(1, tokens)), np.float32(random.random((1, tokens)) > 0.1)

    def total(hidden, head):
        terms = with_z_loss(Factors(hidden, head, vocab), targets, weights, weight=Z)
        return terms["loss"] + terms["z_loss"], terms["z_loss"]

    compiled = jax.jit(jax.grad(total, (0, 1), has_aux=True)).lower(hidden, head).compile()
    (d_hidden, d_head), z_loss = compiled(hidden, head)
    exponentials = np.exp(np.float64(hidden[0]) @ head.T)
    totals = exponentials.sum(axis=1, keepdims=True)
    d_logits = weights.T * (exponentials / totals * (1 + 2 * Z * np.log(totals)) - np.eye(vocab)[targets[0]])
    expected = {
        "z": Z * weights @ np.log(totals) ** 2,
        "hidden": d_logits @ head,
        "head": d_logits.T @ hidden[0],
    }
    assert_close({"z": z_loss, "hidden": d_hidden[0], "head": d_head}, expected, 1e-5)
    own = jax.make_jaxpr(lambda: token_loss(of_token, Factors(hidden, head, vocab), targets, weights))()
    for program in (compiled.as_text(), str(own)):
        assert f"[{CPU_TOKENS_AT_A_TIME},{vocab}]" in program and f"{tokens},{vocab}]" not in program
