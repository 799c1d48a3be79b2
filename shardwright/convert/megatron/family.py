"""Megatron-LM's `GPTModel` as a family: its `args` stand for a config.json. No torch here.

Where several arguments together are one of our options, `_reading` makes one key of them, and `_writing` undoes that.
"""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.table import Choice, Family, Json, Key, Link, layer, only

# Arguments that change what the model computes and that do not convert, with the values that leave it plain.
_SWITCHES = """
    rotary_interleaved apply_residual_connection_post_layernorm qk_l2_norm attention_output_gate quick_geglu use_mup
    multi_latent_attention is_hybrid_model enable_mhc_connections moe_shared_expert_gate moe_apply_probs_on_input
    moe_shortcut_connection moe_num_hash_layers glu_linear_offset retro_add_retriever openai_gelu"""
_VALUES = """
    attn_logit_softcapping softmax_scale activation_func_clamp_value activation_func_tanh_clamp_scale no_rope_freq
    activation_func_tanh_clamp_scale_linear window_attn_skip_freq experimental_attention_variant linear_attention_freq
    hybrid_override_pattern hybrid_layer_pattern heterogeneous_layers_config_path spec mtp_num_layers moe_latent_size
    heterogeneous_layers_config_encoded_json wide_residual_num_streams moe_router_num_groups
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size moe_router_topk_limited_devices"""
NEUTRAL: Json = dict.fromkeys(_SWITCHES.split(), False) | dict.fromkeys(_VALUES.split()) | {"softmax_type": "vanilla"}
_ACTIVATIONS: dict[str, Json] = {
    "gelu": {"activation": "gelu", "openai_gelu": False},
    "fused_gelu": {"activation": "gelu", "openai_gelu": True, "bias": True},  # their kernel has the tanh form
    "swiglu": {"activation": "swiglu"},
    "squared_relu": {"activation": "squared-relu"},
}
_ROUTERS: dict[str | None, Json] = {
    None: {"moe_router": None},
    "softmax": {"moe_router": "softmax", "moe_renormalize": True},
    "pre_softmax": {"moe_router": "softmax", "moe_renormalize": False},
    "sigmoid": {"moe_router": "sigmoid", "moe_renormalize": True},
    "sigmoid, top-1": {"moe_router": "sigmoid", "moe_renormalize": False, "moe_top_k": 1},
}
_SCALINGS = {None: {"rotary_scaling_factor": None}} | {
    kind: {"rotary_scaling_type": kind} for kind in ("llama3", "linear")
}
_NORMS = {
    name + plus: {"normalization": name.lower() + plus} for name in ("LayerNorm", "RMSNorm") for plus in ("", "1p")
}
_KEYS: dict[str, Key | Choice] = {
    **{name: Key(name) for name in ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")},
    **{name: Key(name) for name in ("kv_channels", "num_query_groups")},
    "learned_positions": Key("max_position_embeddings"),
    "padded_vocab_size": Key("vocab_size"),
    "position_embedding_type": Choice(
        {kind: {"position_embedding_type": kind} for kind in ("learned_absolute", "rope", "none")}, "learned_absolute"
    ),
    "rotary_base": Key("rotary_base", 10000),
    "rotary_percent": Key("rotary_percentage", 1.0),
    "rope_scaling_type": Choice(_SCALINGS, None),
    "rope_scaling_factor": Key("rotary_scaling_factor"),
    "window_size": Key("sliding_window"),
    "normalization": Choice(_NORMS, "LayerNorm"),
    "norm_epsilon": Key("layernorm_epsilon", 1e-5),
    "activation": Choice(_ACTIVATIONS, "gelu"),
    "add_bias_linear": Key("bias", True),
    "add_qkv_bias": Key("qkv_bias"),
    "qk_layernorm": Key("qk_layernorm", False),
    "untie_embeddings_and_output_weights": Choice(
        {untied: {"share_embeddings_and_output_weights": not untied} for untied in (False, True)}, False
    ),
    **{name: Key(name, 0.1) for name in ("hidden_dropout", "attention_dropout")},
    "init_method_std": Key("init_method_std", 0.02),
    "num_experts": Key("num_moe_experts", 1),
    "moe_router_topk": Key("moe_top_k", 1),
    "moe_router_score_function": Choice(_ROUTERS, "softmax"),
    "moe_router_load_balancing_type": Choice(
        {kind: {} for kind in ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")}, "aux_loss"
    ),
    "moe_router_topk_scaling_factor": Key("moe_scaling_factor", 1.0),
    "moe_router_enable_expert_bias": Key("moe_expert_bias", False),
    "moe_router_bias_update_rate": Key("moe_bias_update_rate", 1e-3),
    "moe_ffn_hidden_size": Key("moe_ffn_hidden_size"),
    "moe_shared_expert_intermediate_size": Key("moe_shared_experts", 0),
    "moe_layer_freq": Key("moe_frequency", 1),
    "moe_dense_layers": Key("moe_dense_layers"),
    "moe_expert_capacity_factor": Key("moe_capacity_factor"),
    **{name: Key(name, 0.0) for name in ("moe_aux_loss_coeff", "moe_z_loss_coeff")},
    **{name: only(value) for name, value in NEUTRAL.items()},
}


def _reading(args: Json) -> Json:
    """With the values that Megatron-LM derives when it checks its arguments."""
    args = {key: value for key, value in args.items() if value is not None}
    hidden, has_bias = args.get("hidden_size", 0), args.get("add_bias_linear", True)
    args.setdefault("num_layers", args.get("encoder_num_layers"))
    args.setdefault("ffn_hidden_size", int(8 * hidden / 3 / 64) * 64 if args.get("swiglu") else 4 * hidden)
    args.setdefault("norm_epsilon", args.get("layernorm_epsilon", 1e-5))
    is_fused = has_bias and args.get("bias_gelu_fusion", True)
    activation = next(filter(args.get, ("swiglu", "squared_relu")), "fused_gelu" if is_fused else "gelu")
    is_1p = args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma")
    args |= {
        "num_query_groups": args.get("num_query_groups", 1) if args.get("group_query_attention") else None,
        "add_qkv_bias": True if args.get("add_qkv_bias") and not has_bias else None,
        "activation": activation,
        "openai_gelu": activation == "gelu" and args.get("openai_gelu", False),  # only their legacy model obeys it
        "normalization": args.get("normalization", "LayerNorm") + "1p" * bool(is_1p),
        "mtp_num_layers": args.get("mtp_num_layers") or None,
    }
    if (window := args.get("window_size")) and list(window)[1:] == [0]:  # the keys to the left and to the right
        args["window_size"] = window[0] + 1
    dense = {key: value for key, value in args.items() if not key.startswith(("moe_", "rotary_", "rope_"))}
    return dense | _positions(args) | (_moe(args) if args.get("num_experts") else {"moe_router_score_function": None})


def _positions(args: Json) -> Json:
    kind = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    if kind in (None, "learned_absolute"):
        return {"learned_positions": args.get("max_position_embeddings")}
    found: Json = {"position_embedding_type": kind, "learned_positions": None}
    if kind != "rope":
        return found
    factors = {"llama3": args.get("rope_scaling_factor", 8.0) if args.get("use_rope_scaling") else None}
    factors["linear"] = args.get("rotary_seq_len_interpolation_factor")
    scaling = " and ".join(name for name, factor in factors.items() if factor) or None
    found |= {"rope_scaling_type": scaling, "rope_scaling_factor": factors["llama3"] or factors["linear"]}
    return found | {key: value for key, value in args.items() if key.startswith("rotary_")}


def _moe(args: Json) -> Json:
    found = {"moe_router_topk": 2} | {key: value for key, value in args.items() if key.startswith("moe_")}
    score = args.get("moe_router_score_function", "softmax")
    if score == "softmax" and args.get("moe_router_pre_softmax"):
        score = "pre_softmax"
    elif score == "sigmoid" and found["moe_router_topk"] == 1:
        score = "sigmoid, top-1"
    if shared := args.get("moe_shared_expert_intermediate_size"):
        count, rest = divmod(shared, args.get("moe_ffn_hidden_size", args["ffn_hidden_size"]))
        found["moe_shared_expert_intermediate_size"] = f"{shared}, no multiple of an expert's size" if rest else count
    if isinstance(listed := args.get("moe_layer_freq", 1), int):
        found["moe_dense_layers"] = 0 if listed > 1 else None
    elif isinstance(listed, list) and (layers := [number for number, is_moe in enumerate(listed) if is_moe]):
        step = [*layers, len(listed)][1] - layers[0]
        if layers == list(range(layers[0], len(listed), step)):  # any other list stays, and is refused
            found |= {"moe_layer_freq": step, "moe_dense_layers": layers[0]}
    if isinstance(kinds := args.get("moe_router_load_balancing_type"), list) and "sinkhorn" not in kinds:
        found["moe_router_load_balancing_type"] = "aux_loss"
    if isinstance(weights := args.get("moe_aux_loss_coeff"), list):
        found["moe_aux_loss_coeff"] = sum(weights)
    if args.get("moe_router_num_groups") == 1:
        del found["moe_router_num_groups"]
    if args.get("moe_router_load_balancing_type") == "none":
        found["moe_aux_loss_coeff"] = 0.0
    if not args.get("moe_router_enable_expert_bias"):
        found.pop("moe_router_bias_update_rate", None)
    return found | {"moe_router_score_function": score}


def _writing(values: Json, model: ModelConfig) -> Json:
    activation, scaling, score = (
        values.pop("activation"),
        values.pop("rope_scaling_type"),
        values["moe_router_score_function"],
    )
    is_1p, factor, pattern = values["normalization"].endswith("1p"), values["rope_scaling_factor"], moe_pattern(model)
    del values["moe_dense_layers"], values["learned_positions"]
    return values | {
        **{name: activation == name for name in ("swiglu", "squared_relu")},
        "bias_gelu_fusion": activation == "fused_gelu",
        "group_query_attention": model.query_groups < model.num_attention_heads,
        "add_position_embedding": True,  # whatever the type, and their loader compares it
        "make_vocab_size_divisible_by": 128,
        "normalization": values["normalization"].removesuffix("1p"),
        "layernorm_epsilon": model.layernorm_epsilon,
        **dict.fromkeys(("apply_layernorm_1p", "layernorm_zero_centered_gamma"), is_1p),
        "use_rope_scaling": scaling == "llama3",
        "rope_scaling_factor": factor if scaling == "llama3" else 8.0,
        "rotary_seq_len_interpolation_factor": factor if scaling == "linear" else None,
        "window_size": model.sliding_window and (model.sliding_window - 1, 0),
        "num_experts": model.num_moe_experts if model.moe_layers else None,
        "moe_router_topk": model.moe_top_k if model.moe_layers else 2,  # which is checked even without experts
        "moe_layer_freq": pattern if 0 < sum(pattern) < len(pattern) else 1,
        "moe_router_score_function": "sigmoid" if str(score).startswith("sigmoid") else "softmax",
        "moe_router_pre_softmax": score == "pre_softmax",
        "moe_shared_expert_intermediate_size": model.moe_shared_experts * model.expert_width or None,
    }


def moe_pattern(model: ModelConfig) -> list[int]:
    return [int(number in model.moe_layers) for number in range(model.num_layers)]


_LAYER = {
    "attention_norm": "input_layernorm",
    "attention.qkv": "self_attention.linear_qkv",
    "attention.query_norm": "self_attention.q_layernorm",
    "attention.key_norm": "self_attention.k_layernorm",
    "attention.proj": "self_attention.linear_proj",
    "mlp_norm": "pre_mlp_layernorm",
    "mlp.router": "mlp.router",
    **{f"mlp.{fc}": f"mlp.linear_{fc}" for fc in ("fc1", "fc2")},
    **{f"mlp.experts.{fc}": f"mlp.experts.{{e}}.linear_{fc}" for fc in ("fc1", "fc2")},
    **{f"mlp.shared.{fc}": f"mlp.shared_experts.linear_{fc}" for fc in ("fc1", "fc2")},
}
MEGATRON = Family(
    "megatron",
    "GPTModel",
    "",
    _KEYS,
    (
        Link("embedding.words", "embedding.word_embeddings"),
        Link("embedding.positions", "embedding.position_embeddings.weight"),
        Link("decoder.final_norm", "decoder.final_layernorm"),
        Link("output", "output_layer"),
        *layer("decoder.layers.{n}.", _LAYER),
    ),
    reading=_reading,
    writing=_writing,
)
