"""A small config with every kind of layer that a large one has.

Counts shrink. The sizes of heads stay, and with them every RoPE frequency and attention scale.
"""

import copy
import importlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from headway import models, params
from headway.errors import InputError
from headway.models import Model
from headway.models.registry import attempt

Config = dict[str, Any]

WIDTH = 96
# An example must pass this length before a RoPE that depends on length changes.
ROPE_SWITCH = 64
MOST_PARAMETERS = 200_000_000
DEPTH_FIELDS = ("num_hidden_layers", "n_layer", "num_layers", "depth")
WIDTH_FIELDS = ("hidden_size", "n_embd", "d_model")
HEADS_FIELDS = ("num_attention_heads", "n_head", "num_heads")
HEADS = re.compile(r".*_heads?")
INNER_SIZES = re.compile(r".*intermediate_size.*|.*_rank|.*ffn_(dim|hidden_size)|n_inner|out_hidden_size")
WINDOWS = re.compile(r"sliding_window|.*window_size|attention_chunk_size")
# The most that a field keeps, by the pattern of its name.
LIMITS = {
    r"vocab_size.*": 320,
    WINDOWS.pattern: 40,
    r"(num|n)_(local_|routed_)?experts": 16,
    r".*experts_per_tok(en)?|top_k_experts": 3,
    r"n_group": 4,
    r"topk_group": 2,
}
# Small values seldom reach a real cap or clamp.
CAPS, CAP = re.compile(r".*softcapping|.*_limit|clip_qkv"), 3.0
# What a config may leave to its family's defaults.
USUAL_FIELDS = """
    num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size
    moe_intermediate_size sliding_window num_experts num_local_experts n_routed_experts num_experts_per_tok
    n_group topk_group q_lora_rank kv_lora_rank n_layer n_embd n_head
""".split()  # noqa: SIM905


def shrink(config: Mapping[str, Any], origin: str, expanded: Mapping[str, Any] | None = None) -> Config:
    """`expanded` is transformers' reading of the text config: it may list kinds of layer that the family misses."""
    model = models.describe(config, origin)
    family = importlib.import_module(models.known_families()[config["model_type"]])
    depth = len(model.blocks)
    lists = [
        each for part in (text_part(config), expanded or {}) for each in _per_layer(part, depth).values()
    ]
    kinds = [(block, *(repr(each[layer]) for each in lists)) for layer, block in enumerate(model.blocks)]
    # Twice as far as the last new kind, so that the pattern has to repeat.
    enough = min(depth, 2 * (max(kinds.index(kind) for kind in kinds) + 1))

    def of_depth(layers: int) -> tuple[Config, Model]:
        small = _resized(config, origin, layers)
        text_part(small).update(getattr(family, "SHRUNK", {}))
        return small, models.describe(small, f"{origin}, shrunk")

    try:
        small, described = of_depth(enough)
        complete = len(set(described.blocks)) >= len(set(model.blocks))
    except models.UnsupportedModel:
        complete = False
    if not complete:
        # Some kind is placed by counting from the end.
        small, described = of_depth(depth)
    if (size := params.count(described.params)) > MOST_PARAMETERS:
        raise InputError(
            f"{origin} still has {size:,} parameters when shrunk, as its sizes have unusual names. "
            'Give them small values in the family\'s file, as in SHRUNK = {"expert_width": 48}.'
        )
    return small


def text_part(config: Any) -> Config:
    return config.get("text_config") or config


def with_fields(config: Mapping[str, Any], fields: Mapping[str, Any]) -> Config:
    """A copy whose text config has these too."""
    filled = copy.deepcopy(dict(config))
    text_part(filled).update(fields)
    return filled


def is_bound(key: str) -> bool:
    """A window, a cap or a clamp: at its real value, a small model never reaches it."""
    return bool(WINDOWS.fullmatch(key) or CAPS.fullmatch(key))


def _assumed_sizes(config: Mapping[str, Any], origin: str) -> Config:
    """The family's defaults for the sizes that the text config leaves out."""
    text, fields = text_part(config), attempt(config, origin, config.get("model_type"))[1]
    own = fields if text is config else fields.section("text_config")
    return {key: own.get(key) for key in USUAL_FIELDS if key not in text and own.get(key) is not None}


def _resized(config: Mapping[str, Any], origin: str, layers: int) -> Config:
    small = with_fields(config, _assumed_sizes(config, origin))
    text = text_part(small)
    towers = [part for key, part in small.items() if key.endswith("_config") and isinstance(part, dict)]
    for part in [small, *towers]:
        _resize(part, layers if part is text else 1)
        # Random weights are float32, and no repository's code runs.
        for key in ("quantization_config", "auto_map", "dtype", "torch_dtype"):
            part.pop(key, None)
    # transformers' own defaults for these may lie outside the small vocabulary.
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    _bring_switch_near(text)
    return small


def _resize(part: Config, layers: int) -> None:
    if depth_field := _first(part, DEPTH_FIELDS):
        _cut(part, depth_field, layers)
    before = dict(part)
    sizes = list(_whole_numbers(part))
    inner = sorted({value for _, key, value in sizes if INNER_SIZES.fullmatch(key)})
    for holder, key, value in sizes:
        if INNER_SIZES.fullmatch(key):
            # Sizes that differed still do, so that no mix-up can hide.
            holder[key] = min(value, 48 + 32 * inner.index(value))
        elif HEADS.fullmatch(key):
            # 4, 2 and 1 keep the heads of one kind of layer in order, and each a multiple of the next.
            peers = {it for _, name, it in sizes if HEADS.fullmatch(name) and name[:3] == key[:3]}
            holder[key] = min(value, max(1, 4 >> sum(it > value for it in peers)))
        for pattern, limit in LIMITS.items():
            if re.fullmatch(pattern, key):
                holder[key] = min(value, limit)
    caps = [key for key, value in part.items() if CAPS.fullmatch(key) and type(value) in (int, float)]
    part |= {key: min(part[key], CAP + number) for number, key in enumerate(caps)}
    width, heads = _first(part, WIDTH_FIELDS), _first(part, HEADS_FIELDS)
    if width and heads:
        # Where a head's size follows from the width, the width must keep it.
        share = before[width] // before[heads]
        stated = [value for _, key, value in sizes if key.endswith("head_dim")]
        independent = stated and part.get("head_dim") != share
        part[width] = min(before[width], WIDTH) if independent else share * part[heads]


def _cut(part: Config, depth_field: str, layers: int) -> None:
    """Keep the first layers, in each way that configs have of speaking about single layers."""
    per_layer = _per_layer(part, part[depth_field])
    for key, value in part.items():
        if key in per_layer:
            part[key] = value[:layers]
        elif isinstance(value, list) and "layer" in key and all(type(it) is int for it in value):
            part[key] = [layer for layer in value if layer < layers]
        elif isinstance(value, dict) and "layer" in key and all(name.isdigit() for name in value):
            part[key] = {layer: own for layer, own in value.items() if int(layer) < layers}
    part[depth_field] = layers


def _bring_switch_near(text: Config) -> None:
    """Have a RoPE that changes with length do so at `ROPE_SWITCH`. Other scalings keep their real figures."""
    original, longest = "original_max_position_embeddings", "max_position_embeddings"
    for rope in (text.get("rope_scaling"), text.get("rope_parameters")):
        if not isinstance(rope, dict):
            continue
        holders = [holder for holder in (text, rope) if holder.get(original)]
        if "long_factor" in rope:
            holders = holders or [text]
        elif "dynamic" in (rope.get("rope_type"), rope.get("type")):
            text[longest] = min(text.get(longest, ROPE_SWITCH), ROPE_SWITCH)
        else:
            continue
        for holder in holders:
            holder[original] = min(holder.get(original) or ROPE_SWITCH, ROPE_SWITCH)


def _per_layer(part: Mapping[str, Any], depth: int) -> dict[str, list]:
    return {
        key: value
        for key, value in part.items()
        if isinstance(value, list) and len(value) == depth and not re.search("token|architectures", key)
    }


def _whole_numbers(part: Config) -> Iterator[tuple[Config, str, int]]:
    for key, value in part.items():
        if type(value) is int and value > 0:
            yield part, key, value
        elif isinstance(value, dict) and (key.isdigit() or "layer" in key):
            yield from _whole_numbers(value)


def _first(part: Config, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if type(part.get(name)) is int and part[name] > 0), None)
