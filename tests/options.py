"""A value of every option, in sets that are valid together."""

ROPE = {"position_embedding_type": "rope"}
TOP_2 = {"num_moe_experts": 4, "moe_top_k": 2}
MIXTRAL = TOP_2 | {"moe_renormalize": True, "moe_aux_loss_coeff": 0.3, "moe_z_loss_coeff": 0.02}
DEEPSEEK = {
    "num_moe_experts": 4,
    "moe_top_k": 3,
    "moe_router": "sigmoid",
    "moe_renormalize": True,
    "moe_shared_experts": 2,
    "moe_ffn_hidden_size": 10,
    "moe_expert_bias": True,
    "moe_bias_update_rate": 0.05,
}
GROUPED = TOP_2 | {
    "num_moe_experts": 8,
    "moe_groups": 4,
    "moe_top_groups": 2,
    "moe_top_k": 3,
    "moe_scaling_factor": 2.5,
}
BLOCKS = ("post_ln", "normformer", "parallel", "reordered_norm", "sandwich_norm")
YARN = ROPE | {"rotary_scaling_type": "yarn", "rotary_scaling_factor": 8, "rotary_original_max_positions": 64}
ALTERNATING = ROPE | {"global_layer_every": 2}
EXPLICIT = {"use_flash_attention": False}
FULL = {"activations_checkpoint_granularity": "full"}

# Each list is one choice, with the default first. Any pick from each list makes a valid model.
FUNCTION = {
    "block": [{}, *({"transformer_block_type": kind} for kind in BLOCKS)],
    "norm": [
        {},
        {"normalization": "layernorm1p"},
        {"normalization": "rmsnorm1p"},
        {"normalization": "rmsnorm", "layernorm_epsilon": 0.1},
        {"normalization": "low_precision_layernorm", "fp32_residual_connection": True},
    ],
    "activation": [
        {},
        *({"activation": name} for name in ("approx-gelu", "squared-relu", "geglu", "reglu", "swiglu", "glu")),
        *({"activation": f"fast-{name}"} for name in ("geglu", "reglu", "swiglu")),
        {"activation": "gelu", "openai_gelu": True},
        {"activation": "clamped-swiglu", "options": {"swiglu_limit": 1}},
        {"activation": "geglu", "openai_gelu": True},
    ],
    "bias": [{}, {"bias": False}, {"bias": False, "qkv_bias": True}, {"qkv_bias": False}],
    "heads": [
        {},
        {"num_query_groups": 4, "headscale": True},
        {"kv_channels": 12, "qk_layernorm": True},
        {"normalize_attention_scores": False},
        {"qk_layernorm": True, "qk_layernorm_across_heads": True, "query_pre_attn_scalar": 3},
        {"attention_sinks": True},
    ],
    "positions": [
        {},
        *({"position_embedding_type": kind} for kind in ("alibi", "relative", "kerple", "sandwich", "xpos", "none")),
        ALTERNATING | {"rotary_base": 50, "no_rope_layers": "global"},
        ALTERNATING | {"rotary_percentage": 0.5, "no_rope_layers": "local"},
        ALTERNATING | {"rotary_scaling_type": "linear", "rotary_scaling_factor": 3, "local_rotary_base": 20},
        YARN | {"rotary_base": 100, "rotary_mscale": 2, "rotary_mscale_all_dim": 0.5},
        YARN
        | {"rotary_beta_fast": 4, "rotary_beta_slow": 0.5, "rotary_truncate": False, "rotary_attention_factor": 1.3},
        ROPE
        | {
            "rotary_scaling_factor": 8,
            "rotary_low_freq_factor": 0.5,
            "rotary_high_freq_factor": 3,
            "rotary_original_max_positions": 64,
        },
    ],
    "mask": [
        {},
        {"sliding_window": 5},
        {"reset_attention_mask": True},
        {"reset_attention_mask": True, "sliding_window": 3},
        {"decoder_attn_mask_type": "padding"},
    ],
    "layers": [{}, {"layer_type": "decoder"}, {"layer_type": ["encoder", "decoder", "decoder", "encoder"]}],
    "mixture": [
        {},
        {"num_moe_experts": 4},
        MIXTRAL,
        DEEPSEEK,
        GROUPED | {"moe_dense_layers": 1, "moe_router_bias": True},
        {"num_moe_experts": 4, "moe_router": "softmax", "moe_frequency": 2, "moe_aux_loss_coeff": 0.1},
        TOP_2 | {"moe_router": "sigmoid", "moe_frequency": 3, "moe_capacity_factor": 0.8, "moe_aux_loss_coeff": 0.1},
    ],
}
COMPUTATION = {
    "kernel": [
        {},
        EXPLICIT,
        EXPLICIT | {"apply_query_key_layer_scaling": True, "layer_number_offset": 3},
        EXPLICIT | {"masked_softmax_fusion": False, "bias_activation_fusion": False, "bias_dropout_add_fusion": False},
        {"megatron_legacy": True, "parent_model_type": "encoder_or_decoder", "hidden_steps": -1, "precision": 32},
    ],
    "recomputation": [
        {},
        {"activations_checkpoint_granularity": "selective"},
        FULL,
        FULL | {"activations_checkpoint_method": "uniform", "activations_checkpoint_num_layers": 3},
        FULL | {"activations_checkpoint_method": "block", "activations_checkpoint_num_layers": 1},
    ],
}
EMBEDDING = {
    "embedding": [
        {"embedding_split": split, "share_embeddings_and_output_weights": tied, "output_bias": tied or split == "vocab"}
        for split in ("vocab", "hidden", "replicated")
        for tied in (True, False)
    ]
    + [
        {"freeze_embedding": True, "output_bias": True, "scale_embedding": True},
        {"freeze_embedding": True, "share_embeddings_and_output_weights": False, "make_vocab_size_divisible_by": 1},
    ]
}
RETRO = {"arch": "retro", "chunk_size": 4, "dec_cross_attention": [1, 3]}
RETRO_CHOICES = (
    FUNCTION
    | COMPUTATION
    | {
        "mask": FUNCTION["mask"][:-1],
        "heads": FUNCTION["heads"][:-2],
        "layers": [RETRO | {"dec_cross_attention": layers} for layers in ([1, 3], [0, 1, 2], [2], [1], [3])],
        "encoder": [{}, {"version": 2, "enc_num_layers": 1}, {"turn_off_rop": True, "enc_cross_attention": [0, 1]}],
    }
)
# Values that do not combine with all of the above.
ALONE = [{"onnx_safe": True}, {"onnx_safe": True, "normalization": "rmsnorm"} | ROPE, {"persist_layer_norm": True}]


def dropouts_of(options):
    """All that act on that model."""
    has_experts = "num_moe_experts" in options
    has_dense = not has_experts or {"moe_frequency", "moe_dense_layers", "arch"} & options.keys()
    kinds = ["hidden", "attention", *["moe"] * has_experts, *["ffn"] * bool(has_dense)]
    return {f"{kind}_dropout": 0.2 for kind in kinds}


def name(value):
    return ",".join(f"{key}={each}" for key, each in value.items()) or "default" if isinstance(value, dict) else None


def covering(choices, draw):
    """The fewest models that have every pick of `choices` between them, combined by `draw`."""
    count = max(map(len, choices.values()))
    columns = [draw.sample((picks * count)[:count], count) for picks in choices.values()]
    return [{key: value for pick in row for key, value in pick.items()} for row in zip(*columns, strict=True)]
