"""The fused distillation loss against PyTorch in float64, whole and with the vocabulary split."""

from contextlib import nullcontext
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from headway import ops, sharding
from headway.ops import distillation, on_targets
from headway.ops.on_targets import Factors
from tests.layouts.checking import QUICKLY
from tests.runs import assert_close

torch = pytest.importorskip("torch")

ROWS, LENGTH, VOCAB, CHUNK = 3, 11, 67, 8
MIX = {"weight": 0.7, "temperature": 2.5}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(on_targets, "CPU_TOKENS_AT_A_TIME", CHUNK)


def inputs(teacher_vocab=VOCAB):
    random = np.random.default_rng(0)

    def factors(width, vocab, *options):
        hidden, head = (
            random.standard_normal(it, np.float32) for it in ((ROWS, LENGTH, width), (vocab, width))
        )
        return Factors(hidden, head, vocab, *options)

    weights = np.float32(random.choice([0, 1, 0.5], (ROWS, LENGTH)))
    assert np.count_nonzero(weights) > 2 * CHUNK and np.count_nonzero(weights) % CHUNK
    targets = random.integers(VOCAB, size=weights.shape, dtype=np.int32)
    return factors(12, VOCAB, 0.5, 4.0), factors(20, teacher_vocab, 0.8, None), targets, weights


def in_pytorch(student, teacher, targets, weights, weight, temperature, reverse):
    def tensors(of):
        return [torch.tensor(np.float64(it), requires_grad=True) for it in (of.hidden, of.head)]

    def logits(of, hidden, head):
        plain = of.scale * hidden @ head.T
        return of.soft_cap * torch.tanh(plain / of.soft_cap) if of.soft_cap else plain

    hidden, head = tensors(student)
    own, taught = logits(student, hidden, head), logits(teacher, *tensors(teacher))
    shared = min(student.vocab, teacher.vocab)
    pair = [torch.log_softmax(it[..., :shared] / temperature, -1) for it in (own, taught)]
    kl = torch.nn.functional.kl_div(*pair[:: -1 if reverse else 1], log_target=True, reduction="none").sum(-1)
    entropy = torch.nn.functional.cross_entropy(own.mT, torch.tensor(targets).long(), reduction="none")
    terms = {
        "loss": weight * temperature**2 * kl + (1 - weight) * entropy,
        "kl": kl,
        "cross_entropy": entropy,
    }
    sums = {name: (torch.tensor(weights) * term).sum() for name, term in terms.items()}
    sums["loss"].backward()
    return {
        name: it.detach().numpy() for name, it in (sums | {"hidden": hidden.grad, "head": head.grad}).items()
    }


def fused(student, teacher, targets, weights, devices=1, **options):
    def on_device(hidden, head, taught_head):
        def share(hidden, head):
            own, taught = replace(student, hidden=hidden, head=head), replace(teacher, head=taught_head)
            sums = distillation.distillation_loss(own, taught, targets, weights, **options)
            return sums["loss"] / devices, sums

        (d_hidden, d_head), sums = jax.grad(share, (0, 1), has_aux=True)(hidden, head)
        return sums | {"hidden": sharding.total(d_hidden, "vocab")}, d_head

    heads = [np.pad(it.head, [(0, -it.vocab % devices), (0, 0)]) for it in (student, teacher)]
    whole, runs = jax.P(), jax.P("tensor")
    split = sharding.on_shards(on_device, (whole, runs, runs), (whole, runs)) if devices > 1 else on_device
    with jax.set_mesh(sharding.make_mesh({"tensor": devices}, jax.devices()[:devices])):
        found, d_head = jax.device_get(jax.jit(split, compiler_options=QUICKLY)(student.hidden, *heads))
    return found | {"head": d_head[:VOCAB]}


@pytest.mark.parametrize(
    ("reverse", "teacher_vocab", "devices", "back_end"),
    [
        (False, VOCAB, 1, nullcontext),
        (True, VOCAB, 1, ops.reference_only),
        pytest.param(True, 60, 1, nullcontext, marks=pytest.mark.slow),
        (False, 110, 4, nullcontext),
        (True, 50, 4, nullcontext),
    ],
)
def test_the_terms_and_gradients_are_pytorch_s(reverse, teacher_vocab, devices, back_end):
    given = inputs(teacher_vocab)
    with back_end():
        found = fused(*given, devices, **MIX, reverse=reverse)
    assert_close(found, in_pytorch(*given, **MIX, reverse=reverse), 1e-5)


def test_bfloat16_states_give_float32_logits():
    student, teacher, *rest = inputs()
    narrow = [jax.tree.map(lambda array: array.astype(jnp.bfloat16), it) for it in (student, teacher)]
    found, expected = (
        fused(*narrow, *rest, **MIX, reverse=False),
        in_pytorch(*narrow, *rest, **MIX, reverse=False),
    )
    assert_close({name: np.float32(it) for name, it in found.items()}, expected, 1e-2)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_what_is_no_target_is_never_read_and_a_batch_without_targets_gives_zeros():
    student, teacher, targets, weights = inputs()
    expected = in_pytorch(student, teacher, targets, weights, **MIX, reverse=True)
    student.hidden[weights == 0] = teacher.hidden[weights == 0] = np.nan
    targets[weights == 0] = -100
    assert_close(fused(student, teacher, targets, weights, **MIX, reverse=True), expected, 1e-5)
    assert not any(
        it.any() for it in fused(student, teacher, targets, 0 * weights, **MIX, reverse=True).values()
    )


@pytest.mark.parametrize(("trained", "products"), [((0,), 3), ((0, 1), 4)])
def test_a_frozen_head_costs_one_product_less(trained, products):
    student, teacher, targets, weights = inputs()

    def loss(hidden, head):
        own = replace(student, hidden=hidden, head=head)
        return distillation.distillation_loss(own, teacher, targets, weights, **MIX, reverse=False)["loss"]

    with ops.reference_only():
        program = jax.jit(jax.grad(loss, trained)).lower(student.hidden, student.head).compile(QUICKLY)
    assert program.as_text().count(" dot(") == products
