"""The forward pass: the embedding, a scan over each segment, and the head."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from headway import ops, sharding
from headway.config.settings import Remat
from headway.layers import Layer, Linear, Scope, Weights
from headway.layers.block import Stream
from headway.layers.experts import PROJECTIONS, Experts
from headway.layers.frozen import IN_STACK, InStack, as_array, base_of
from headway.layers.linear import PRODUCT
from headway.layers.scope import example_lengths
from headway.models.model import Model
from headway.models.pipeline import run_pipeline
from headway.ops.backend import loops_are_slow, runs_natively
from headway.ops.cpu.calls import is_on_one_device
from headway.sharding import place
from headway.sharding.shards import fetch, gathered_again, own_layers

Rows = Int[Array, "batch length"]
Shared = dict[str, Any]
# What a block gathered: its sums of extra losses, and its layers' outputs if they were asked for.
Gathered = tuple[dict[str, Array], OrderedDict[str, Array] | None]


class Context(NamedTuple):
    """What every block is told. Each array has rows first, so that a pipeline can cut it into microbatches."""

    positions: Rows
    segments: Rows
    row_segments: Rows
    angles: list[tuple[Array, Array]]  # For each of the model's ropes.
    shared: Shared


class Head(NamedTuple):
    """logits = soft_cap * tanh(scale * hidden @ weight.T / soft_cap)."""

    weight: Float[Array, "vocab embed"]
    scale: float
    soft_cap: float | None


def forward(
    model: Model,
    weights: Weights,
    tokens: Rows,
    positions: Rows,
    segments: Rows,
    *,
    dtype: DTypeLike,
    remat: Remat = "none",
    microbatches: int = 1,
) -> tuple[Stream, dict[str, tuple[Array, Array]]]:
    """The hidden states after the last norm, and each extra loss as a sum and a count.

    In a split step it takes whole rows, and gives the states and the sums of this device's own tokens. The rows
    pass through a pipeline in that many `microbatches`.
    """
    x, gathered = _run_blocks(model, weights, tokens, positions, segments, dtype, remat, microbatches)
    losses = {
        name: (jnp.asarray(sum(sums[name].sum() for sums, _ in gathered.values() if name in sums)), count)
        for name, count in extra_loss_counts(model, segments).items()
    }
    scope = Scope(sharding.own_stretches(positions, 1), sharding.own_stretches(segments, 1), rows=segments)
    return model.final_norm(weights, x, scope), losses


def trace(
    model: Model, weights: Weights, tokens: Rows, positions: Rows, segments: Rows, *, dtype: DTypeLike
) -> OrderedDict[str, Array]:
    """Each named layer's and each block's output, by its module's name in transformers, in running order.

    The first is the token embedding's, and the last is what `forward` returns.
    """
    outputs = OrderedDict({model.embedding.name: model.embedding(weights, tokens, dtype)})
    x, gathered = _run_blocks(model, weights, tokens, positions, segments, dtype, "none", 1, traced=True)
    for layer in range(len(model.blocks)):
        layers = next(layers for layers in gathered if layer in layers)
        for name, stacked in (gathered[layers][1] or {}).items():
            outputs[f"{model.blocks_name}.{layer}.{name}".rstrip(".")] = stacked[layers.index(layer)]
    Scope(positions, segments, outputs=outputs).run(model.final_norm, weights, x)
    return outputs


def extra_loss_counts(model: Model, segments: Rows) -> dict[str, Array]:
    """The counts that `forward` will return, known before it runs."""
    counts: dict[str, Array] = {}
    for segment in model.segments:
        for layer in (layer for block in segment.period for layer in block.walk()):
            for name, count in layer.loss_counts(segments).items():
                counts[name] = counts.get(name, 0) + segment.repeats * count
    return counts


def head(model: Model, weights: Weights) -> Head:
    return Head(as_array(weights[model.head_weight_name]), model.logit_scale, model.logit_soft_cap)


def logits(model: Model, weights: Weights, hidden: Float[Array, "... embed"]) -> Float[Array, "... vocab"]:
    """All the logits, in float32. Training never holds them: it uses `ops.head_loss`."""
    weight, scale, soft_cap = head(model, weights)
    scores = ops.linear(hidden, weight).astype(jnp.float32) * scale
    return scores if soft_cap is None else soft_cap * jnp.tanh(scores / soft_cap)


def embed(model: Model, weights: Weights, tokens: Rows, positions: Rows, dtype: DTypeLike) -> Stream:
    x = model.embedding(weights, tokens, dtype)
    if model.position_embedding:
        x = x + model.position_embedding(weights, positions, dtype)
    return place(x, "batch", "length", "embed")


def layer_inputs(model: Model, weights: Weights, tokens: Rows, embedded: Stream) -> Shared:
    """What each block finds in `Scope.shared` for itself alone, with a first axis over all layers."""
    return model.layer_inputs(weights, tokens, embedded) if model.layer_inputs else {}


def stacked_weights(model: Model, weights: Weights, layers: range) -> Weights:
    """The weights of a block, under the block's own names, with a first axis over these layers."""
    prefix = f"{model.stack_name(layers)}."
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _run_blocks(
    model: Model,
    weights: Weights,
    tokens: Rows,
    positions: Rows,
    segments: Rows,
    dtype: DTypeLike,
    remat: Remat,
    microbatches: int,
    traced: bool = False,
) -> tuple[Stream, dict[range, Gathered]]:
    whole = tokens, positions, example_lengths(positions, segments), segments
    tokens, positions, lengths, own_segments = (sharding.own_stretches(rows, 1) for rows in whole)
    x = embed(model, weights, tokens, positions, dtype)
    inputs = layer_inputs(model, weights, tokens, x)
    context = Context(
        positions, own_segments, segments, [rope.angles(positions, lengths) for rope in model.ropes], {}
    )

    def run_block(block: Layer, context: Context, x: Stream, own: Weights) -> tuple[Stream, Shared, Gathered]:
        angles = dict(zip(model.ropes, context.angles, strict=True))
        scope = Scope(context.positions, context.segments, angles, rows=context.row_segments)
        scope.outputs, scope.shared = OrderedDict() if traced else None, dict(context.shared)
        x = block(_with_places(fetch(own)), x, scope)
        if scope.outputs is not None:
            scope.outputs[""] = x
        added = {name: value for name, value in scope.shared.items() if name not in context.shared}
        return x, added, (scope.losses, scope.outputs)

    def run_period(
        period: tuple[Layer, ...], context: Context, x: Stream, owns: tuple[list[Weights], list[Shared]]
    ) -> tuple[Stream, tuple[Shared, list[Gathered]]]:
        added: Shared = {}
        results = []
        for block, own, given in zip(period, *owns, strict=True):
            run = _rematerialised(partial(run_block, block), remat, own)
            x, more, result = run(context._replace(shared=context.shared | added | given), x, own)
            added |= more
            results.append(result)
        return x, (added, results)

    gathered: dict[range, Gathered] = {}
    for segment in model.segments:
        stacks = [layers for _, layers in segment.members()]
        owns = [stacked_weights(model, weights, layers) for layers in stacks]
        given = [
            {name: value[at.start : at.stop : at.step] for name, value in inputs.items()} for at in stacks
        ]
        repeat: Callable = partial(run_period, segment.period)
        if segment is model.pipelined and sharding.size("layer") > 1:
            x, added, results = run_pipeline(
                repeat, context, x, owns, given, repeats=segment.repeats, microbatches=microbatches
            )
        else:
            # With remat a loop is needed: unrolled, XLA runs each recomputation early or drops it.
            unroll = remat == "none" and loops_are_slow(x.dtype)
            kept = [_left_in_stacks(block, own) for block, own in zip(segment.period, owns, strict=True)]
            scanned = own_layers(owns, staged=False), given
            x, (added, results) = _scan(partial(repeat, context), x, scanned, kept, segment.repeats, unroll)
            added = jax.tree.map(lambda repeated: repeated[-1], added)
        context = context._replace(shared=context.shared | added)
        gathered.update(zip(stacks, results, strict=True))
    return x, gathered


def _left_in_stacks(block: Layer, own: Weights) -> Weights:
    """The matrices that the CPU's kernel can take whole. A user's layer finds nothing but its weights."""
    if not all(type(layer).__module__.startswith("headway.") for layer in block.walk()):
        return {}
    names = [f"{layer.name}.weight" for layer in block.walk() if type(layer) is Linear]
    # Split experts work in rounds, which differentiate all that they are given.
    if sharding.size("expert") == 1:
        routed = (layer.name for layer in block.walk() if type(layer) is Experts)
        names += [f"{name}.{projection}.weight" for name in routed for projection in PROJECTIONS]
    stacks = {name: base_of(own.get(name)) for name in names}
    return {
        name + IN_STACK: jax.lax.stop_gradient(it)
        for name, it in stacks.items()
        if isinstance(it, Array) and runs_natively("linear", it) and is_on_one_device(it)
    }


def _scan(repeat: Callable, x: Stream, scanned: Any, whole: list[Weights], repeats: int, unroll: bool) -> Any:
    """Beside its own weights, each repeat gets the stacks in `whole` with the number of its layer."""

    def once(x: Stream, sliced: Any) -> Any:
        (owns, given), layer = sliced
        places = ({name: (stack, layer) for name, stack in stacks.items()} for stacks in whole)
        return repeat(x, ([own | more for own, more in zip(owns, places, strict=True)], given))

    return jax.lax.scan(once, x, (scanned, np.arange(repeats, dtype=np.int32)), unroll=unroll)


def _with_places(own: Weights) -> Weights:
    """Inside any remat, where a place and its matrix can still be told to be the same array."""
    return dict(own) | {
        name: InStack(it[0], it[1], base_of(own[name.removesuffix(IN_STACK)]))
        for name, it in own.items()
        if name.endswith(IN_STACK)
    }


def _rematerialised(function: Callable, remat: Remat, weights: Weights) -> Callable:
    policies = jax.checkpoint_policies
    match remat:
        case "none":
            kept = gathered_again(weights)
            return jax.checkpoint(function, policy=kept) if kept else function
        case "selective":
            return jax.checkpoint(function, policy=policies.save_only_these_names(PRODUCT))
        case "offload":
            policy = policies.save_and_offload_only_these_names(
                names_which_can_be_saved=[],
                names_which_can_be_offloaded=[PRODUCT],
                offload_src="device",
                offload_dst="pinned_host",
            )
            return jax.checkpoint(function, policy=policy)
        case "full":
            return jax.checkpoint(function)
    raise ValueError(f"The remat policy {remat!r} is unknown. Use none, selective, offload or full.")
