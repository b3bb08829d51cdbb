"""The ops of `headway.ops`, with the same meanings, on PyTorch's CPU tensors."""

import math
from typing import Literal

import torch
from torch import Tensor

from headway.native.arguments import GATE_COEFFICIENTS
from headway.torch import operators
from headway.torch.checks import check_constants, check_floats, check_integers, check_positive, check_tensors
from headway.torch.int8 import Int8Linear

Activation = Literal["silu", "gelu_tanh"]


def autocast(x: Tensor) -> Tensor:
    """In the type that autocast, if it is on, multiplies in."""
    casts = torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if casts else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, int8: bool = False) -> Tensor:
    """`x @ weight.T + bias`, in the type of `x`. A float32 weight is cast a block at a time, and never copied.

    With `int8`, this product and those of the gradients are in int8, with scales measured anew each time.
    """
    check_tensors("linear", x=(x, "... inputs"), weight=(weight, "outputs inputs"))
    x = autocast(x)
    check_floats("linear", x=x)
    check_floats("linear", weight=weight)
    rows = _rows(x)
    if int8:
        y = Int8Linear.apply(rows, weight)
    else:
        y = operators.linear(rows, weight[None], x.new_full((1,), rows.shape[0], dtype=torch.int32))
    if bias is not None:
        check_tensors("linear", weight=(weight, "outputs inputs"), bias=(bias, "outputs"))
        y += bias
    return y.view(*x.shape[:-1], weight.shape[0])


def grouped_linear(x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiply each run of `group_sizes[g]` rows by `weight[g].T`. Rows past the last group give zeros."""
    check_tensors(
        "grouped_linear",
        x=(x, "rows inputs"),
        weight=(weight, "groups outputs inputs"),
        group_sizes=(group_sizes, "groups"),
    )
    x = autocast(x)
    check_floats("grouped_linear", x=x)
    check_floats("grouped_linear", weight=weight)
    check_integers("grouped_linear", group_sizes=group_sizes)
    return operators.linear(x, weight, group_sizes.int())


def rms_norm(x: Tensor, scale: Tensor, *, epsilon: float, zero_centered: bool = False) -> Tensor:
    """Divide by the root mean square, and multiply by `scale`, or by 1 + `scale` if that is zero-centred."""
    return _norm("rms_norm", x, None, scale, None, epsilon, zero_centered)[0]


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, epsilon: float, zero_centered: bool = False
) -> Tensor:
    """Subtract the mean, divide by the standard deviation, multiply by `scale` and add `bias`."""
    return _norm("layer_norm", x, None, scale, bias, epsilon, zero_centered)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, scale: Tensor, *, epsilon: float, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of x + residual, and that sum."""
    return _norm("add_rms_norm", x, residual, scale, None, epsilon, zero_centered)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *,
    epsilon: float,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `layer_norm` of x + residual, and that sum."""
    return _norm("add_layer_norm", x, residual, scale, bias, epsilon, zero_centered)


def softmax(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    """The softmax of `scale * x` over the keys where `mask` is true. A row with no such key gives zeros.

    With `causal`, the last two axes are queries and keys. The last query stands at the last key, and no query
    sees a later one.
    """
    check_tensors("softmax", x=(x, "... queries keys" if causal else "... keys"))
    check_floats("softmax", x=x)
    check_constants("softmax", scale=scale)
    shape = (1,) * (4 - x.ndim) + tuple(x.shape)
    if mask is None:
        mask = x.new_empty(0, 1, 1, shape[-1], dtype=torch.bool)
    else:
        check_tensors("softmax", mask=(mask, "..."))
        if mask.dtype != torch.bool:
            raise TypeError(f"softmax: mask must hold booleans, not {mask.dtype}.")
        own = (1,) * (len(shape) - mask.ndim) + tuple(mask.shape)
        if mask.ndim > x.ndim or any(size not in (1, whole) for size, whole in zip(own, shape, strict=True)):
            raise ValueError(
                f"softmax: mask has the shape {tuple(mask.shape)}, which does not broadcast to {tuple(x.shape)}."
            )
        # The axes between the batch and the queries merge, so the mask must span all of them or none.
        between = shape[1:-2] if math.prod(own[1:-2]) != 1 else own[1:-2]
        mask = mask.expand(own[0], *between, own[-2], shape[-1]).flatten(1, -3)
    return operators.softmax(x.view(shape).flatten(1, -3), mask, scale, causal).view(x.shape)


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up."""
    check_tensors("gated", gate=(gate, "... columns"), up=(up, "... columns"))
    check_floats("gated", gate=gate, up=up)
    if activation not in GATE_COEFFICIENTS:
        known = " or ".join(GATE_COEFFICIENTS)
        raise ValueError(f"gated: the activation {activation!r} has no kernel. Use {known}.")
    return operators.gated(_rows(gate), _rows(up), *GATE_COEFFICIENTS[activation]).view(gate.shape)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate feature i with feature half + i. Features from 2 * half on pass through.

    `x` is [batch, length, heads, head], and `cos` and `sin` are [batch, length, half].
    """
    angles = "batch length half"
    check_tensors("rope", x=(x, "batch length heads head"), cos=(cos, angles), sin=(sin, angles))
    check_floats("rope", x=x)
    check_constants("rope", cos=cos, sin=sin)
    return operators.rope(x.flatten(0, 1), _rows(cos).float(), _rows(sin).float(), 1.0).view(x.shape)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each token attends to itself and the earlier tokens of its segment. Segment 0 is padding: it gives zeros.

    `query`, `key` and `value` are [batch, length, heads, head], and keys and values may have fewer heads.
    `segments` is [batch, length]; without it each row is one example. `scale` defaults to 1 / sqrt(head).
    `window` counts the token itself. A sink is one more logit in each softmax of its head, with no value.
    """
    output, log_sum_exp = attend(query, key, value, segments, segments, scale, window, soft_cap)
    if sinks is None:
        return output
    check_tensors("attention", query=(query, "batch length heads head"), sinks=(sinks, "heads"))
    return (output * torch.sigmoid(log_sum_exp - sinks)[..., None]).to(output.dtype)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_segments: Tensor | None,
    key_segments: Tensor | None,
    scale: float | None,
    window: int | None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention and its log-sum-exp, where a token may be in one segment as a query and in another as a key."""
    sizes = check_tensors(
        "attention",
        query=(query, "batch length heads head"),
        key=(key, "batch length kv_heads head"),
        value=(value, "batch length kv_heads value"),
    )
    query, key, value = autocast(query), autocast(key), autocast(value)
    check_floats("attention", query=query, key=key, value=value)
    check_constants("attention", scale=scale, soft_cap=soft_cap)
    check_positive("attention", window=window, soft_cap=soft_cap, head=sizes["head"])
    places = _segments(query_segments, query), _segments(key_segments, query)
    offsets = query.new_zeros(sizes["batch"], dtype=torch.int32)
    scale = sizes["head"] ** -0.5 if scale is None else scale
    return operators.attention(query, key, value, *places, offsets, scale, window or 0, soft_cap or 0.0)


def head_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    scale: float = 1.0,
    soft_cap: float | None = None,
) -> Tensor:
    """The float32 sum of `weights` times the cross-entropy of `soft_cap(scale * hidden @ head.T)`.

    The logits never exist all at once. Where a weight is 0 the target is ignored, and costs nothing.
    """
    check_tensors(
        "head_loss",
        hidden=(hidden, "... embed"),
        head=(head, "vocab embed"),
        targets=(targets, "..."),
        weights=(weights, "..."),
    )
    hidden = autocast(hidden)
    check_floats("head_loss", hidden=hidden)
    check_floats("head_loss", head=head)
    check_integers("head_loss", targets=targets)
    check_constants("head_loss", weights=weights, scale=scale, soft_cap=soft_cap)
    check_positive("head_loss", soft_cap=soft_cap)
    weights = weights.flatten().float()
    targets = operators.checked_targets(targets.flatten().long(), weights, head.shape[0])
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in (hidden, head)]
    return operators.head_loss(_rows(hidden), head, targets, weights, scale, soft_cap or 0.0, *wanted)[0]


def _norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor,
    bias: Tensor | None,
    epsilon: float,
    zero_centered: bool,
) -> tuple[Tensor, Tensor]:
    check_tensors(op, x=(x, "... embed"), scale=(scale, "embed"))
    check_floats(op, x=x)
    if residual is not None:
        check_tensors(op, x=(x, "... embed"), residual=(residual, "... embed"))
        check_floats(op, x=x, residual=residual)
    if bias is not None:
        check_tensors(op, x=(x, "... embed"), bias=(bias, "embed"))
    check_constants(op, epsilon=epsilon)
    if not epsilon >= 0:
        raise ValueError(f"{op}: epsilon must be 0 or more, not {epsilon}.")
    added = x.new_empty(0, x.shape[-1]) if residual is None else _rows(residual)
    scale = 1 + scale.float() if zero_centered else scale.float()
    bias = scale.new_empty(0) if bias is None else bias.float()
    y, total = operators.norm(_rows(x), added, scale, bias, epsilon, op.endswith("layer_norm"))
    return y.view(x.shape), x if residual is None else total.view(x.shape)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _segments(segments: Tensor | None, query: Tensor) -> Tensor:
    if segments is None:
        return query.new_ones(query.shape[:2], dtype=torch.int32)
    check_tensors("attention", query=(query, "batch length heads head"), segments=(segments, "batch length"))
    check_integers("attention", segments=segments)
    return segments.int()
