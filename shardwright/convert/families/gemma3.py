"""Gemma 3's text model: norms around each sublayer, and local layers with a window and a RoPE base of their own."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA_LINKS, LLAMA_STYLE
from shardwright.convert.families.olmo2 import OUTPUT_NORMS
from shardwright.convert.families.table import (
    FULL,
    GATED,
    SIZES,
    SLIDING,
    Choice,
    Family,
    Json,
    Key,
    layer,
    layer_types,
    only,
    period,
    scaling,
)

_LOCAL_SCALING = f"rope_parameters.{SLIDING}.rope_type"


def _reading(config: Json) -> Json:
    """transformers 5 nests RoPE's settings by the kind of layer."""
    every = period(config.get("layer_types"), FULL, config.get("sliding_window_pattern", 6))
    config, nested = config | {"sliding_window_pattern": every}, config.get("rope_parameters")
    if not isinstance(nested, dict) or not all(isinstance(nested.get(kind), dict) for kind in (FULL, SLIDING)):
        return config
    local, full = nested[SLIDING], nested[FULL] | (config.get("rope_scaling") or {})
    config |= {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    return config | {"rope_scaling": None, "rope_parameters": full, _LOCAL_SCALING: local.get("rope_type", "default")}


def _writing(config: Json, model: ModelConfig) -> Json:
    return {key: value for key, value in config.items() if key != _LOCAL_SCALING} | {"layer_types": layer_types(model)}


GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    "model.",
    {
        **SIZES,
        **scaling("linear"),
        "tie_word_embeddings": Key("share_embeddings_and_output_weights", True),
        "num_key_value_heads": Key("num_query_groups", 4),
        "head_dim": Key("kv_channels", 256),
        "query_pre_attn_scalar": Key("query_pre_attn_scalar", 256),
        "hidden_activation": Choice(GATED, "gelu_pytorch_tanh"),
        "rms_norm_eps": Key("layernorm_epsilon", 1e-6),
        "sliding_window": Key("sliding_window", 4096),
        "sliding_window_pattern": Key("global_layer_every"),
        "rope_theta": Key("rotary_base", 1e6),
        "rope_local_base_freq": Key("local_rotary_base", 10000.0),
        _LOCAL_SCALING: only("default"),
        "partial_rotary_factor": only(1.0),
        "attention_bias": only(False),
        "attn_logit_softcapping": only(None),
        "final_logit_softcapping": only(None),
        "use_bidirectional_attention": Choice({False: {}, None: {}}, False),
    },
    LLAMA_LINKS + OUTPUT_NORMS + layer("model.layers.{n}.", {"mlp_norm": "pre_feedforward_layernorm"}),
    LLAMA_STYLE
    | {
        "normalization": "rmsnorm1p",
        "transformer_block_type": "sandwich_norm",
        "qk_layernorm": True,
        "scale_embedding": True,
    },
    requires=("sliding_window", "global_layer_every", "local_rotary_base"),
    heads_divide_hidden=True,
    reading=_reading,
    writing=_writing,
)
