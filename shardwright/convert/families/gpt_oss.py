"""gpt-oss: attention sinks, alternating windows, YaRN, and experts that its files hold as one tensor a layer."""

from functools import partial
from typing import TYPE_CHECKING

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA_LINKS, LLAMA_STYLE
from shardwright.convert.families.table import (
    FULL,
    SCALING,
    SIZES,
    Family,
    Json,
    Key,
    Tensors,
    layer,
    layer_types,
    only,
    period,
)

if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import Tensor

    from shardwright.convert.tensors import Lazy

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_PERIOD = "the period of layer_types"
# Each holds `[experts, inputs, outputs]` or `[experts, outputs]`, with the outputs of its parts taking turns.
_FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def _reading(config: Json) -> Json:
    has_rope = config.get("rope_scaling") or config.get("rope_parameters")
    return (
        config | {_PERIOD: period(config.get("layer_types"), FULL, 2)} | ({} if has_rope else {"rope_scaling": _YARN})
    )


def _writing(config: Json, model: ModelConfig) -> Json:
    written = {"layer_types": layer_types(model), "rope_scaling": config["rope_scaling"] or {"rope_type": "default"}}
    return {key: value for key, value in config.items() if key != _PERIOD} | written


def _names(model: ModelConfig) -> dict[str, list[list[str]]]:
    """For each fused tensor, the names in the links of each expert's parts."""
    return {
        f"model.layers.{n}.mlp.experts.{fused}{suffix}": [
            [f"model.layers.{n}.mlp.experts.{expert}.{part}.{kind}" for part in parts]
            for expert in range(model.num_moe_experts)
        ]
        for n in range(model.num_layers)
        for fused, parts in _FUSED.items()
        for suffix, kind in (("", "weight"), ("_bias", "bias"))
    }


def _packing(tensors: Tensors, model: ModelConfig) -> Tensors:
    import torch

    from shardwright.convert.tensors import Lazy

    def experts(parts: list[list[Lazy]], start: int, stop: int) -> "Iterator[Tensor]":
        return (torch.stack([part.load().t() for part in each], -1).flatten(-2)[None] for each in parts[start:stop])

    tensors = dict(tensors)
    for fused, names in _names(model).items():
        parts = [[tensors.pop(name) for name in each] for each in names]
        outputs, *inputs = parts[0][0].shape
        shape = len(parts), *inputs, outputs * len(parts[0])
        tensors[fused] = Lazy.of_rows(shape, parts[0][0].dtype, partial(experts, parts))
    return tensors


def _unpacking(tensors: Tensors, model: ModelConfig) -> Tensors:
    from shardwright.convert.tensors import Lazy

    def part(whole: "Lazy", expert: int, outputs: slice) -> "Tensor":
        (block,) = whole.rows(expert, expert + 1)
        return block[0, ..., outputs].t()

    tensors = dict(tensors)
    for fused, names in _names(model).items():
        whole, step = tensors.pop(fused), len(names[0])
        shape = whole.shape[-1] // step, *whole.shape[1:-1]
        for expert, each in enumerate(names):
            for first, name in enumerate(each):
                tensors[name] = Lazy(shape, whole.dtype, partial(part, whole, expert, slice(first, None, step)))
    return tensors


GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    "model.",
    {
        **SIZES,
        **SCALING,
        "num_key_value_heads": Key("num_query_groups", 8),
        "head_dim": Key("kv_channels", 64),
        "rms_norm_eps": Key("layernorm_epsilon", 1e-5),
        "rope_theta": Key("rotary_base", 150000.0),
        "partial_rotary_factor": only(1.0),
        "sliding_window": Key("sliding_window", 128),
        _PERIOD: Key("global_layer_every"),
        "attention_bias": only(True),
        "num_local_experts": Key("num_moe_experts", 128),
        "num_experts_per_tok": Key("moe_top_k", 4),
        "swiglu_limit": Key("options.swiglu_limit", 7.0),
        "swiglu_alpha": only(1.702),
    },
    LLAMA_LINKS
    + layer(
        "model.layers.{n}.",
        {
            "attention.sinks": "self_attn.sinks",
            "mlp.router": "mlp.router",
            "mlp.experts.fc1": "mlp.experts.{e}.up mlp.experts.{e}.gate",
            "mlp.experts.fc2": "mlp.experts.{e}.down",
        },
    ),
    LLAMA_STYLE
    | {"bias": True, "activation": "clamped-swiglu", "attention_sinks": True}
    | {"moe_router": "softmax", "moe_renormalize": True, "moe_router_bias": True},
    requires=("sliding_window", "global_layer_every"),
    reading=_reading,
    writing=_writing,
    packing=_packing,
    unpacking=_unpacking,
)
