"""Llama, and Mistral and Mixtral, which differ little from it."""

from shardwright.convert.families.table import (
    COMMON_KEYS,
    GATED_ACTIVATIONS,
    ROPE_SCALING_KEYS,
    ChoiceKey,
    ConfigKeys,
    Family,
    Link,
    OptionKey,
    fixed,
    layer_links,
)

LLAMA_OPTIONS = {"normalization": "rmsnorm", "position_embedding_type": "rope", "bias": False}
LLAMA_KEYS: ConfigKeys = {
    **COMMON_KEYS,
    **ROPE_SCALING_KEYS,
    "num_key_value_heads": OptionKey("num_query_groups"),
    "head_dim": OptionKey("kv_channels"),
    "hidden_act": ChoiceKey(GATED_ACTIVATIONS, "silu"),
    "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-6),
    "rope_theta": OptionKey("rotary_base", 10000.0),
    "partial_rotary_factor": fixed(1.0),
}
LLAMA_LINKS = (
    Link("embedding.words", "model.embed_tokens"),
    Link("decoder.final_norm", "model.norm"),
    Link("output", "lm_head"),
    *layer_links(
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
    name="llama",
    architecture="LlamaForCausalLM",
    prefix="model.",
    keys={**LLAMA_KEYS, "attention_bias": OptionKey("bias", False), "mlp_bias": OptionKey("bias", False)},
    links=LLAMA_LINKS,
    options=LLAMA_OPTIONS,
    heads_divide_hidden=True,
)
MISTRAL = Family(
    name="mistral",
    architecture="MistralForCausalLM",
    prefix="model.",
    keys={
        **LLAMA_KEYS,
        "num_key_value_heads": OptionKey("num_query_groups", 8),
        "sliding_window": OptionKey("sliding_window", 4096),
    },
    links=LLAMA_LINKS,
    options=LLAMA_OPTIONS,
)
MIXTRAL = Family(
    name="mixtral",
    architecture="MixtralForCausalLM",
    prefix="model.",
    keys={
        **MISTRAL.keys,
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-5),
        "rope_theta": OptionKey("rotary_base", 1e6),
        "sliding_window": OptionKey("sliding_window"),
        "num_local_experts": OptionKey("num_moe_experts", 8),
        "num_experts_per_tok": OptionKey("moe_top_k", 2),
    },
    links=LLAMA_LINKS
    + layer_links(
        "model.layers.{n}.block_sparse_moe.",
        {
            "mlp.router": "gate",
            "mlp.experts.fc1": "experts.{e}.w3 experts.{e}.w1",
            "mlp.experts.fc2": "experts.{e}.w2",
        },
    ),
    options=LLAMA_OPTIONS | {"moe_router": "softmax", "moe_renormalize": True},
)
