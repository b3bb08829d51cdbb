"""A model: an embedding, blocks and a head."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from headway.layers import Block, Embedding, Layer, Linear, Residual, Rope
from headway.layers.layer_inputs import LayerInputs
from headway.models.tuning import UNTUNED, Tuning
from headway.params import Normal, Param, Stored
from headway.sharding.placement import COMPUTED_APART


@dataclass(frozen=True)
class Segment:
    """A period of blocks that repeats from layer `start` on. It is compiled once, and scanned."""

    period: tuple[Layer, ...]
    start: int
    repeats: int

    def members(self) -> list[tuple[Layer, range]]:
        """Each block of the period, with the layers that are that block."""
        step = len(self.period)
        stop = self.start + step * self.repeats
        return [(block, range(self.start + place, stop, step)) for place, block in enumerate(self.period)]


@dataclass(frozen=True)
class Model:
    """Names are those of the modules in transformers' model, whatever its checkpoints call them."""

    embedding: Embedding
    blocks: tuple[Layer, ...]
    final_norm: Layer
    # The longest example that the model was made for. Only learned positions make it a hard limit.
    max_length: int
    # The embedding serves as the head.
    tied: bool
    position_embedding: Embedding | None = None
    layer_inputs: LayerInputs | None = None
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    init_deviation: float = 0.02
    blocks_name: str = "model.layers"
    head_name: str = "lm_head"
    # (pattern, replacement) pairs that `re.sub` applies in turn to a checkpoint's names, to give ours.
    renames: tuple[tuple[str, str], ...] = ()
    # The same from our names to those of transformers' modules, where they differ. PEFT goes by those.
    module_renames: tuple[tuple[str, str], ...] = ()
    # Patterns, matched at the start of our names, of tensors that go from source to export untouched.
    untrained: tuple[str, ...] = ()
    # Set by the registry.
    family: str = ""
    # Set by a run that freezes or adapts weights.
    tuning: Tuning = UNTUNED

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def width(self) -> int:
        return self.embedding.width

    @property
    def length_limit(self) -> int | None:
        """The length beyond which the model cannot run at all, if there is one."""
        return self.position_embedding.rows if self.position_embedding else None

    @property
    def head_weight_name(self) -> str:
        return f"{self.embedding.name if self.tied else self.head_name}.weight"

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        names = {
            block: list(block.params()) if self.tuning.frozen else [] for block in dict.fromkeys(self.blocks)
        }
        treatments = [
            tuple(self.tuning.treatment(f"{self.blocks_name}.{layer}.{name}") for name in names[block])
            for layer, block in enumerate(self.blocks)
        ]
        return _find_segments(self.blocks, treatments)

    @cached_property
    def pipelined(self) -> Segment:
        """The segment that `stage` splits: the longest of those that repeat."""
        return max(self.segments, key=lambda it: (it.repeats > 1, it.repeats * len(it.period)))

    @cached_property
    def unaware(self) -> tuple[str, ...]:
        """The kinds of layer that must see whole rows and whole weights. With any, all blocks do."""
        layers = [layer for block in dict.fromkeys([*self.blocks, self.final_norm]) for layer in block.walk()]
        names = [type(layer).__name__ for layer in layers if not layer.knows_axes]
        # Nothing gathers the tokens for a split product that stands by itself.
        alone = (part for layer in layers if isinstance(layer, Block | Residual) for part in layer.parts())
        names += [it.name for it in alone if isinstance(it, Linear) and set(it.axes) & set(COMPUTED_APART)]
        return tuple(dict.fromkeys(names))

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """Every distinct `rope` field among the layers."""
        found = (
            getattr(layer, "rope", None) for block in dict.fromkeys(self.blocks) for layer in block.walk()
        )
        return tuple(dict.fromkeys(rope for rope in found if isinstance(rope, Rope)))

    def stack_name(self, layers: range) -> str:
        """The start of the names of these layers' stacked weights, as in "model.layers.0-29"."""
        step = f"by{layers.step}" if layers.step > 1 else ""
        return f"{self.blocks_name}.{layers[0]}-{layers[-1]}{step}"

    def in_transformers(self, name: str) -> str:
        for pattern, replacement in self.module_renames:
            name = re.sub(pattern, replacement, name)
        return name

    def name_in_block(self, name: str, param: Param) -> str:
        """As in "mlp.up_proj.weight". A weight outside the blocks keeps its name."""
        return name if param.layers is None else name.removeprefix(f"{self.stack_name(param.layers)}.")

    def single_names(self, name: str, param: Param) -> list[str]:
        """A stack's name for each of its layers, as in "model.layers.3.mlp.up_proj.weight"."""
        if param.layers is None:
            return [name]
        own = self.name_in_block(name, param)
        return [f"{self.blocks_name}.{layer}.{own}" for layer in param.layers]

    @property
    def params(self) -> dict[str, Param]:
        """Every parameter by name. The weights are a dict with the same keys."""
        found = self.embedding.params()
        if self.position_embedding:
            found |= self.position_embedding.params()
        if self.layer_inputs:
            found |= self.layer_inputs.params()
        for segment in self.segments:
            for block, layers in segment.members():
                for name, param in block.params().items():
                    found[f"{self.stack_name(layers)}.{name}"] = self._stacked(name, param, layers)
        found |= self.final_norm.params()
        # Some checkpoints hold a tied matrix under the head's name, or under both.
        names = dict.fromkeys([self.head_weight_name, f"{self.head_name}.weight"])
        shape = (self.vocab_size, self.width)
        found[self.head_weight_name] = Param(shape, ("vocab", "embed"), tuple(map(Stored, names)))
        init = Normal(self.init_deviation)
        tuned: dict[str, Param] = {}
        for name, param in found.items():
            param = replace(param, stored=param.stored or (Stored(name),), init=param.init or init)
            tuned |= self.tuning.params(name, self.single_names(name, param)[0], param)
        return tuned

    def _stacked(self, name: str, param: Param, layers: range) -> Param:
        stored = tuple(
            replace(way, name=f"{self.blocks_name}.{{layer}}.{way.name}")
            for way in param.stored or (Stored(name),)
        )
        is_pipelined = any(layers == own for _, own in self.pipelined.members())
        shape, axes = (len(layers), *param.shape), ("layer" if is_pipelined else None, *param.axes)
        return replace(param, shape=shape, axes=axes, stored=stored, layers=layers)


def _find_segments(blocks: tuple[Layer, ...], treatments: Sequence[Hashable]) -> tuple[Segment, ...]:
    """The division into segments that leaves the fewest blocks to compile."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(kind, len(numbers)) for kind in zip(blocks, treatments, strict=True)]
    # From each layer to the end: the blocks to compile, and the segments that do it.
    best: dict[int, tuple[int, tuple[Segment, ...]]] = {len(blocks): (0, ())}
    for start in reversed(range(len(blocks))):
        options = []
        for size in range(1, len(blocks) - start + 1):
            stop = start
            while kinds[stop : stop + size] == kinds[start : start + size]:
                stop += size
                options.append((size + best[stop][0], len(best[stop][1]), size, -stop))
        compiled, _, size, stop = min(options)
        first = Segment(blocks[start : start + size], start, repeats=(-stop - start) // size)
        best[start] = (compiled, (first, *best[-stop][1]))
    return best[0][1]
