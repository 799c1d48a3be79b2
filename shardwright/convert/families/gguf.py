"""The architectures that we write for llama.cpp, under its names."""

from dataclasses import replace
from typing import Any

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA, MIXTRAL
from shardwright.convert.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from shardwright.convert.families.table import (
    SILU_ONLY,
    Family,
    Link,
    layer_links,
    rope_scaling_keys,
)

GGUF_LINKS = (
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
        },
    ),
)


def _as_in_llama_cpp(family: Family, unsupported_keys: tuple[str, ...] = (), **changes: Any) -> Family:
    """Narrow a family of transformers to what llama.cpp supports, and give it llama.cpp's tensor names.

    For these architectures llama.cpp has only SiLU, and no sliding window. Only its Llama can scale RoPE, for which it
    takes a factor for every frequency. `changes` replace fields of the family.
    """
    keys = {
        key: rule
        for key, rule in family.keys.items()
        if not key.startswith(("rope_scaling", *unsupported_keys)) and "window" not in key
    }
    keys["hidden_act"] = SILU_ONLY
    if changes.get("name", family.name) == "llama":
        keys |= rope_scaling_keys("llama3", "linear")
    return replace(family, keys=keys, links=GGUF_LINKS, **changes)


def without_idle_window(model: ModelConfig, context: int) -> ModelConfig:
    """Remove a sliding window that spans the whole context. It hides nothing, so the format need not support it."""
    if model.sliding_window and model.sliding_window >= context:
        return replace(model, sliding_window=None)
    return model


GGUF_FAMILIES = (
    _as_in_llama_cpp(LLAMA, heads_divide_hidden=False),
    _as_in_llama_cpp(QWEN2, unsupported_keys=("head_dim",), heads_divide_hidden=True),
    _as_in_llama_cpp(QWEN3),
    _as_in_llama_cpp(MIXTRAL, name="llama"),
    _as_in_llama_cpp(
        QWEN3_MOE,
        unsupported_keys=("norm_topk_prob", "decoder_sparse_step"),
        name="qwen3moe",
        options={**QWEN3_MOE.options, "moe_renormalize": True},
    ),
)
