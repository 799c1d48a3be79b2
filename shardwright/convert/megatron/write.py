"""Writing a `torch_dist` checkpoint of weights, which Megatron-LM loads on any parallel layout."""

import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import round_up
from shardwright.convert.families.table import Json
from shardwright.convert.hf_config import choose_family, table_values
from shardwright.convert.megatron.family import MEGATRON, VOCAB_MULTIPLE
from shardwright.convert.megatron.flags import NEGATIONS, as_flag
from shardwright.convert.megatron.folder import BACKENDS, COMMON, RELEASE, TRACKER
from shardwright.convert.megatron.read import swap_gate_and_value
from shardwright.convert.rearrange import to_family
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import with_progress
from shardwright.convert.weight_store import StoreWriter, torch_save
from shardwright.errors import UserError
from shardwright.files import open_to_write, write_json, write_whole
from shardwright.models.spec import model_spec
from shardwright.store.url_path import AnyPath

# These arguments must be integers, while our options for them take any number.
_INTEGER_ARGS = {"rotary_base": "rotary_base", "rotary_seq_len_interpolation_factor": "rotary_scaling_factor"}
# The arguments that start like this are not needed on a command line, or have no flag of their own name.
_ARGS_WITHOUT_FLAG = (
    "layernorm_",
    "add_position_embedding",
    "seq_length",
    "init_",
    "hidden_dropout",
    "attention_dropout",
    "moe_aux",
    "moe_z",
    "moe_router_load",
    "make_",
    "softmax_type",
    *NEGATIONS.values(),
)
_BACKEND_SETTINGS = {
    "sharded_backend": "torch_dist",
    "common_backend": "torch",
    "sharded_backend_version": 1,
    "common_backend_version": 1,
}


class _StackPosition(NamedTuple):
    """Where a tensor lies in the checkpoint, which stacks layers and experts along leading axes."""

    key: str
    stack_index: tuple[int, ...]
    stack_shape: tuple[int, ...]  # These are the lengths of the leading axes.


def write_megatron(stored: StoredModel, folder: AnyPath, dtype: torch.dtype | None) -> str:
    """Create `folder` for Megatron-LM's `--load`, and return the flags that make it build the model."""
    model = stored.model
    family = choose_family(model, [MEGATRON], "Megatron-LM")
    tensors = swap_gate_and_value(to_family(stored.tensors, model, family, stored.checkpoint.path), model)
    args = _model_args(model, stored.context)
    release = folder / RELEASE
    release.mkdir(parents=True)
    with StoreWriter.into(release) as store, with_progress(tensors) as tracked:
        for name, lazy in tracked.items():
            for stored_name in _stored_names(name, model):
                position = _stack_position(stored_name, model)
                store.add_tensor(position.key, lazy, dtype, position.stack_index, position.stack_shape)
        for key in dict.fromkeys(key for name in tensors for key in _extra_state_keys(name, model)):
            store.add_object(key, [None])
    with open_to_write(release / COMMON) as file:
        torch_save({"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": 0}, file)
    write_json(release / BACKENDS, _BACKEND_SETTINGS)
    write_whole(folder / TRACKER, RELEASE)
    stored.tokenizer.save(folder)
    return _command_line(args)


def _model_args(model: ModelConfig, context: int) -> Json:
    """Return the `args` with which Megatron-LM builds the model."""
    args = MEGATRON.writing(table_values(model, MEGATRON), model)
    for name, option in _INTEGER_ARGS.items():
        if args[name]:
            if args[name] % 1:
                raise UserError(f"Megatron-LM takes only a whole number as model.{option}={args[name]}. Use --to hf.")
            args[name] = int(args[name])
    args["seq_length"] = context
    args["max_position_embeddings"] = context
    args["padded_vocab_size"] = round_up(args["padded_vocab_size"], VOCAB_MULTIPLE)
    return args


def _command_line(args: Json) -> str:
    """Spell as flags those of a model's `args` that Megatron-LM needs on its command line."""
    skipped = list(_ARGS_WITHOUT_FLAG)
    if not args["use_rope_scaling"]:
        skipped.append("rope_scaling_factor")
    if not args["num_experts"]:
        skipped.append("moe_")
    words = [as_flag(flag) for flag, name in NEGATIONS.items() if not args[name]]
    for name, value in args.items():
        if value is None or value is False or name.startswith(tuple(skipped)):
            continue
        words.append(as_flag(name))
        if value is not True:
            words.append(shlex.quote(_flag_value(value)))
    return " ".join(words)


def _flag_value(value: object) -> str:
    """Spell a value as Megatron-LM parses it: a list as `[0,1]`, and a tuple as `4095,0`."""
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value)


def _stored_names(name: str, model: ModelConfig) -> list[str]:
    """Return the names under which a tensor is stored.

    A norm is stored as a part of the matmul that follows it. The norm before an MoE layer is also stored under its own
    name, because only Transformer Engine keeps that one apart.
    """
    fused_name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    fused_name = fused_name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    mlp_norm = re.match(r"decoder\.layers\.(\d+)\.pre_mlp_layernorm", name)
    if mlp_norm and int(mlp_norm[1]) in model_spec(model).moe_layers:
        return [fused_name, name]
    return [fused_name]


def _stack_position(name: str, model: ModelConfig) -> _StackPosition:
    """Place a tensor in its stack. Experts are always stacked, and layers only if they are all alike."""
    index = []
    shape = []
    layers_are_alike = len(model_spec(model).moe_layers) in (0, model.num_layers)
    layer = re.match(r"decoder\.layers\.(\d+)", name)
    if layer and layers_are_alike:
        name = name.replace(layer[0], "decoder.layers")
        index.append(int(layer[1]))
        shape.append(model.num_layers)
    if expert := re.search(r"\.experts\.(\d+)", name):
        name = name.replace(expert[0], ".experts.experts")
        index.append(int(expert[1]))
        shape.append(model.num_moe_experts)
    return _StackPosition(name, tuple(index), tuple(shape))


def _extra_state_keys(name: str, model: ModelConfig) -> Iterator[str]:
    """Yield the keys of the extra state that megatron-core asks for with a tensor's module. It is empty without fp8."""
    module = name.rpartition(".")[0]
    for owner in (module, module.replace("linear_qkv", "core_attention")):
        position = _stack_position(f"{owner}._extra_state", model)
        index = ".".join(map(str, position.stack_index or [0]))
        shape = ".".join(map(str, position.stack_shape or [1]))
        yield f"{position.key}/shard_{index}_{shape}"
