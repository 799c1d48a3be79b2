"""Qwen2, Qwen3 and its MoE, and the first Qwen."""

from shardwright.convert.families.gpt2 import GPT2_LAYER
from shardwright.convert.families.llama import LLAMA_KEYS, LLAMA_LINKS, LLAMA_STYLE, MISTRAL
from shardwright.convert.families.table import FULL, SIZES, Choice, Family, Json, Key, Link, layer, only


def _with_one_window(config: Json) -> Json:
    """A window that would begin after the last layer is none."""
    layers, first = config.get("num_hidden_layers"), config.get("max_window_layers", 28)
    if isinstance(kinds := config.get("layer_types"), list):
        first = kinds.count(FULL)
    if not config.get("use_sliding_window") or (type(first) is type(layers) is int and first >= layers):
        return config | {"use_sliding_window": False, "max_window_layers": 0}
    return config | {"max_window_layers": first}


QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    "model.",
    {
        **MISTRAL.keys,
        "num_key_value_heads": Key("num_query_groups", 32),
        "use_sliding_window": Choice({False: {"sliding_window": None}, True: {}}, False),
        "max_window_layers": Choice({0: {}}, 28),  # the layers before the first that has the window
    },
    LLAMA_LINKS,
    LLAMA_STYLE | {"qkv_bias": True},
    reading=_with_one_window,
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    "model.",
    {**QWEN2.keys, "head_dim": Key("kv_channels", 128), "attention_bias": only(False)},
    LLAMA_LINKS,
    LLAMA_STYLE | {"qk_layernorm": True},
    reading=_with_one_window,
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    "model.",
    {
        **MISTRAL.keys,
        "num_key_value_heads": Key("num_query_groups", 4),
        "use_sliding_window": QWEN2.keys["use_sliding_window"],
        "attention_bias": only(False),
        "num_experts": Key("num_moe_experts", 128),
        "num_experts_per_tok": Key("moe_top_k", 8),
        "moe_intermediate_size": Key("moe_ffn_hidden_size", 768),
        "norm_topk_prob": Key("moe_renormalize", False),
        "decoder_sparse_step": Key("moe_frequency", 1),
        "mlp_only_layers": only(None),
    },
    LLAMA_LINKS
    + layer(
        "model.layers.{n}.mlp.",
        {
            "mlp.router": "gate",
            "mlp.experts.fc1": "experts.{e}.up_proj experts.{e}.gate_proj",
            "mlp.experts.fc2": "experts.{e}.down_proj",
        },
    ),
    LLAMA_STYLE | {"qk_layernorm": True, "moe_router": "softmax"},
    reading=lambda config: config | {"mlp_only_layers": config.get("mlp_only_layers") or None},
)
# The first Qwen is no stock architecture of transformers. Its names lead to MindFormers'.
QWEN = Family(
    "qwen",
    "QWenLMHeadModel",
    "transformer.",
    {key: LLAMA_KEYS[key] for key in (*SIZES, "rms_norm_eps", "rope_theta")},
    (
        Link("embedding.words", "transformer.wte"),
        Link("decoder.final_norm", "transformer.ln_f"),
        Link("output", "lm_head"),
        *layer("transformer.h.{n}.", GPT2_LAYER | {"mlp.fc1": "mlp.w1 mlp.w2"}),
    ),
    {**QWEN2.options, "activation": "swiglu"},
    heads_divide_hidden=True,
)
