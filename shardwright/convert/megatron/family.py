"""Megatron-LM's `GPTModel` as a model family, whose `args` play the role of config.json.

Where several arguments together make one of our options, `_read_args` combines them into one key of the table, and
`_write_args` splits it again. This module does not import torch.
"""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.table import ChoiceKey, ConfigKeys, Family, Json, Link, OptionKey, fixed, layer_links
from shardwright.models.spec import model_spec

VOCAB_MULTIPLE = 128  # Megatron-LM's default, to which it pads the vocabulary
_DEFAULT_ROPE_SCALING_FACTOR = 8.0
_DEFAULT_TOP_K = 2
_UNSUPPORTED_SWITCHES = """
    rotary_interleaved apply_residual_connection_post_layernorm qk_l2_norm attention_output_gate quick_geglu use_mup
    multi_latent_attention is_hybrid_model enable_mhc_connections moe_shared_expert_gate moe_apply_probs_on_input
    moe_shortcut_connection moe_num_hash_layers glu_linear_offset retro_add_retriever openai_gelu"""
_UNSUPPORTED_VALUES = """
    attn_logit_softcapping softmax_scale activation_func_clamp_value activation_func_tanh_clamp_scale no_rope_freq
    activation_func_tanh_clamp_scale_linear window_attn_skip_freq experimental_attention_variant linear_attention_freq
    hybrid_override_pattern hybrid_layer_pattern heterogeneous_layers_config_path spec mtp_num_layers moe_latent_size
    heterogeneous_layers_config_encoded_json wide_residual_num_streams moe_router_num_groups
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size moe_router_topk_limited_devices"""
# These arguments change what the model computes, and do not convert. Their values here are those that turn them off.
UNSUPPORTED_ARGS: Json = {
    **dict.fromkeys(_UNSUPPORTED_SWITCHES.split(), False),
    **dict.fromkeys(_UNSUPPORTED_VALUES.split(), None),
    "softmax_type": "vanilla",
}
_ACTIVATIONS: dict[str, Json] = {
    "gelu": {"activation": "gelu", "openai_gelu": False},
    "fused_gelu": {"activation": "gelu", "openai_gelu": True, "bias": True},  # Their kernel has the tanh form.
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
_ROPE_SCALINGS: dict[str | None, Json] = {
    None: {"rotary_scaling_factor": None},
    "llama3": {"rotary_scaling_type": "llama3"},
    "linear": {"rotary_scaling_type": "linear"},
}
_NORMS = {
    "LayerNorm": {"normalization": "layernorm"},
    "LayerNorm1p": {"normalization": "layernorm1p"},
    "RMSNorm": {"normalization": "rmsnorm"},
    "RMSNorm1p": {"normalization": "rmsnorm1p"},
}
_KEYS: ConfigKeys = {
    "num_layers": OptionKey("num_layers"),
    "hidden_size": OptionKey("hidden_size"),
    "ffn_hidden_size": OptionKey("ffn_hidden_size"),
    "num_attention_heads": OptionKey("num_attention_heads"),
    "kv_channels": OptionKey("kv_channels"),
    "num_query_groups": OptionKey("num_query_groups"),
    "learned_positions": OptionKey("max_position_embeddings"),
    "padded_vocab_size": OptionKey("vocab_size"),
    "position_embedding_type": ChoiceKey(
        {kind: {"position_embedding_type": kind} for kind in ("learned_absolute", "rope", "none")}, "learned_absolute"
    ),
    "rotary_base": OptionKey("rotary_base", 10000),
    "rotary_percent": OptionKey("rotary_percentage", 1.0),
    "rope_scaling_type": ChoiceKey(_ROPE_SCALINGS, None),
    "rope_scaling_factor": OptionKey("rotary_scaling_factor"),
    "window_size": OptionKey("sliding_window"),
    "normalization": ChoiceKey(_NORMS, "LayerNorm"),
    "norm_epsilon": OptionKey("layernorm_epsilon", 1e-5),
    "activation": ChoiceKey(_ACTIVATIONS, "gelu"),
    "add_bias_linear": OptionKey("bias", True),
    "add_qkv_bias": OptionKey("qkv_bias"),
    "qk_layernorm": OptionKey("qk_layernorm", False),
    "untie_embeddings_and_output_weights": ChoiceKey(
        {untied: {"share_embeddings_and_output_weights": not untied} for untied in (False, True)}, False
    ),
    "hidden_dropout": OptionKey("hidden_dropout", 0.1),
    "attention_dropout": OptionKey("attention_dropout", 0.1),
    "init_method_std": OptionKey("init_method_std", 0.02),
    "num_experts": OptionKey("num_moe_experts", 1),
    "moe_router_topk": OptionKey("moe_top_k", 1),
    "moe_router_score_function": ChoiceKey(_ROUTERS, "softmax"),
    "moe_router_load_balancing_type": ChoiceKey(
        {kind: {} for kind in ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")}, "aux_loss"
    ),
    "moe_router_topk_scaling_factor": OptionKey("moe_scaling_factor", 1.0),
    "moe_router_enable_expert_bias": OptionKey("moe_expert_bias", False),
    "moe_router_bias_update_rate": OptionKey("moe_bias_update_rate", 1e-3),
    "moe_ffn_hidden_size": OptionKey("moe_ffn_hidden_size"),
    "moe_shared_expert_intermediate_size": OptionKey("moe_shared_experts", 0),
    "moe_layer_freq": OptionKey("moe_frequency", 1),
    "moe_dense_layers": OptionKey("moe_dense_layers"),
    "moe_expert_capacity_factor": OptionKey("moe_capacity_factor"),
    "moe_aux_loss_coeff": OptionKey("moe_aux_loss_coeff", 0.0),
    "moe_z_loss_coeff": OptionKey("moe_z_loss_coeff", 0.0),
    **{name: fixed(value) for name, value in UNSUPPORTED_ARGS.items()},
}


def _read_args(args: Json) -> Json:
    """Turn `args` into the keys of the table, filling in what Megatron-LM derives when it validates them."""
    args = {key: value for key, value in args.items() if value is not None}
    hidden_size = args.get("hidden_size", 0)
    args.setdefault("num_layers", args.get("encoder_num_layers"))
    args.setdefault("ffn_hidden_size", int(8 * hidden_size / 3 / 64) * 64 if args.get("swiglu") else 4 * hidden_size)
    args.setdefault("norm_epsilon", args.get("layernorm_epsilon", 1e-5))
    has_bias = args.get("add_bias_linear", True)
    activation = _read_activation(args, has_bias)
    normalization = args.get("normalization", "LayerNorm")
    if args.get("apply_layernorm_1p") or args.get("layernorm_zero_centered_gamma"):
        normalization += "1p"
    args |= {
        "num_query_groups": args.get("num_query_groups", 1) if args.get("group_query_attention") else None,
        "add_qkv_bias": True if args.get("add_qkv_bias") and not has_bias else None,
        "activation": activation,
        "openai_gelu": activation == "gelu" and args.get("openai_gelu", False),  # Only their legacy model obeys it.
        "normalization": normalization,
        "mtp_num_layers": args.get("mtp_num_layers") or None,
    }
    window = args.get("window_size")  # It counts the keys to the left and to the right of the query's own.
    if window and list(window)[1:] == [0]:
        args["window_size"] = window[0] + 1
    # The arguments of RoPE and MoE count only in a model that has those.
    general = {key: value for key, value in args.items() if not key.startswith(("moe_", "rotary_", "rope_"))}
    return general | _read_positions(args) | _read_moe(args)


def _read_activation(args: Json, has_bias: bool) -> str:
    if args.get("swiglu"):
        return "swiglu"
    if args.get("squared_relu"):
        return "squared_relu"
    return "fused_gelu" if has_bias and args.get("bias_gelu_fusion", True) else "gelu"


def _read_positions(args: Json) -> Json:
    """Return the table's keys for the position embedding."""
    position_type = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    if position_type in (None, "learned_absolute"):
        return {"learned_positions": args.get("max_position_embeddings")}
    values: Json = {"position_embedding_type": position_type, "learned_positions": None}
    if position_type != "rope":
        return values
    llama3_factor = args.get("rope_scaling_factor", _DEFAULT_ROPE_SCALING_FACTOR)
    factors = {
        "llama3": llama3_factor if args.get("use_rope_scaling") else None,
        "linear": args.get("rotary_seq_len_interpolation_factor"),
    }
    # Both scalings at once give a type that the table refuses.
    values["rope_scaling_type"] = " and ".join(name for name, factor in factors.items() if factor) or None
    values["rope_scaling_factor"] = factors["llama3"] or factors["linear"]
    return values | {key: value for key, value in args.items() if key.startswith("rotary_")}


def _read_moe(args: Json) -> Json:
    """Return the table's keys for the mixture of experts."""
    if not args.get("num_experts"):
        return {"moe_router_score_function": None}
    values = {"moe_router_topk": _DEFAULT_TOP_K} | {key: value for key, value in args.items() if key.startswith("moe_")}
    router = args.get("moe_router_score_function", "softmax")
    if router == "softmax" and args.get("moe_router_pre_softmax"):
        router = "pre_softmax"
    elif router == "sigmoid" and values["moe_router_topk"] == 1:
        router = "sigmoid, top-1"
    values["moe_router_score_function"] = router
    # We count shared experts, where they give the total width. The table refuses the text of an uneven one.
    if shared_width := args.get("moe_shared_expert_intermediate_size"):
        count, remainder = divmod(shared_width, args.get("moe_ffn_hidden_size", args["ffn_hidden_size"]))
        uneven = f"{shared_width}, no multiple of an expert's size"
        values["moe_shared_expert_intermediate_size"] = uneven if remainder else count
    values |= _read_moe_layer_freq(args.get("moe_layer_freq", 1))

    balancing = args.get("moe_router_load_balancing_type")
    if isinstance(balancing, list) and "sinkhorn" not in balancing:
        values["moe_router_load_balancing_type"] = "aux_loss"
    if isinstance(args.get("moe_aux_loss_coeff"), list):
        values["moe_aux_loss_coeff"] = sum(args["moe_aux_loss_coeff"])
    if balancing == "none":
        values["moe_aux_loss_coeff"] = 0.0
    if args.get("moe_router_num_groups") == 1:
        del values["moe_router_num_groups"]
    if not args.get("moe_router_enable_expert_bias"):
        values.pop("moe_router_bias_update_rate", None)
    return values


def _read_moe_layer_freq(frequency: object) -> Json:
    """Turn `moe_layer_freq`, an interval or a flag for every layer, into an interval and the first MoE layer.

    An irregular list gives no keys, so it stays in the args, where the table refuses it.
    """
    if isinstance(frequency, int):
        return {"moe_dense_layers": 0 if frequency > 1 else None}
    if not isinstance(frequency, list) or not any(frequency):
        return {}
    layers = [layer for layer, is_moe in enumerate(frequency) if is_moe]
    first = layers[0]
    interval = layers[1] - first if len(layers) > 1 else len(frequency) - first
    if layers != list(range(first, len(frequency), interval)):
        return {}
    return {"moe_layer_freq": interval, "moe_dense_layers": first}


def _write_args(values: Json, model: ModelConfig) -> Json:
    """Turn the values of the table's keys into Megatron-LM's `args`."""
    table_only_keys = ("activation", "rope_scaling_type", "moe_dense_layers", "learned_positions")
    activation = values["activation"]
    is_1p = values["normalization"].endswith("1p")
    scaling_type = values["rope_scaling_type"]
    scaling_factor = values["rope_scaling_factor"]
    router = values["moe_router_score_function"]
    is_moe_by_layer = [int(layer.feed_forward.is_moe) for layer in model_spec(model).layers]
    has_moe = any(is_moe_by_layer)
    return {key: value for key, value in values.items() if key not in table_only_keys} | {
        "swiglu": activation == "swiglu",
        "squared_relu": activation == "squared_relu",
        "bias_gelu_fusion": activation == "fused_gelu",
        "group_query_attention": model.query_groups < model.num_attention_heads,
        "add_position_embedding": True,  # It is true for every type of embedding, and their loader compares it.
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
        "normalization": values["normalization"].removesuffix("1p"),
        "layernorm_epsilon": model.layernorm_epsilon,
        "apply_layernorm_1p": is_1p,
        "layernorm_zero_centered_gamma": is_1p,
        "use_rope_scaling": scaling_type == "llama3",
        "rope_scaling_factor": scaling_factor if scaling_type == "llama3" else _DEFAULT_ROPE_SCALING_FACTOR,
        "rotary_seq_len_interpolation_factor": scaling_factor if scaling_type == "linear" else None,
        "window_size": (model.sliding_window - 1, 0) if model.sliding_window else None,
        "num_experts": model.num_moe_experts if has_moe else None,
        "moe_router_topk": model.moe_top_k if has_moe else _DEFAULT_TOP_K,  # It is checked even without experts.
        "moe_layer_freq": is_moe_by_layer if has_moe and not all(is_moe_by_layer) else 1,
        "moe_router_score_function": "sigmoid" if str(router).startswith("sigmoid") else "softmax",
        "moe_router_pre_softmax": router == "pre_softmax",
        "moe_shared_expert_intermediate_size": model.moe_shared_experts * model.expert_width or None,
    }


_LAYER = {
    "attention_norm": "input_layernorm",
    "attention.qkv": "self_attention.linear_qkv",
    "attention.query_norm": "self_attention.q_layernorm",
    "attention.key_norm": "self_attention.k_layernorm",
    "attention.proj": "self_attention.linear_proj",
    "mlp_norm": "pre_mlp_layernorm",
    "mlp.router": "mlp.router",
    "mlp.fc1": "mlp.linear_fc1",
    "mlp.fc2": "mlp.linear_fc2",
    "mlp.experts.fc1": "mlp.experts.{e}.linear_fc1",
    "mlp.experts.fc2": "mlp.experts.{e}.linear_fc2",
    "mlp.shared.fc1": "mlp.shared_experts.linear_fc1",
    "mlp.shared.fc2": "mlp.shared_experts.linear_fc2",
}
MEGATRON = Family(
    name="megatron",
    architecture="GPTModel",
    prefix="",
    keys=_KEYS,
    links=(
        Link("embedding.words", "embedding.word_embeddings"),
        Link("embedding.positions", "embedding.position_embeddings.weight"),
        Link("decoder.final_norm", "decoder.final_layernorm"),
        Link("output", "output_layer"),
        *layer_links("decoder.layers.{n}.", _LAYER),
    ),
    reading=_read_args,
    writing=_write_args,
)
