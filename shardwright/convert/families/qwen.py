"""Qwen2, Qwen3 and its MoE, and the first Qwen."""

from shardwright.convert.families.gpt2 import GPT2_LAYER
from shardwright.convert.families.llama import LLAMA_KEYS, LLAMA_LINKS, LLAMA_OPTIONS, MISTRAL
from shardwright.convert.families.table import (
    COMMON_KEYS,
    FULL,
    ChoiceKey,
    Family,
    Json,
    Link,
    OptionKey,
    fixed,
    layer_links,
)


def _read_window_config(config: Json) -> Json:
    """Find the first layer with a sliding window, and turn the window off if it would begin after the last layer."""
    num_layers = config.get("num_hidden_layers")
    first_windowed = config.get("max_window_layers", 28)
    if isinstance(config.get("layer_types"), list):
        first_windowed = config["layer_types"].count(FULL)
    begins_too_late = type(first_windowed) is int and type(num_layers) is int and first_windowed >= num_layers
    if not config.get("use_sliding_window") or begins_too_late:
        return config | {"use_sliding_window": False, "max_window_layers": 0}
    return config | {"max_window_layers": first_windowed}


def _read_moe_config(config: Json) -> Json:
    """Treat an empty list of dense layers like an absent one."""
    return config | {"mlp_only_layers": config.get("mlp_only_layers") or None}


QWEN2 = Family(
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    prefix="model.",
    keys={
        **MISTRAL.keys,
        "num_key_value_heads": OptionKey("num_query_groups", 32),
        "use_sliding_window": ChoiceKey({False: {"sliding_window": None}, True: {}}, False),
        "max_window_layers": ChoiceKey({0: {}}, 28),  # This many leading layers have no sliding window.
    },
    links=LLAMA_LINKS,
    options=LLAMA_OPTIONS | {"qkv_bias": True},
    reading=_read_window_config,
)
QWEN3 = Family(
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    prefix="model.",
    keys={**QWEN2.keys, "head_dim": OptionKey("kv_channels", 128), "attention_bias": fixed(False)},
    links=LLAMA_LINKS,
    options=LLAMA_OPTIONS | {"qk_layernorm": True},
    reading=_read_window_config,
)
QWEN3_MOE = Family(
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    prefix="model.",
    keys={
        **MISTRAL.keys,
        "num_key_value_heads": OptionKey("num_query_groups", 4),
        "use_sliding_window": QWEN2.keys["use_sliding_window"],
        "attention_bias": fixed(False),
        "num_experts": OptionKey("num_moe_experts", 128),
        "num_experts_per_tok": OptionKey("moe_top_k", 8),
        "moe_intermediate_size": OptionKey("moe_ffn_hidden_size", 768),
        "norm_topk_prob": OptionKey("moe_renormalize", False),
        "decoder_sparse_step": OptionKey("moe_frequency", 1),
        "mlp_only_layers": fixed(None),
    },
    links=LLAMA_LINKS
    + layer_links(
        "model.layers.{n}.mlp.",
        {
            "mlp.router": "gate",
            "mlp.experts.fc1": "experts.{e}.up_proj experts.{e}.gate_proj",
            "mlp.experts.fc2": "experts.{e}.down_proj",
        },
    ),
    options=LLAMA_OPTIONS | {"qk_layernorm": True, "moe_router": "softmax"},
    reading=_read_moe_config,
)
# transformers has no built-in class for the first Qwen. A MindSpore export goes by way of these names.
QWEN = Family(
    name="qwen",
    architecture="QWenLMHeadModel",
    prefix="transformer.",
    keys={key: LLAMA_KEYS[key] for key in (*COMMON_KEYS, "rms_norm_eps", "rope_theta")},
    links=(
        Link("embedding.words", "transformer.wte"),
        Link("decoder.final_norm", "transformer.ln_f"),
        Link("output", "lm_head"),
        *layer_links("transformer.h.{n}.", GPT2_LAYER | {"mlp.fc1": "mlp.w1 mlp.w2"}),
    ),
    options={**QWEN2.options, "activation": "swiglu"},
    heads_divide_hidden=True,
)
