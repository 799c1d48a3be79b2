"""Llama, and Mistral and Mixtral, which differ little from it."""

from shardwright.convert.families.table import GATED, SCALING, SIZES, Choice, Family, Key, Link, layer, only

LLAMA_STYLE = {"normalization": "rmsnorm", "position_embedding_type": "rope", "bias": False}
LLAMA_KEYS: dict[str, Key | Choice] = {
    **SIZES,
    **SCALING,
    "num_key_value_heads": Key("num_query_groups"),
    "head_dim": Key("kv_channels"),
    "hidden_act": Choice(GATED, "silu"),
    "rms_norm_eps": Key("layernorm_epsilon", 1e-6),
    "rope_theta": Key("rotary_base", 10000.0),
    "partial_rotary_factor": only(1.0),
}
LLAMA_LINKS = (
    Link("embedding.words", "model.embed_tokens"),
    Link("decoder.final_norm", "model.norm"),
    Link("output", "lm_head"),
    *layer(
        "model.layers.{n}.",
        {
            "attention_norm": "input_layernorm",
            "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention.query_norm": "self_attn.q_norm",
            "attention.key_norm": "self_attn.k_norm",
            "attention.proj": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "mlp.fc1": "mlp.up_proj mlp.gate_proj",
            "mlp.fc2": "mlp.down_proj",
        },
    ),
)

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    "model.",
    {**LLAMA_KEYS, "attention_bias": Key("bias", False), "mlp_bias": Key("bias", False)},
    LLAMA_LINKS,
    LLAMA_STYLE,
    heads_divide_hidden=True,
)
MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    "model.",
    {**LLAMA_KEYS, "num_key_value_heads": Key("num_query_groups", 8), "sliding_window": Key("sliding_window", 4096)},
    LLAMA_LINKS,
    LLAMA_STYLE,
)
MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    "model.",
    {
        **MISTRAL.keys,
        "rms_norm_eps": Key("layernorm_epsilon", 1e-5),
        "rope_theta": Key("rotary_base", 1e6),
        "sliding_window": Key("sliding_window"),
        "num_local_experts": Key("num_moe_experts", 8),
        "num_experts_per_tok": Key("moe_top_k", 2),
    },
    LLAMA_LINKS
    + layer(
        "model.layers.{n}.block_sparse_moe.",
        {
            "mlp.router": "gate",
            "mlp.experts.fc1": "experts.{e}.w3 experts.{e}.w1",
            "mlp.experts.fc2": "experts.{e}.w2",
        },
    ),
    LLAMA_STYLE | {"moe_router": "softmax", "moe_renormalize": True},
)
