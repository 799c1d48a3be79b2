"""A `torch_dist` checkpoint of weights, which Megatron-LM loads on any layout."""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import round_up
from shardwright.convert.families.table import Json
from shardwright.convert.hf_config import choose_family, table_values
from shardwright.convert.megatron.family import MEGATRON
from shardwright.convert.megatron.flags import as_flags
from shardwright.convert.megatron.folder import BACKENDS, COMMON, RELEASE, TRACKER
from shardwright.convert.megatron.read import with_halves_swapped
from shardwright.convert.rearrange import to_family
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import with_progress
from shardwright.convert.weight_store import StoreWriter
from shardwright.errors import UserError
from shardwright.files import write_json, write_whole

# Its flags that take an integer where our key takes any number.
_WHOLE_NUMBERS = {"rotary_base": "rotary_base", "rotary_seq_len_interpolation_factor": "rotary_scaling_factor"}


def write_megatron(stored: StoredModel, folder: Path, dtype: torch.dtype | None) -> str:
    """Returns the flags that make Megatron-LM build the model."""
    model = stored.model
    tensors = to_family(stored.tensors, model, choose_family(model, [MEGATRON], "Megatron-LM"), stored.checkpoint.path)
    args = _with_whole_numbers(MEGATRON.writing(table_values(model, MEGATRON), model))
    (release := folder / RELEASE).mkdir(parents=True)
    with StoreWriter.into(release) as store, with_progress(with_halves_swapped(tensors, model)) as shown:
        for name, lazy in shown.items():
            for key, place, counts in _places(name, model):
                store.add(key, lazy, dtype, place, counts)
        for key in dict.fromkeys(key for name in tensors for key in _extra_states(name, model)):
            store.add_object(key, [None])
    args |= dict.fromkeys(("seq_length", "max_position_embeddings"), stored.context)
    args["padded_vocab_size"] = round_up(args["padded_vocab_size"], 128)
    torch.save({"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": 0}, release / COMMON)
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    write_json(release / BACKENDS, backends | {f"{key}_version": 1 for key in backends})
    write_whole(folder / TRACKER, RELEASE)
    stored.tokenizer.save(folder)
    return as_flags(args)


def _with_whole_numbers(args: Json) -> Json:
    for name, option in _WHOLE_NUMBERS.items():
        if args[name] and args[name] % 1:
            raise UserError(f"Megatron-LM takes only a whole number as model.{option}={args[name]}. Use --to hf.")
    return args | {name: int(args[name]) for name in _WHOLE_NUMBERS if args[name]}


def _stacked(name: str, model: ModelConfig) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """The key of the tensor that holds it, its place along that tensor's first axes, and their lengths."""
    axes = []
    if len(model.moe_layers) in (0, model.num_layers) and (layer := re.match(r"decoder\.layers\.(\d+)", name)):
        name, axes = name.replace(layer[0], "decoder.layers"), [(int(layer[1]), model.num_layers)]
    if expert := re.search(r"\.experts\.(\d+)", name):
        name = name.replace(expert[0], ".experts.experts")
        axes.append((int(expert[1]), model.num_moe_experts))
    return name, tuple(place for place, _ in axes), tuple(count for _, count in axes)


def _places(name: str, model: ModelConfig) -> list[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """A norm is stored as a part of the next matmul. Before an MoE layer, only Transformer Engine keeps it apart."""
    fused = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    names = [fused.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")]
    if "pre_mlp_layernorm" in name and int(name.split(".")[2]) in model.moe_layers:
        names.append(name)
    return [_stacked(each, model) for each in names]


def _extra_states(name: str, model: ModelConfig) -> Iterator[str]:
    """megatron-core asks for the extra state of its modules, which is empty without fp8."""
    module = name.rpartition(".")[0]
    for each in (module, module.replace("linear_qkv", "core_attention")):
        key, place, counts = _stacked(f"{each}._extra_state", model)
        yield f"{key}/shard_{'.'.join(map(str, place or [0]))}_{'.'.join(map(str, counts or [1]))}"
