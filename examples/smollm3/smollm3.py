"""SmolLM3: Llama in which some layers, by default every fourth, have no positions at all."""

from headway.layers import Block
from headway.models import Fields, Model, standard
from headway.models.rope_fields import read_rope
from headway.models.standard import FULL, SLIDING

MODEL_TYPES = ["smollm3"]


def describe(config: Fields) -> Model:
    config.defaults(num_key_value_heads=4, max_position_embeddings=32_768, rms_norm_eps=1e-6)
    config.defaults(rope_theta=2_000_000, tie_word_embeddings=True)
    # Published configs carry it, and transformers never reads it.
    config.inert("max_window_layers")

    turned = _has_rope(config)
    windowed = config.flag("use_sliding_window") and "sliding_window" in config
    kinds = standard.layer_types(config, lambda layer: SLIDING if windowed and not turned[layer] else FULL)
    if SLIDING in kinds and not windowed:
        config.fail("layer_types", "sliding layers need use_sliding_window and sliding_window")

    rope = read_rope(config, standard.head_size(config))
    mlp = standard.gated_mlp(config, bias=config.flag("mlp_bias"))

    def block(kind: str, has_rope: bool) -> Block:
        attention = standard.attention(
            config,
            rope=rope if has_rope else None,
            window=standard.window(config, kind),
            **standard.attention_biases(config),
        )
        return standard.pre_norm_block(config, attention, mlp)

    return standard.decoder(config, map(block, kinds, turned))


def _has_rope(config: Fields) -> list[bool]:
    layers, interval = standard.depth(config), config.size("no_rope_layer_interval", 4)
    # Despite the field's name, 1 marks a layer that has RoPE.
    marks = config.get("no_rope_layers", [(layer + 1) % interval != 0 for layer in range(layers)])
    if not isinstance(marks, list) or len(marks) < layers or any(mark not in (0, 1) for mark in marks):
        config.fail("no_rope_layers", f"must give 0 or 1 for each of the {layers} layers")
    return [bool(mark) for mark in marks[:layers]]
