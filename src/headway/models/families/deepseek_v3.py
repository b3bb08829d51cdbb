"""DeepSeek-V3 and R1: latent attention, and after a few dense layers, experts chosen by sigmoids and groups.

The layers of multi-token prediction, which follow the last block, are carried to the export.
"""

from dataclasses import replace

from headway.layers import Experts, LatentAttention, Mixture, Router
from headway.layers.rope import Yarn
from headway.models import Fields, Model, expert_fields, standard
from headway.models.rope_fields import read_rope


def describe(config: Fields) -> Model:
    config.defaults(max_position_embeddings=4096, rms_norm_eps=1e-6, q_lora_rank=1536, rope_interleave=True)
    config.defaults(n_routed_experts=256, num_experts_per_tok=8, norm_topk_prob=True)
    config.inert("ep_size", "output_router_logits")
    config.require("moe_layer_freq", 1)

    attention, dense, sparse = _attention(config), standard.gated_mlp(config), _mixture(config)
    layers, dense_layers = standard.depth(config), config.size("first_k_dense_replace", 3, least=0)
    blocks = [
        standard.pre_norm_block(config, attention, dense if layer < dense_layers else sparse)
        for layer in range(layers)
    ]
    predictors = config.size("num_nextn_predict_layers", config.size("num_mtp_layers", 1, least=0), least=0)
    untrained = [rf"model\.layers\.{layer}\." for layer in range(layers, layers + predictors)]
    return standard.decoder(config, blocks, untrained=untrained)


def _attention(config: Fields) -> LatentAttention:
    heads = config.size("num_attention_heads")
    plain, turned = config.size("qk_nope_head_dim", 128), config.size("qk_rope_head_dim", 64)
    config.require("num_key_value_heads", heads)
    config.require("head_dim", turned)
    config.require("qk_head_dim", plain + turned)
    config.dropout("attention_dropout")
    rope = read_rope(config, turned)
    amplitude = rope.scaling.amplitude_of_all if isinstance(rope.scaling, Yarn) else 1
    return LatentAttention(
        "self_attn",
        config.size("hidden_size"),
        heads,
        rope,
        plain_size=plain,
        value_size=config.size("v_head_dim", 128),
        rank=config.size("kv_lora_rank", 512),
        query_rank=config.optional_size("q_lora_rank"),
        scale=amplitude**2 * (plain + turned) ** -0.5,
        # rms_norm_eps does not reach these two norms.
        epsilon=1e-6,
        bias=config.flag("attention_bias"),
        interleaved=config.flag("rope_interleave"),
    )


def _mixture(config: Fields) -> Mixture:
    hidden, sharing = config.size("moe_intermediate_size", 2048), config.size("n_shared_experts", 1)
    shared = standard.gated_mlp(config, name="mlp.shared_experts", hidden=sharing * hidden)
    return Mixture("mlp", Experts("mlp.experts", _router(config), hidden, shared.activation), shared)


def _router(config: Fields) -> Router:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    router = expert_fields.router(
        config,
        "mlp.gate",
        "n_routed_experts",
        synonym="num_local_experts",
        sigmoid=True,
        renormalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 2.5),
        choice_bias="e_score_correction_bias",
        groups=config.size("n_group", 8),
        open_groups=config.size("topk_group", 4),
    )
    members, left_over = divmod(router.experts, router.groups)
    if left_over or members < 2:
        config.fail("n_group", f"must divide the {router.experts} experts into groups of two or more")
    if router.open_groups > router.groups or router.open_groups * members < router.active:
        config.fail("topk_group", f"must be at most n_group, and leave {router.active} experts to choose")
    # Some configs ask for a balance loss by example. Theirs is 1 at an even load, where ours is `active`.
    config.require("seq_aux", True)
    weight = expert_fields.announced_weight(config, "aux_loss_alpha", 0)
    return replace(router, balance_weight=weight / router.active)
