"""DeepSeek-V3: MLA, group-limited routing with a bias, shared experts, and multi-token prediction (MTP)."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA_LINKS, LLAMA_STYLE
from shardwright.convert.families.table import (
    GATED,
    SIZES,
    Choice,
    Family,
    Json,
    Key,
    Link,
    Tensors,
    layer,
    only,
    scaling,
)

MTP_PROJECTION = "model.layers.{n}.eh_proj"  # MTP's layers are numbered on after the model's
_SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def _reading(config: Json) -> Json:
    heads = config.get("num_key_value_heads", 128)
    return config | {"num_key_value_heads": config.get("num_attention_heads") if heads is None else heads}


def _with_copies_for_mtp(tensors: Tensors, model: ModelConfig) -> Tensors:
    """Each of its layers is published with the embedding and the output layer that it shares."""
    words = tensors["model.embed_tokens.weight"]
    shared = {"embed_tokens": words, "shared_head.head": tensors.get("lm_head.weight", words)}
    numbers = range(model.num_layers, model.num_layers + model.mtp_num_layers)
    return tensors | {f"model.layers.{n}.{name}.weight": each for n in numbers for name, each in shared.items()}


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    "model.",
    {
        **SIZES,
        **scaling("yarn"),
        **{key: Key(f"options.{key}", default) for key, default in _SIZES.items()},
        "rope_interleave": Key("options.rope_interleave", True),
        "num_key_value_heads": Key("num_attention_heads"),
        "attention_bias": only(False),
        "hidden_act": Choice(GATED, "silu"),
        "rms_norm_eps": Key("layernorm_epsilon", 1e-6),
        "rope_theta": Key("rotary_base", 10000.0),
        "partial_rotary_factor": only(1.0),
        "first_k_dense_replace": Key("moe_dense_layers", 3),
        "moe_layer_freq": only(1),
        "n_routed_experts": Key("num_moe_experts", 256),
        "n_shared_experts": Key("moe_shared_experts", 1),
        "moe_intermediate_size": Key("moe_ffn_hidden_size", 2048),
        "num_experts_per_tok": Key("moe_top_k", 8),
        "n_group": Key("moe_groups", 8),
        "topk_group": Key("moe_top_groups", 4),
        "norm_topk_prob": Key("moe_renormalize", True),
        "routed_scaling_factor": Key("moe_scaling_factor", 2.5),
        "scoring_func": only("sigmoid"),
        "topk_method": only("noaux_tc"),
        "num_nextn_predict_layers": Key("mtp_num_layers", 1),
    },
    (
        *LLAMA_LINKS,
        *layer(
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
        ),
        *layer(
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
    LLAMA_STYLE | {"attention": "mla", "moe_router": "sigmoid", "moe_expert_bias": True},
    requires=("moe_shared_experts",),
    buffers=r".*\.rotary_emb\.inv_freq|model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight",
    reading=_reading,
    packing=_with_copies_for_mtp,
)
