"""The layer through which every product with a weight goes."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from headway import ops, sharding
from headway.layers.frozen import multiply, where_it_lies
from headway.layers.layer import Layer, Weights
from headway.layers.scope import Scope
from headway.params import Constant, Param, Part, Stored

# Selective remat keeps the values that carry this name, and computes the rest again.
PRODUCT = "product"
# A layer opens with weights whose outputs are one of these, and closes with one whose inputs are.
SPLIT_FEATURES = ("heads", "kv_heads", "mlp")


class Columns(NamedTuple):
    """A device's own outputs of a weight that `sharding.shard_unmatched` has split."""

    weight: Any


@dataclass(frozen=True)
class Linear(Layer):
    """One whose inputs are split adds up the devices' products, and leaves each device its own tokens."""

    name: str
    inputs: int
    outputs: int
    # The logical axes of the weight, which is [outputs, inputs].
    axes: tuple[str | None, str | None] = (None, "embed")
    bias: bool = False
    # Where checkpoints fuse it with others: that module's name, and this one's part of its outputs.
    fused: tuple[str, Part] | None = None
    # Checkpoints hold the weight as [inputs, outputs].
    transposed: bool = False
    # Never in eight bits: its few outputs make choices or rates, which rounding would upset.
    wide: bool = False
    # How many entries of its `heads` or `kv_heads` axis make one head.
    unit: int = 1

    knows_axes = True

    def __call__(
        self, weights: Weights, x: Float[Array, "... inputs"], scope: Scope | None = None
    ) -> Float[Array, "... outputs"]:
        weight = where_it_lies(weights, f"{self.name}.weight")
        if isinstance(weight, Columns):
            columns = ops.linear(sharding.gather(x, "stream", 1), weight.weight)
            output = sharding.exchange(columns, "stream", 1, -1)
        else:
            output = multiply(x, weight)
        if self.axes[1] in SPLIT_FEATURES:
            output = sharding.scatter(output, "stream", 1)
        if self.bias:
            output = (output + weights[f"{self.name}.bias"]).astype(x.dtype)
        return checkpoint_name(output, PRODUCT)

    def params(self) -> dict[str, Param]:
        module, part = self.fused or (self.name, None)
        stored = Stored(f"{module}.weight", self.transposed, part)
        weight = Param(
            (self.outputs, self.inputs), self.axes, (stored,), narrows=not self.wide, unit=self.unit
        )
        params = {f"{self.name}.weight": weight}
        if self.bias:
            stored = Stored(f"{module}.bias", part=part and replace(part, axis=-1))
            axis = None if self.axes[0] == "embed" else self.axes[0]
            params[f"{self.name}.bias"] = Param(
                (self.outputs,), (axis,), (stored,), Constant(0), decays=False, unit=self.unit
            )
        return params

    def kept_values(self, selective: bool) -> float:
        # With no remat, the layers on either side count what they keep.
        return self.outputs if selective else 0
