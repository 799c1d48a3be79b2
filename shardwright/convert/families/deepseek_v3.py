"""DeepSeek-V3: MLA, group-limited routing with a bias, shared experts, and multi-token prediction (MTP)."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.table import (
    COMMON_KEYS,
    GATED_ACTIVATIONS,
    ChoiceKey,
    Family,
    Json,
    Link,
    OptionKey,
    Tensors,
    fixed,
    layer_links,
    rope_scaling_keys,
)

# The MTP layers continue the numbering of the model's own layers.
MTP_PROJECTION = "model.layers.{n}.eh_proj"
_MLA_DEFAULTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
MLA_LINKS = layer_links(
    "model.layers.{n}.self_attn.",
    {
        "attention.query_down": "q_a_proj",
        "attention.query_latent_norm": "q_a_layernorm",
        "attention.query_up": "q_b_proj",
        "attention.query": "q_proj",
        "attention.kv_down": "kv_a_proj_with_mqa",
        "attention.kv_latent_norm": "kv_a_layernorm",
        "attention.kv_up": "kv_b_proj",
    },
)


def _read_config(config: Json) -> Json:
    """Fill in `num_key_value_heads` as transformers does: 128 if it is absent, and all heads if it is null."""
    kv_heads = config.get("num_key_value_heads", 128)
    if kv_heads is None:
        kv_heads = config.get("num_attention_heads")
    return config | {"num_key_value_heads": kv_heads}


def _add_copies_for_mtp(tensors: Tensors, model: ModelConfig) -> Tensors:
    """Give every MTP layer a copy of the embedding and the output layer that it shares, as the published files do."""
    embedding = tensors["model.embed_tokens.weight"]
    output_weight = tensors.get("lm_head.weight", embedding)
    copies = {}
    for layer in range(model.num_layers, model.num_layers + model.mtp_num_layers):
        copies[f"model.layers.{layer}.embed_tokens.weight"] = embedding
        copies[f"model.layers.{layer}.shared_head.head.weight"] = output_weight
    return tensors | copies


DEEPSEEK_V3 = Family(
    name="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    prefix="model.",
    keys={
        **COMMON_KEYS,
        **rope_scaling_keys("yarn"),
        **{key: OptionKey(f"options.{key}", default) for key, default in _MLA_DEFAULTS.items()},
        "rope_interleave": OptionKey("options.rope_interleave", True),
        "num_key_value_heads": OptionKey("num_attention_heads"),
        "attention_bias": fixed(False),
        "hidden_act": ChoiceKey(GATED_ACTIVATIONS, "silu"),
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-6),
        "rope_theta": OptionKey("rotary_base", 10000.0),
        "partial_rotary_factor": fixed(1.0),
        "first_k_dense_replace": OptionKey("moe_dense_layers", 3),
        "moe_layer_freq": fixed(1),
        "n_routed_experts": OptionKey("num_moe_experts", 256),
        "n_shared_experts": OptionKey("moe_shared_experts", 1),
        "moe_intermediate_size": OptionKey("moe_ffn_hidden_size", 2048),
        "num_experts_per_tok": OptionKey("moe_top_k", 8),
        "n_group": OptionKey("moe_groups", 8),
        "topk_group": OptionKey("moe_top_groups", 4),
        "norm_topk_prob": OptionKey("moe_renormalize", True),
        "routed_scaling_factor": OptionKey("moe_scaling_factor", 2.5),
        "scoring_func": fixed("sigmoid"),
        "topk_method": fixed("noaux_tc"),
        "num_nextn_predict_layers": OptionKey("mtp_num_layers", 1),
    },
    links=(
        *LLAMA_LINKS,
        *MLA_LINKS,
        *layer_links(
            "model.layers.{n}.mlp.",
            {
                "mlp.router": "gate",
                "mlp.router.expert_bias": "gate.e_score_correction_bias",
                "mlp.experts.fc1": "experts.{e}.up_proj experts.{e}.gate_proj",
                "mlp.experts.fc2": "experts.{e}.down_proj",
                "mlp.shared.fc1": "shared_experts.up_proj shared_experts.gate_proj",
                "mlp.shared.fc2": "shared_experts.down_proj",
            },
        ),
        Link("mtp_layers.{n}.embedding_norm", "model.layers.{n}.enorm"),
        Link("mtp_layers.{n}.hidden_norm", "model.layers.{n}.hnorm"),
        Link("mtp_layers.{n}.proj", MTP_PROJECTION),
        Link("mtp_layers.{n}.decoder.final_norm", "model.layers.{n}.shared_head.norm"),
    ),
    options=LLAMA_OPTIONS | {"attention": "mla", "moe_router": "sigmoid", "moe_expert_bias": True},
    requires=("moe_shared_experts",),
    buffers=r".*\.rotary_emb\.inv_freq|model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight",
    reading=_read_config,
    packing=_add_copies_for_mtp,
)
