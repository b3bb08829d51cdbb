"""PEFT's LoRA folders, read and written.

Where transformers fuses what we keep apart (a gate and an up projection, say), PEFT has one adapter for the
whole. Ours are written side by side, as one of their summed rank. PEFT's is read as a copy of `down` for each
part, with that part's rows of `up`.
"""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Sharding
from safetensors.numpy import save

from headway import hub
from headway.errors import InputError
from headway.hf.export_files import as_json
from headway.hf.layout import Piece, own_name, pieces_of
from headway.hf.tensor_file import Tensor, read_header
from headway.layers import Router
from headway.models import Model, choosing
from headway.models.tuning import DOWN, UP, beside

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
# Each of these makes the adapter mean something other than a plain product on the source's own weights.
VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
MERGE_IT = "Merge it into its model with PEFT, and train from that."
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def adapter_files(weights: Mapping[str, np.ndarray], model: Model, base: hub.Source) -> dict[str, bytes]:
    """Each file's content. `weights` hold the adapters, and `base` is the model that they belong to."""
    params, tuning = model.params, model.tuning
    grouped = defaultdict(list)
    for name in (name for name in params if beside(name, DOWN) in params):
        # transformers' own modules hold all experts in one tensor.
        way = next(way for way in params[name].stored if "{expert}" not in way.name)
        for piece in pieces_of(name, params[name], way):
            grouped[model.in_transformers(piece.name)].append(piece)
    tensors: dict[str, np.ndarray] = {}
    ranks = {}
    for name, pieces in grouped.items():
        down, up = _joined(weights, pieces)
        ranks[name.removesuffix(".weight")] = down.shape[-2]
        if down.ndim == 3:
            down, up = down.reshape(-1, down.shape[-1]), up.transpose(1, 2, 0).reshape(up.shape[1], -1)
        module = _module(name, grouped)
        tensors |= {f"{PREFIX}{module}.lora_A.weight": down, f"{PREFIX}{module}.lora_B.weight": up}
    # Experts and routers are no linear modules in transformers, so PEFT reaches them as parameters.
    routers = {model.in_transformers(name) for name in choosing.products(model, Router)}
    bare = [name for name in grouped if name in routers or not name.endswith(".weight")]
    modules = [name.removesuffix(".weight") for name in grouped if name not in bare]
    wider = {re.escape(name): rank for name, rank in ranks.items() if rank != tuning.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name if base.revision else str(base.folder),
        "revision": base.revision,
        "inference_mode": True,
        "r": tuning.rank,
        "lora_alpha": int(tuning.alpha) if float(tuning.alpha).is_integer() else tuning.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(it[0].stored.transposed and name not in bare for name, it in grouped.items()),
        "target_modules": _shortened(modules, model),
        **({"target_parameters": bare} if bare else {}),
        "rank_pattern": wider,
        "alpha_pattern": {name: tuning.scale * rank for name, rank in wider.items()},
    }
    content = save({name: np.ascontiguousarray(it) for name, it in tensors.items()}, {"format": "pt"})
    return {CONFIG: as_json(config), WEIGHTS: content}


def _joined(weights: Mapping[str, np.ndarray], pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
    downs, ups = [], []
    for piece in pieces:
        own = weights[beside(piece.param, UP)][piece.index]
        up = np.zeros((*own.shape[:-2], _outputs(piece), own.shape[-1]), np.float32)
        up[..., _rows(piece), :] = own
        downs.append(weights[beside(piece.param, DOWN)][piece.index])
        ups.append(up)
    return np.concatenate(downs, -2), np.concatenate(ups, -1)


def _all_pieces(model: Model) -> list[Piece]:
    """In every way that checkpoints hold them."""
    return [
        it
        for name, param in model.params.items()
        for way in param.stored
        for it in pieces_of(name, param, way)
    ]


def _outputs(piece: Piece) -> int:
    return piece.tensor_shape[-1 if piece.stored.transposed else -2]


def _rows(piece: Piece) -> slice | np.ndarray:
    """The piece's outputs among those of its tensor."""
    return piece.locate(slice(0, size) for size in piece.shape)[-1 if piece.stored.transposed else -2]


def _module(tensor: str, adapted: Iterable[str]) -> str:
    """PEFT wraps a module once for each of its adapted parameters, in their order."""
    module, _, own = tensor.rpartition(".")
    return f"{module}.base_layer" if own == "gate_up_proj" and f"{module}.down_proj" in adapted else module


def _shortened(modules: list[str], model: Model) -> list[str]:
    """`q_proj` for all modules of that name, which is the form that servers know."""
    if any(".language_model." in name for name in modules):
        return modules  # A vision tower has modules of the same names.
    every = {model.in_transformers(it.name).removesuffix(".weight") for it in _all_pieces(model)}
    taken = {name.rpartition(".")[2] for name in every - set(modules)}
    return sorted({name if (last := name.rpartition(".")[2]) in taken else last for name in modules})


@dataclass(frozen=True)
class Factors:
    """PEFT's adapter of a tensor, for one piece of it."""

    piece: Piece
    down: Tensor
    up: Tensor
    rank: int
    scale: float

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        stack = self.piece.shape[:-2]
        down = self.down.read().astype(np.float32).reshape(*stack, self.rank, -1)
        up = self.up.read().astype(np.float32).reshape(-1, self.rank, *stack)
        return down, (np.moveaxis(up, -1, 0) if stack else up)[..., _rows(self.piece), :]


@dataclass(frozen=True)
class Adapter:
    """A folder that PEFT or `headway export` wrote."""

    folder: Path

    @classmethod
    def named(cls, setting: str) -> Self:
        return cls(Path(setting).expanduser())

    def fingerprint(self) -> str:
        settings = json.dumps(self._config, sort_keys=True).encode()
        with (self.folder / WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(settings)).hexdigest()[:40]

    def shape(self, model: Model) -> tuple[set[str], int, float]:
        """The single weights that it adapts, its rank and its alpha. Lower ranks are padded to the highest."""
        found = self._factors(model)
        params, names = model.params, set()
        for piece in (it.piece for it in found):
            layer = piece.index[0] if piece.index else 0
            names.add(model.single_names(piece.param, params[piece.param])[layer])
        if unfit := names - choosing.adaptable(model):
            raise InputError(f"{self.folder} adapts {min(unfit)}, which Headway cannot. {MERGE_IT}")
        widest = max(found, key=lambda it: it.rank)
        return names, widest.rank, widest.scale * widest.rank

    def weights(self, model: Model, placed: Mapping[str, Sharding]) -> dict[str, jax.Array]:
        """For the model that `shape` described."""
        params = model.params
        arrays = {name: np.zeros(params[name].shape, np.float32) for name in placed}
        for each in self._factors(model):
            down, up = each.read()
            name, index = each.piece.param, each.piece.index
            arrays[beside(name, DOWN)][index][..., : each.rank, :] = down
            arrays[beside(name, UP)][index][..., : each.rank] = up * (each.scale / model.tuning.scale)
        return {
            name: jax.make_array_from_callback(it.shape, placed[name], it.__getitem__)
            for name, it in arrays.items()
        }

    @cached_property
    def _config(self) -> dict[str, Any]:
        for name in (CONFIG, WEIGHTS):
            if not (self.folder / name).is_file():
                raise InputError(
                    f"lora.adapter: there is no {self.folder / name}. Give the folder that PEFT's "
                    "save_pretrained or `headway export --adapter` wrote."
                )
        config = hub.read_json(self.folder / CONFIG)
        odd = [key for key in VARIANTS if config.get(key)]
        odd += ["peft_type"] * (config.get("peft_type") != "LORA")
        odd += ["init_lora_weights"] * (config.get("init_lora_weights") not in PLAIN_STARTS)
        if odd:
            raise InputError(
                f"{self.folder / CONFIG}: with {odd[0]} = {config.get(odd[0])!r} this is no plain LoRA. {MERGE_IT}"
            )
        return config

    def _factors(self, model: Model) -> list[Factors]:
        if not isinstance(ends := self._config.get("target_parameters") or [], list):
            raise InputError(
                f"{self.folder / CONFIG}: target_parameters is {ends!r}. Make it a list of names."
            )
        bare = tuple(f".{end}" for end in ends)
        pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for tensor in read_header(self.folder / WEIGHTS):
            if not (parts := re.fullmatch(r"(.+)\.lora_([AB])(?:\.default)?\.weight", tensor.name)):
                raise InputError(
                    f"{tensor.path} holds {tensor.name}, which is no linear weight's adapter. If that was not "
                    f"trained, save with save_embedding_layers=False. {MERGE_IT}"
                )
            pairs[own_name(model, parts[1].removeprefix(PREFIX))][parts[2]] = tensor
        pieces = _all_pieces(model)
        targeted = {it.name for it in pieces if f".{model.in_transformers(it.name)}".endswith(bare)}
        found, used = [], set()
        for piece in pieces:
            module = _module(piece.name, targeted)
            if module in pairs and (piece.name in targeted or piece.name.endswith(".weight")):
                used.add(module)
                found.append(self._checked(piece, model.in_transformers(piece.name), pairs[module]))
        if left := pairs.keys() - used:
            raise InputError(
                f"{self.folder} adapts {min(left)}, which the model lacks. Give the model that it was trained on."
            )
        if not found:
            raise InputError(f"{self.folder / WEIGHTS} holds no tensor. Save the adapter again.")
        return found

    def _checked(self, piece: Piece, module: str, pair: Mapping[str, Tensor]) -> Factors:
        if len(piece.shape) < 2:
            raise InputError(f"{self.folder} adapts {piece.name}, which is no matrix. {MERGE_IT}")
        count = math.prod(piece.shape[:-2])
        shapes = [list(pair[key].shape) if key in pair else [] for key in "AB"]
        rank = shapes[0][0] // count if shapes[0] else 0
        if not rank or shapes != [[count * rank, piece.shape[-1]], [_outputs(piece), count * rank]]:
            raise InputError(
                f"{self.folder}: the adapter of {module} has the shapes {shapes[0]} and {shapes[1]}, which do not fit "
                f"the model's {list(piece.tensor_shape)}. Give the model that it was trained on."
            )
        names = module, module.removesuffix(".weight")
        alphas = self._config.get("alpha_pattern") or {}
        try:
            own = [it for end, it in alphas.items() for key in names if re.fullmatch(rf"(.*\.)?({end})", key)]
            alpha: Any = own[0] if own else self._config.get("lora_alpha")
            scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        except (AttributeError, TypeError, re.error):
            scale = 0
        if not 0 < scale < math.inf:
            raise InputError(
                f"{self.folder / CONFIG} gives no positive number as the alpha of {module}. "
                "Mend lora_alpha or alpha_pattern."
            )
        return Factors(piece, pair["A"], pair["B"], rank, scale)
