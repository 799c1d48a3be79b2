"""Gemma 3's text model: norms around each sublayer, and local layers with a window and a RoPE base of their own."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.olmo2 import OUTPUT_NORM_LINKS
from shardwright.convert.families.table import (
    COMMON_KEYS,
    FULL,
    GATED_ACTIVATIONS,
    SLIDING,
    ChoiceKey,
    Family,
    Json,
    OptionKey,
    fixed,
    layer_links,
    layer_period,
    layer_types,
    rope_scaling_keys,
)

_LOCAL_SCALING = f"rope_parameters.{SLIDING}.rope_type"


def _read_config(config: Json) -> Json:
    """Derive the pattern of windows from `layer_types`, and flatten RoPE settings that transformers 5 nests by type."""
    period = layer_period(config.get("layer_types"), FULL, config.get("sliding_window_pattern", 6))
    config = config | {"sliding_window_pattern": period}
    by_type = config.get("rope_parameters")
    if not isinstance(by_type, dict) or not all(isinstance(by_type.get(kind), dict) for kind in (FULL, SLIDING)):
        return config
    local_rope = by_type[SLIDING]
    global_rope = by_type[FULL] | (config.get("rope_scaling") or {})
    if "rope_theta" in local_rope:
        config["rope_local_base_freq"] = local_rope["rope_theta"]
    return config | {
        "rope_scaling": None,
        "rope_parameters": global_rope,
        _LOCAL_SCALING: local_rope.get("rope_type", "default"),
    }


def _write_config(config: Json, model: ModelConfig) -> Json:
    """Add `layer_types`, and drop the key that only `_read_config` makes."""
    return {key: value for key, value in config.items() if key != _LOCAL_SCALING} | {"layer_types": layer_types(model)}


GEMMA3 = Family(
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    prefix="model.",
    keys={
        **COMMON_KEYS,
        **rope_scaling_keys("linear"),
        "tie_word_embeddings": OptionKey("share_embeddings_and_output_weights", True),
        "num_key_value_heads": OptionKey("num_query_groups", 4),
        "head_dim": OptionKey("kv_channels", 256),
        "query_pre_attn_scalar": OptionKey("query_pre_attn_scalar", 256),
        "hidden_activation": ChoiceKey(GATED_ACTIVATIONS, "gelu_pytorch_tanh"),
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-6),
        "sliding_window": OptionKey("sliding_window", 4096),
        "sliding_window_pattern": OptionKey("global_layer_every"),
        "rope_theta": OptionKey("rotary_base", 1e6),
        "rope_local_base_freq": OptionKey("local_rotary_base", 10000.0),
        _LOCAL_SCALING: fixed("default"),
        "partial_rotary_factor": fixed(1.0),
        "attention_bias": fixed(False),
        "attn_logit_softcapping": fixed(None),
        "final_logit_softcapping": fixed(None),
        "use_bidirectional_attention": ChoiceKey({False: {}, None: {}}, False),
    },
    links=LLAMA_LINKS + OUTPUT_NORM_LINKS + layer_links("model.layers.{n}.", {"mlp_norm": "pre_feedforward_layernorm"}),
    options=LLAMA_OPTIONS
    | {
        "normalization": "rmsnorm1p",
        "transformer_block_type": "sandwich_norm",
        "qk_layernorm": True,
        "scale_embedding": True,
    },
    requires=("sliding_window", "global_layer_every", "local_rotary_base"),
    heads_divide_hidden=True,
    reading=_read_config,
    writing=_write_config,
)
