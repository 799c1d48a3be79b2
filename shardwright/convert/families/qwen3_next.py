"""Qwen3-Next, and the text models of Qwen3.5: Gated DeltaNet, with gated attention in every fourth layer."""

import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.hybrid import GATED_DELTA_NET_KEYS, convolution_links, every_nth_full
from shardwright.convert.families.llama import LLAMA_KEYS, LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.qwen import QWEN3_MOE
from shardwright.convert.families.table import (
    SILU_ONLY,
    ConfigKeys,
    Family,
    Json,
    OptionKey,
    Tensors,
    fixed,
    layer_links,
)

if TYPE_CHECKING:
    from torch import Tensor

    from shardwright.convert.tensors import LazyTensor

_SHARED_WIDTH = "shared_expert_intermediate_size"
# This key is not in config.json. `_read_moe_config` adds it, and error messages quote it.
_SHARED_EXPERTS = f"{_SHARED_WIDTH} / moe_intermediate_size"
_EXPERT_WIDTH = 512
_LINEAR_ATTENTION = "model.layers.{n}.linear_attn."

_KEYS: ConfigKeys = {
    **LLAMA_KEYS,
    **GATED_DELTA_NET_KEYS,
    "hidden_act": SILU_ONLY,  # It is the convolution's activation too.
    "head_dim": OptionKey("kv_channels", 256),
    "partial_rotary_factor": OptionKey("rotary_percentage", 0.25),
    "attention_bias": fixed(False),
    "attn_output_gate": fixed(True),
}
_MOE_KEYS: ConfigKeys = {
    "num_key_value_heads": OptionKey("num_query_groups", 2),
    "moe_intermediate_size": OptionKey("moe_ffn_hidden_size", _EXPERT_WIDTH),
    _SHARED_EXPERTS: OptionKey("moe_shared_experts"),
    "mlp_only_layers": fixed(None),
}
_OPTIONS = LLAMA_OPTIONS | {"normalization": "rmsnorm1p", "qk_layernorm": True, "attention_output_gate": True}
_MOE_OPTIONS = _OPTIONS | {"moe_router": "softmax", "moe_shared_expert_gate": True}
_LINEAR_LINKS = (
    *convolution_links(_LINEAR_ATTENTION, "conv1d conv1d conv1d"),
    *layer_links(
        _LINEAR_ATTENTION,
        {
            "attention.qkvz": "in_proj_qkv in_proj_qkv in_proj_qkv in_proj_z",
            "attention.beta_and_decay": "in_proj_b in_proj_a",
            "attention.log_decay_rate": "A_log",
            "attention.decay_bias": "dt_bias",
            "attention.norm": "norm",
            "attention.out_proj": "out_proj",
        },
    ),
)
_MOE_LINKS = QWEN3_MOE.links + layer_links(
    "model.layers.{n}.mlp.",
    {
        "mlp.shared.fc1": "shared_expert.up_proj shared_expert.gate_proj",
        "mlp.shared.fc2": "shared_expert.down_proj",
        "mlp.shared_gate": "shared_expert_gate",
    },
)


def _read_config(config: Json) -> Json:
    """Fill in `layer_types` as transformers does."""
    by_interval = every_nth_full(config.get("num_hidden_layers"), config.get("full_attention_interval", 4))
    return config | {"layer_types": config.get("layer_types") or by_interval}


def _read_moe_config(config: Json) -> Json:
    """Count the shared expert's width in routed experts."""
    width = config.get("moe_intermediate_size", _EXPERT_WIDTH)
    count = config.get(_SHARED_WIDTH, _EXPERT_WIDTH)
    if type(width) is int and type(count) is int and width > 0:
        count = count / width if count % width else count // width
    derived = {_SHARED_EXPERTS: count, "mlp_only_layers": config.get("mlp_only_layers") or None}
    return {"intermediate_size": width} | _read_config(config) | derived


def _write_moe_config(config: Json, model: ModelConfig) -> Json:
    config = {key: value for key, value in config.items() if key != _SHARED_EXPERTS}
    return config | {_SHARED_WIDTH: model.moe_shared_experts * model.expert_width, "mlp_only_layers": []}


def _unstack_experts(tensors: Tensors, model: ModelConfig) -> Tensors:
    """Give each expert tensors of its own. Qwen3.5 is published with a layer's experts in two tensors."""
    from shardwright.convert.tensors import LazyTensor

    result = {}
    for name, stacked in tensors.items():
        match = re.fullmatch(r"(.*\.experts\.)(gate_up|down)_proj", name)
        if not match or len(stacked.shape) != 3:
            result[name] = stacked
            continue
        experts, rows, columns = stacked.shape
        projections = match[2].split("_")
        rows //= len(projections)
        for expert in range(experts):
            for number, projection in enumerate(projections):
                load = partial(_load_rows_of_expert, stacked, expert, slice(number * rows, (number + 1) * rows))
                result[f"{match[1]}{expert}.{projection}_proj.weight"] = LazyTensor(
                    (rows, columns), stacked.dtype, load
                )
    return result


def _load_rows_of_expert(stacked: "LazyTensor", expert: int, rows: slice) -> "Tensor":
    (block,) = stacked.rows(expert, expert + 1)
    return block[0, rows]


QWEN3_5 = Family(
    name="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    prefix="model.",
    keys={**_KEYS, "num_key_value_heads": OptionKey("num_query_groups", 4)},
    links=LLAMA_LINKS + _LINEAR_LINKS,
    options=_OPTIONS,
    linear_layer={"attention": "gated_delta_net"},
    requires=("layer_pattern",),
    buffers=r".*\.rotary_emb\.inv_freq|mtp\..*",  # transformers drops the MTP layer too.
    reading=_read_config,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    keys={
        **_KEYS,
        **_MOE_KEYS,
        "num_experts": OptionKey("num_moe_experts", 256),
        "num_experts_per_tok": OptionKey("moe_top_k", 8),
    },
    links=_MOE_LINKS + _LINEAR_LINKS,
    options=_MOE_OPTIONS | {"moe_renormalize": True},
    requires=("layer_pattern", "moe_shared_experts"),
    reading=_read_moe_config,
    writing=_write_moe_config,
    respelling=_unstack_experts,
)
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    name="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    keys={
        **_KEYS,
        **_MOE_KEYS,
        "num_experts": OptionKey("num_moe_experts", 512),
        "num_experts_per_tok": OptionKey("moe_top_k", 10),
        "norm_topk_prob": OptionKey("moe_renormalize", True),
        "decoder_sparse_step": OptionKey("moe_frequency", 1),
    },
    links=QWEN3_5_MOE.links
    + layer_links(_LINEAR_ATTENTION, {"attention.qkvz": "in_proj_qkvz", "attention.beta_and_decay": "in_proj_ba"}),
    options=_MOE_OPTIONS,
)
