"""The kernels as `torch.ops.headway.*`, with their gradients. The shapes are those of csrc/include/headway.h."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headway import native
from headway.native.arguments import attention_workspace, head_workspace
from headway.torch.calls import call

ROWS_IN_PART = 64  # Of a sum or a maximum over rows.
MOST_INT8_TERMS = 2**17  # This many products of 127 by 127 fit in an int32.

Run = Callable[..., None]
Gradients = tuple[Tensor | None, ...]


def _operator(function: Callable[..., Any]) -> Any:
    """Register a function that allocates results, and has its first argument `run` the kernel of its name on them.

    With a `run` that does nothing, the same function is the fake kernel that compilers trace.
    """
    name, signature = function.__name__, inspect.signature(function)

    def real(*arguments: Any) -> Any:
        return function(functools.partial(call, name), *arguments)

    real.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
    operator = torch.library.custom_op(f"headway::{name}", real, mutates_args=(), device_types="cpu")
    operator.register_fake(lambda *arguments: function(lambda *_: None, *arguments))
    return operator


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any, extra: tuple[Tensor, ...] = ()) -> None:
    """Save the tensors among the inputs for the backward pass, and the other inputs as `ctx.options`."""
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)), *extra)
    ctx.options = [each for each in inputs if not isinstance(each, Tensor)]


def _like(tensor: Tensor) -> Tensor:
    """Contiguous, which `empty_like` need not be."""
    return tensor.new_empty(tensor.shape)


def _floats(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.float32)


@_operator
def linear(run: Run, x: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    run(x, weight, sizes, y := x.new_empty(x.shape[0], weight.shape[1]))
    return y


@_operator
def linear_input_gradient(run: Run, d_y: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    run(d_y, weight, sizes, d_x := d_y.new_empty(d_y.shape[0], weight.shape[2]))
    return d_x


@_operator
def linear_weight_gradient(run: Run, d_y: Tensor, x: Tensor, sizes: Tensor, dtype: torch.dtype) -> Tensor:
    run(d_y, x, sizes, d_weight := x.new_empty(sizes.shape[0], d_y.shape[1], x.shape[1], dtype=dtype))
    return d_weight


def _linear_backward(ctx: Any, d_y: Tensor) -> Gradients:
    x, weight, sizes = ctx.saved_tensors
    d_x = linear_input_gradient(d_y, weight, sizes) if ctx.needs_input_grad[0] else None
    d_weight = linear_weight_gradient(d_y, x, sizes, weight.dtype) if ctx.needs_input_grad[1] else None
    return d_x, d_weight, None


linear.register_autograd(_linear_backward, setup_context=_keep)


@_operator
def norm(
    run: Run, x: Tensor, residual: Tensor, scale: Tensor, bias: Tensor, epsilon: float, centered: bool
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum. An empty residual or bias is none."""
    run(x, residual, scale, bias, y := _like(x), total := _like(residual), _floats(x, 0), epsilon, centered)
    return y, total


@_operator
def norm_gradient(
    run: Run,
    total: Tensor,
    scale: Tensor,
    d_y: Tensor,
    d_total: Tensor,
    has_bias: bool,
    epsilon: float,
    centered: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    parts, embed = total.shape[0] // ROWS_IN_PART + 1, total.shape[1]
    d_x, d_scale, d_bias = (
        _like(total),
        _floats(total, parts, embed),
        _floats(total, parts * int(has_bias), embed),
    )
    run(total, scale, d_y, d_total, d_x, d_scale, d_bias, epsilon, centered)
    return d_x, d_scale.sum(0), d_bias.sum(0)


def _keep_total(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Save what was normed: x + residual, or x where there is no residual."""
    x, residual, scale, bias, *ctx.options = inputs
    ctx.save_for_backward(output[1] if residual.shape[0] == x.shape[0] else x, scale)
    ctx.has_bias = bool(bias.shape[0] > 0)


def _norm_backward(ctx: Any, d_y: Tensor, d_total: Tensor) -> Gradients:
    d_x, d_scale, d_bias = norm_gradient(*ctx.saved_tensors, d_y, d_total, ctx.has_bias, *ctx.options)
    return (
        d_x,
        d_x if ctx.needs_input_grad[1] else None,
        d_scale,
        d_bias if ctx.has_bias else None,
        None,
        None,
    )


norm.register_autograd(_norm_backward, setup_context=_keep_total)


@_operator
def softmax(run: Run, x: Tensor, mask: Tensor, scale: float, causal: bool) -> Tensor:
    run(x, mask, y := _like(x), scale, causal)
    return y


@_operator
def softmax_gradient(run: Run, y: Tensor, d_y: Tensor, scale: float) -> Tensor:
    run(y.flatten(0, 2), d_y.flatten(0, 2), (d_x := _like(y)).flatten(0, 2), scale)
    return d_x


softmax.register_autograd(
    lambda ctx, d_y: (softmax_gradient(*ctx.saved_tensors, d_y, ctx.options[0]), None, None, None),
    setup_context=lambda ctx, inputs, output: _keep(ctx, (output, *inputs[2:]), output),
)


@_operator
def gated(run: Run, gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    run(gate, up, y := _like(gate), linear, cubic)
    return y


@_operator
def gated_gradient(
    run: Run, gate: Tensor, up: Tensor, d_y: Tensor, linear: float, cubic: float
) -> tuple[Tensor, Tensor]:
    run(gate, up, d_y, d_gate := _like(gate), d_up := _like(up), linear, cubic)
    return d_gate, d_up


gated.register_autograd(
    lambda ctx, d_y: (*gated_gradient(*ctx.saved_tensors, d_y, *ctx.options), None, None), setup_context=_keep
)


@_operator
def rope(run: Run, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    run(x, cos, sin, y := _like(x), direction)
    return y


rope.register_autograd(
    lambda ctx, d_y: (rope(d_y, *ctx.saved_tensors, -ctx.options[0]), None, None, None),
    setup_context=lambda ctx, inputs, output: _keep(ctx, inputs[1:], output),
)


@_operator
def attention(
    run: Run,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_segments: Tensor,
    key_segments: Tensor,
    offsets: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
) -> tuple[Tensor, Tensor]:
    results = query.new_empty(*query.shape[:3], value.shape[3]), _floats(query, *query.shape[:3])
    run(query, key, value, query_segments, key_segments, offsets, *results, scale, window, soft_cap)
    return results


@_operator
def attention_gradient(
    run: Run,
    kept: list[Tensor],
    d_output: Tensor,
    d_log_sum_exp: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`kept` is the tensors that `attention` took and gave."""
    query, key, value, *_ = kept
    room = attention_workspace(query.shape, key.shape, value.shape, torch.sym_min, torch.sym_max)
    results = _like(query), _like(key), _like(value)
    run(*kept, d_output, d_log_sum_exp, *results, _floats(key, *room), scale, window, soft_cap)
    return results


attention.register_autograd(
    lambda ctx, *gradients: (
        *attention_gradient([*ctx.saved_tensors], *gradients, *ctx.options),
        *[None] * 6,
    ),
    setup_context=lambda ctx, inputs, output: _keep(ctx, inputs, output, extra=output),
)


@_operator
def head_loss(
    run: Run,
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    scale: float,
    soft_cap: float,
    by_hidden: bool,
    by_head: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and those of its gradients that are asked for, which the same pass finds."""
    (tokens, embed), vocab = hidden.shape, head.shape[0]
    losses = _floats(hidden, tokens)
    gradients = _floats(hidden, tokens * int(by_hidden), embed), _floats(head, vocab * int(by_head), embed)
    # The kernel needs a row of room even for no tokens.
    workspace = _floats(hidden, *head_workspace(tokens + 1, vocab, torch.sym_min))
    run(hidden, head, targets, weights, losses, *gradients, workspace, scale, soft_cap)
    return losses.sum(), *gradients


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _head_loss_backward(ctx: Any, d_loss: Tensor | None, *_: None) -> Gradients:
    if torch.is_grad_enabled():
        raise RuntimeError("head_loss has no second derivative, so it cannot take create_graph=True.")
    pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    return *(d_loss * each if needed and d_loss is not None else None for each, needed in pairs), *[None] * 6


head_loss.register_autograd(_head_loss_backward, setup_context=_keep_gradients)


@torch.library.custom_op("headway::checked_targets", mutates_args=(), device_types="cpu")
def checked_targets(targets: Tensor, weights: Tensor, vocab: int) -> Tensor:
    """The targets as int32. An operator, so that the check of their values is also made in compiled code."""
    outside = targets[(weights != 0) & ((targets < 0) | (targets >= vocab))]
    if len(outside):
        raise IndexError(f"head_loss: the target {outside[0]} is outside the vocabulary of {vocab}.")
    return targets.new_empty(targets.shape, dtype=torch.int32).copy_(targets)


checked_targets.register_fake(lambda targets, *_: targets.new_empty(targets.shape, dtype=torch.int32))


@_operator
def quantize(run: Run, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    run(x, factors, values := x.new_empty(x.shape, dtype=torch.int8), scales := _floats(x, x.shape[0]))
    return values, scales


@_operator
def largest_in_columns(run: Run, x: Tensor, factors: Tensor) -> Tensor:
    run(x, factors, parts := _floats(x, x.shape[0] // ROWS_IN_PART + 1, x.shape[1]))
    return parts.amax(0)


@_operator
def quantize_transposed(run: Run, x: Tensor, factors: Tensor, amax: Tensor) -> Tensor:
    run(x, factors, amax, values := x.new_empty(x.shape[::-1], dtype=torch.int8))
    return values


@_operator
def int8_product(
    run: Run,
    left: Tensor,
    right: Tensor,
    of_rows: Tensor,
    of_columns: Tensor,
    dtype: torch.dtype,
    transposed: bool,
) -> Tensor:
    if left.shape[1] > MOST_INT8_TERMS or not native.has_int8_product():
        # These sums are exact too, so the numbers are the kernel's.
        scaled = (left.double() @ (right if transposed else right.T).double()).float() * of_rows[:, None]
        return (scaled * of_columns if of_columns.shape[0] else scaled).to(dtype)
    result = left.new_empty(left.shape[0], right.shape[int(transposed)], dtype=dtype)
    run(left, right, of_rows, of_columns, result, transposed)
    return result


@torch.library.custom_op("headway::adamw", mutates_args=("weight", "mean", "variance"), device_types="cpu")
def adamw(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    variance: Tensor,
    schedule: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
) -> None:
    changed = weight, mean, variance
    new = [each.contiguous().view(-1) for each in changed]
    call("adamw", new[0], gradient.flatten(), *new[1:], schedule, *new, beta1, beta2, epsilon, weight_decay)
    for each, values in zip(changed, new, strict=True):
        if not each.is_contiguous():
            each.copy_(values.view(each.shape))
