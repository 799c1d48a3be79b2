"""gpt-oss: attention sinks, alternating windows, YaRN, and experts that are stacked in one tensor per layer."""

from functools import partial
from typing import TYPE_CHECKING

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.table import (
    COMMON_KEYS,
    FULL,
    ROPE_SCALING_KEYS,
    Family,
    Json,
    OptionKey,
    Tensors,
    fixed,
    layer_links,
    layer_period,
    layer_types,
)

if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import Tensor


_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
# This key is not in config.json. `_read_config` adds it, and error messages quote it.
_PERIOD = "the period of layer_types"
# These are the stacked tensors and the projections in them. A weight is `[experts, inputs, outputs]` and a bias is
# `[experts, outputs]`, with the outputs of the projections interleaved.
_STACKED_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def _read_config(config: Json) -> Json:
    """Derive the period of the global layers, and fill in transformers' default RoPE scaling."""
    config = config | {_PERIOD: layer_period(config.get("layer_types"), FULL, 2)}
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        config["rope_scaling"] = _DEFAULT_ROPE
    return config


def _write_config(config: Json, model: ModelConfig) -> Json:
    """List the layer types, and name plain RoPE explicitly, since transformers would otherwise assume YaRN."""
    config = {key: value for key, value in config.items() if key != _PERIOD}
    config["layer_types"] = layer_types(model)
    config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "default"}
    return config


def _stacked_names(model: ModelConfig) -> dict[str, list[list[str]]]:
    """Map the name of every stacked tensor to the names that `links` gives its parts, by expert and projection."""
    names = {}
    for layer in range(model.num_layers):
        prefix = f"model.layers.{layer}.mlp.experts."
        for stacked, projections in _STACKED_PROJECTIONS.items():
            for suffix, parameter in (("", "weight"), ("_bias", "bias")):
                names[prefix + stacked + suffix] = [
                    [f"{prefix}{expert}.{projection}.{parameter}" for projection in projections]
                    for expert in range(model.num_moe_experts)
                ]
    return names


def _stack_experts(tensors: Tensors, model: ModelConfig) -> Tensors:
    """Replace the tensors of single experts with the stacked ones that the files hold."""
    import torch

    from shardwright.convert.tensors import LazyTensor

    def read_experts(experts: list[list[LazyTensor]], start: int, stop: int) -> "Iterator[Tensor]":
        for projections in experts[start:stop]:
            interleaved = torch.stack([projection.load().t() for projection in projections], -1).flatten(-2)
            yield interleaved[None]

    tensors = dict(tensors)
    for stacked_name, names_by_expert in _stacked_names(model).items():
        experts = [[tensors.pop(name) for name in names] for names in names_by_expert]
        projections = experts[0]
        outputs, *inputs = projections[0].shape
        shape = (len(experts), *inputs, outputs * len(projections))
        tensors[stacked_name] = LazyTensor.of_rows(shape, projections[0].dtype, partial(read_experts, experts))
    return tensors


def _unstack_experts(tensors: Tensors, model: ModelConfig) -> Tensors:
    """Replace the stacked tensors that the files hold with one for every expert and projection."""
    from shardwright.convert.tensors import LazyTensor

    def load_projection(stacked: LazyTensor, expert: int, outputs: slice) -> "Tensor":
        (block,) = stacked.rows(expert, expert + 1)
        return block[0, ..., outputs].t()

    tensors = dict(tensors)
    for stacked_name, names_by_expert in _stacked_names(model).items():
        stacked = tensors.pop(stacked_name)
        num_projections = len(names_by_expert[0])
        shape = (stacked.shape[-1] // num_projections, *stacked.shape[1:-1])
        for expert, names in enumerate(names_by_expert):
            for projection, name in enumerate(names):
                outputs = slice(projection, None, num_projections)
                tensors[name] = LazyTensor(shape, stacked.dtype, partial(load_projection, stacked, expert, outputs))
    return tensors


GPT_OSS = Family(
    name="gpt_oss",
    architecture="GptOssForCausalLM",
    prefix="model.",
    keys={
        **COMMON_KEYS,
        **ROPE_SCALING_KEYS,
        "num_key_value_heads": OptionKey("num_query_groups", 8),
        "head_dim": OptionKey("kv_channels", 64),
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-5),
        "rope_theta": OptionKey("rotary_base", 150000.0),
        "partial_rotary_factor": fixed(1.0),
        "sliding_window": OptionKey("sliding_window", 128),
        _PERIOD: OptionKey("global_layer_every"),
        "attention_bias": fixed(True),
        "num_local_experts": OptionKey("num_moe_experts", 128),
        "num_experts_per_tok": OptionKey("moe_top_k", 4),
        "swiglu_limit": OptionKey("options.swiglu_limit", 7.0),
        "swiglu_alpha": fixed(1.702),
    },
    links=LLAMA_LINKS
    + layer_links(
        "model.layers.{n}.",
        {
            "attention.sinks": "self_attn.sinks",
            "mlp.router": "mlp.router",
            "mlp.experts.fc1": "mlp.experts.{e}.up mlp.experts.{e}.gate",
            "mlp.experts.fc2": "mlp.experts.{e}.down",
        },
    ),
    options=LLAMA_OPTIONS
    | {
        "bias": True,
        "activation": "clamped-swiglu",
        "attention_sinks": True,
        "moe_router": "softmax",
        "moe_renormalize": True,
        "moe_router_bias": True,
    },
    requires=("sliding_window", "global_layer_every"),
    reading=_read_config,
    writing=_write_config,
    packing=_stack_experts,
    unpacking=_unstack_experts,
)
