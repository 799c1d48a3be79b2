"""GLM-4.5: GQA with RoPE on half of each head, and DeepSeek-V3's routing and multi-token prediction (MTP)."""

from shardwright.convert.families.deepseek_v3 import DEEPSEEK_V3
from shardwright.convert.families.llama import LLAMA_KEYS, LLAMA_OPTIONS
from shardwright.convert.families.table import Family, OptionKey

GLM4_MOE = Family(
    name="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    prefix="model.",
    keys={
        **LLAMA_KEYS,
        "num_key_value_heads": OptionKey("num_query_groups", 8),
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-5),
        "partial_rotary_factor": OptionKey("rotary_percentage", 0.5),
        "attention_bias": OptionKey("qkv_bias", False),
        "use_qk_norm": OptionKey("qk_layernorm", False),
        "first_k_dense_replace": OptionKey("moe_dense_layers", 1),
        "n_routed_experts": OptionKey("num_moe_experts", 128),
        "n_shared_experts": OptionKey("moe_shared_experts", 1),
        "moe_intermediate_size": OptionKey("moe_ffn_hidden_size", 1408),
        "num_experts_per_tok": OptionKey("moe_top_k", 8),
        "n_group": OptionKey("moe_groups", 1),
        "topk_group": OptionKey("moe_top_groups", 1),
        "norm_topk_prob": OptionKey("moe_renormalize", True),
        "routed_scaling_factor": OptionKey("moe_scaling_factor", 1.0),
        "num_nextn_predict_layers": OptionKey("mtp_num_layers", 1),
    },
    links=DEEPSEEK_V3.links,
    options=LLAMA_OPTIONS | {"moe_router": "sigmoid", "moe_expert_bias": True},
    requires=("moe_shared_experts",),
    buffers=DEEPSEEK_V3.buffers,
    packing=DEEPSEEK_V3.packing,
)
