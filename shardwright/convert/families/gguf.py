"""The architectures that we write for llama.cpp, under its names. gguf_limits.py has what a table cannot say."""

from dataclasses import replace
from typing import Any

from shardwright.convert.families.deepseek_v3 import DEEPSEEK_V3
from shardwright.convert.families.llama import LLAMA, MIXTRAL
from shardwright.convert.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from shardwright.convert.families.qwen3_next import QWEN3_5, QWEN3_5_MOE
from shardwright.convert.families.table import (
    ROPE_SCALING_KEYS,
    SILU_ONLY,
    Family,
    Link,
    layer_links,
    rope_scaling_keys,
)

_LINKS = (
    Link("embedding.words", "token_embd"),
    Link("decoder.final_norm", "output_norm"),
    Link("output", "output"),
    *layer_links(
        "blk.{n}.",
        {
            "attention_norm": "attn_norm",
            "attention.qkv": "attn_q attn_k attn_v",
            "attention.query_norm": "attn_q_norm",
            "attention.key_norm": "attn_k_norm",
            "attention.proj": "attn_output",
            "mlp_norm": "ffn_norm",
            "mlp.fc1": "ffn_up ffn_gate",
            "mlp.fc2": "ffn_down",
            "mlp.router": "ffn_gate_inp",
            "mlp.experts.fc1": "ffn_up_exps ffn_gate_exps",
            "mlp.experts.fc2": "ffn_down_exps",
            "mlp.shared.fc1": "ffn_up_shexp ffn_gate_shexp",
            "mlp.shared.fc2": "ffn_down_shexp",
        },
    ),
)
_DEEPSEEK_LINKS = _LINKS + layer_links(
    "blk.{n}.",
    {
        "attention.query": "attn_q",
        "attention.query_down": "attn_q_a",
        "attention.query_latent_norm": "attn_q_a_norm",
        "attention.query_up": "attn_q_b",
        "attention.kv_down": "attn_kv_a_mqa",
        "attention.kv_latent_norm": "attn_kv_a_norm",
        "attention.kv_up": "attn_k_b attn_v_b",
        "mlp.router.expert_bias": "exp_probs_b.bias",
    },
)
_QWEN3_5_LINKS = (
    *_LINKS,
    *layer_links(
        "blk.{n}.",
        {
            "attention.qkvz": "attn_qkv attn_qkv attn_qkv attn_gate",
            "attention.query_conv": "ssm_conv1d.weight",
            "attention.key_conv": "ssm_conv1d.weight",
            "attention.value_conv": "ssm_conv1d.weight",
            "attention.beta_and_decay": "ssm_beta ssm_alpha",
            "attention.log_decay_rate": "ssm_a",
            "attention.decay_bias": "ssm_dt.bias",
            "attention.norm": "ssm_norm",
            "attention.out_proj": "ssm_out",
            "mlp_norm": "post_attention_norm",
        },
    ),
    *layer_links("blk.{n}.", {"mlp.shared_gate": "ffn_gate_inp_shexp"}, reshape=lambda _, hidden: (hidden,)),
)


def _as_in_llama_cpp(
    family: Family, name: str, links: tuple[Link, ...] = _LINKS, unsupported_keys: tuple[str, ...] = (), **changes: Any
) -> Family:
    """Narrow a family of transformers to what llama.cpp supports, and give it llama.cpp's name and tensor names.

    For these architectures llama.cpp has only SiLU, and no sliding window. All have YaRN, and its Llama has any RoPE
    scaling, for which it takes a factor for every frequency. `changes` replace fields of the family.
    """
    keys = {
        key: rule
        for key, rule in family.keys.items()
        if not key.startswith(("rope_scaling", *unsupported_keys)) and "window" not in key
    }
    keys["hidden_act"] = SILU_ONLY
    keys |= ROPE_SCALING_KEYS if name == "llama" else rope_scaling_keys("yarn")
    return replace(family, name=name, keys=keys, links=links, packing=Family.packing, **changes)


# A refusal names the first of equally near architectures. Qwen's precede Llama's, so that a Qwen with Llama's RoPE
# scaling is told about the scaling, and not about its biases or norms.
GGUF_FAMILIES = (
    _as_in_llama_cpp(QWEN2, "qwen2", unsupported_keys=("head_dim",), heads_divide_hidden=True),
    _as_in_llama_cpp(QWEN3, "qwen3"),
    _as_in_llama_cpp(LLAMA, "llama", heads_divide_hidden=False),
    _as_in_llama_cpp(
        QWEN3_MOE,
        "qwen3moe",
        unsupported_keys=("norm_topk_prob", "decoder_sparse_step"),
        options={**QWEN3_MOE.options, "moe_renormalize": True},
    ),
    _as_in_llama_cpp(MIXTRAL, "llama"),
    _as_in_llama_cpp(DEEPSEEK_V3, "deepseek2", _DEEPSEEK_LINKS, unsupported_keys=("num_nextn_predict_layers",)),
    _as_in_llama_cpp(QWEN3_5, "qwen35", _QWEN3_5_LINKS),
    _as_in_llama_cpp(QWEN3_5_MOE, "qwen35moe", _QWEN3_5_LINKS),
)
