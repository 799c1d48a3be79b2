"""The architectures that we write for llama.cpp, under its names."""

from dataclasses import replace
from typing import Any

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA, MIXTRAL
from shardwright.convert.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from shardwright.convert.families.table import GATED, Choice, Family, Link, layer, scaling

GGUF_LINKS = (
    Link("embedding.words", "token_embd"),
    Link("decoder.final_norm", "output_norm"),
    Link("output", "output"),
    *layer(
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


def _in_llama_cpp(family: Family, *lacking: str, **changes: Any) -> Family:
    """It has only SiLU, and no window, for these architectures. Its Llama takes a factor for each RoPE frequency."""
    kept = {key: rule for key, rule in family.keys.items() if not key.startswith(("rope_scaling", *lacking))}
    keys = {key: rule for key, rule in kept.items() if "window" not in key}
    keys["hidden_act"] = Choice({"silu": GATED["silu"]}, "silu")
    is_llama = changes.get("name", family.name) == "llama"
    return replace(family, keys=keys | (scaling("llama3", "linear") if is_llama else {}), links=GGUF_LINKS, **changes)


def without_idle_window(model: ModelConfig, context: int) -> ModelConfig:
    """A window that spans the whole context hides nothing, so these architectures need not have it."""
    return replace(model, sliding_window=None) if model.sliding_window and model.sliding_window >= context else model


GGUF_FAMILIES = (
    _in_llama_cpp(LLAMA, heads_divide_hidden=False),
    _in_llama_cpp(QWEN2, "head_dim", heads_divide_hidden=True),
    _in_llama_cpp(QWEN3),
    _in_llama_cpp(MIXTRAL, name="llama"),
    _in_llama_cpp(
        QWEN3_MOE,
        "norm_topk_prob",
        "decoder_sparse_step",
        name="qwen3moe",
        options={**QWEN3_MOE.options, "moe_renormalize": True},
    ),
)
