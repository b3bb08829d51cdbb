"""Qwen3-MoE: Qwen3 with routed experts in place of some or all of its MLPs."""

from headway.layers import Experts, Layer, Mixture
from headway.models import Fields, Model, expert_fields, standard


def describe(config: Fields) -> Model:
    config.defaults(num_key_value_heads=4, max_position_embeddings=32_768, rms_norm_eps=1e-6)
    config.defaults(intermediate_size=6144, moe_intermediate_size=768, sliding_window=4096)
    config.defaults(num_experts=128, num_experts_per_tok=8)
    # Unlike Qwen3's, this family's window covers all layers or none.
    config.inert("max_window_layers", "sliding_window")
    # Fields of the makers' own code, with the values that describe what transformers computes.
    config.require("qkv_bias", False)
    config.require("use_qk_norm", True)
    config.require("shared_expert_intermediate_size", 0)

    size = standard.head_size(config)
    attention = standard.attention(
        config,
        window=config.optional_size("sliding_window") if config.flag("use_sliding_window") else None,
        **standard.attention_biases(config),
        **standard.query_key_norms(config, size, size),
    )
    return standard.decoder(config, [standard.pre_norm_block(config, attention, it) for it in _mlps(config)])


def _mlps(config: Fields) -> list[Layer]:
    dense = standard.gated_mlp(config)
    router = expert_fields.router(
        config,
        "mlp.gate",
        synonym="num_local_experts",
        renormalize=config.flag("norm_topk_prob"),
        balance_weight=expert_fields.balance_weight(config),
    )
    sparse = Mixture(
        "mlp", Experts("mlp.experts", router, config.size("moe_intermediate_size"), dense.activation)
    )
    period, listed = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        config.fail("mlp_only_layers", "must be a list of layers' numbers")
    layers = range(standard.depth(config))
    return [dense if layer in listed or (layer + 1) % period else sparse for layer in layers]
