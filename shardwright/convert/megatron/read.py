"""Reading a Megatron-LM checkpoint's tensors, whole and under our names, from `torch_dist` or `mp_rank_*` folders."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.megatron.family import MEGATRON
from shardwright.convert.megatron.folder import StoredChunk, rank_files, read_arguments, read_chunks
from shardwright.convert.pickles import SavedStorage, SavedTensor, read_torch_save
from shardwright.convert.rearrange import from_family
from shardwright.convert.tensors import LazyTensor, concat_columns, concat_rows, map_saved_tensor
from shardwright.errors import UserError
from shardwright.models.spec import model_spec
from shardwright.store.url_path import AnyPath

# This verifies a storage's checksum. It is cached, so that a storage which several tensors share is read once.
VerifyStorage = Callable[[SavedStorage], None]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# These rename Transformer Engine's layers and grouped experts, and the models from before megatron-core.
_RENAMES = {
    r"self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"experts\.(linear_fc\d\.(?:weight|bias))(\d+)$": r"experts.\2.\1",
    r"experts\.(local_)?experts\.": "experts.",
    r"^language_model\.": "",
    r"^(encoder|transformer)\.": "decoder.",
    r"\.(input|final)_norm\.": r".\1_layernorm.",
    r"\.post_attention_(layer)?norm\.": ".pre_mlp_layernorm.",
    r"\.(self_)?attention\.query_key_value\.": ".self_attention.linear_qkv.",
    r"\.(self_)?attention\.dense\.": ".self_attention.linear_proj.",
    r"\.dense_h_to_4h\.": ".linear_fc1.",
    r"\.dense_4h_to_h\.": ".linear_fc2.",
    r"^word_embeddings_for_head\.": "output_layer.",
}
_FC1 = re.compile(r"linear_fc1\.(weight|bias)$")
# Tensor parallelism splits these tensors by rows and by columns. It replicates all others.
_SPLIT_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")
_SPLIT_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight$")


class _TensorBlock(NamedTuple):
    """A rectangle of the tensor `name` in a `torch_dist` checkpoint."""

    name: str
    offsets: tuple[int, ...]
    values: LazyTensor


class _RankState(NamedTuple):
    """What one rank has saved of one pipeline stage. Its layers and its experts are numbered from 0."""

    tensor_rank: int
    first_expert: int
    tensors: dict[str, Any]


def read_megatron(iteration: AnyPath, model: ModelConfig) -> dict[str, LazyTensor]:
    """Return the weights in the folder of one iteration, under our names."""
    theirs = _read_rank_files(iteration, model) if rank_files(iteration) else _read_torch_dist(iteration)
    return from_family(swap_gate_and_value(theirs, model), model, MEGATRON, iteration, config_name="args")


def swap_gate_and_value(tensors: Mapping[str, LazyTensor], model: ModelConfig) -> dict[str, LazyTensor]:
    """Swap the halves of every gated fc1. Megatron-LM has the gate first, and we have the value first."""
    return {
        name: concat_rows(_halves(lazy)[::-1]) if _is_gated_fc1(name, model) else lazy for name, lazy in tensors.items()
    }


def _is_gated_fc1(name: str, model: ModelConfig) -> bool:
    return model.activation.endswith("swiglu") and bool(_FC1.search(name))


def _halves(lazy: LazyTensor) -> list[LazyTensor]:
    rows = lazy.shape[0]
    return [lazy.row_slice(0, rows // 2), lazy.row_slice(rows // 2, rows)]


def _standard_name(name: str) -> str:
    """Respell a tensor's name as the family's table has it."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _as_lazy(name: str, saved: object, verify: VerifyStorage, stack_index: tuple[int, ...] = ()) -> LazyTensor:
    """Return a saved tensor, or its element at `stack_index` along its leading axes."""
    if not isinstance(saved, SavedTensor) or saved.dtype_name not in _DTYPES:
        raise UserError(f"{name} is no tensor in fp32, bf16 or fp16. Save the checkpoint with plain weights.")
    dtype = _DTYPES[saved.dtype_name]

    def load() -> torch.Tensor:
        verify(saved.storage)
        return map_saved_tensor(saved, dtype)[stack_index]

    return LazyTensor(saved.shape[len(stack_index) :], dtype, load)


def _read_torch_dist(iteration: AnyPath) -> dict[str, LazyTensor]:
    """Read the model's tensors of a `torch_dist` checkpoint, with one for every layer and expert."""
    verify = cache(SavedStorage.verify_checksum)
    blocks: dict[str, dict[tuple[int, ...], LazyTensor]] = defaultdict(dict)
    for key, chunks in read_chunks(iteration).items():
        if re.match(r"(embedding|decoder|output_layer|mtp)\.", key) and "_extra_state" not in key:
            for chunk in chunks:
                for block in _unstack(key, chunk, verify):
                    blocks[block.name][block.offsets] = block.values
    tensors = {name: _concat_blocks(by_offsets) for name, by_offsets in blocks.items()}
    # The halves of a gated fc1 may be stored apart, with the suffixes _w and _v.
    for name in [name.removesuffix("_w") for name in tensors if name.endswith("_w")]:
        tensors[name] = concat_rows([tensors.pop(f"{name}_w"), tensors.pop(f"{name}_v")])
    return tensors


def _unstack(key: str, chunk: StoredChunk, verify: VerifyStorage) -> Iterator[_TensorBlock]:
    """Split a chunk by layer and expert.

    Layers that are all alike are stacked along a leading axis, and experts along the next. The key then lacks their
    numbers.
    """
    template = key.replace("{", "").replace("}", "")
    template = re.sub(r"^decoder\.layers\.(?!\d)", "decoder.layers.{}.", template)
    template = re.sub(r"\.experts\.experts\.(?!\d)", ".experts.{}.", template)
    stack_axes = template.count("{}")
    saved = chunk.read()
    for stack_index in product(*map(range, chunk.sizes[:stack_axes])):
        numbers = [offset + index for offset, index in zip(chunk.offsets, stack_index, strict=False)]
        name = _standard_name(template.format(*numbers))
        yield _TensorBlock(name, chunk.offsets[stack_axes:], _as_lazy(key, saved, verify, stack_index))


def _concat_blocks(by_offsets: Mapping[tuple[int, ...], LazyTensor]) -> LazyTensor:
    """Put a vector or a matrix together from its blocks."""
    by_first_row: dict[int, list[LazyTensor]] = defaultdict(list)
    for offsets in sorted(by_offsets):
        by_first_row[offsets[0]].append(by_offsets[offsets])
    return concat_rows([concat_columns(side_by_side) for side_by_side in by_first_row.values()])


def _read_rank_files(iteration: AnyPath, model: ModelConfig) -> dict[str, LazyTensor]:
    """Read the model's tensors of a checkpoint that has a folder for every rank."""
    verify = cache(SavedStorage.verify_checksum)
    # The keys are a tensor's name, and then the tensor-parallel rank.
    shards: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    first_layer = 0
    for stage in _read_stages(iteration, model):
        for rank in stage:
            for local_name, saved in rank.tensors.items():
                name = _shift_number(local_name, "layers", first_layer)
                name = _shift_number(name, "experts", rank.first_expert)
                shards[name][rank.tensor_rank] = _as_lazy(local_name, saved, verify)
        stage_layers = {name.split(".")[2] for name in stage[0].tensors if name.startswith("decoder.layers.")}
        first_layer += len(stage_layers)
    if model.share_embeddings_and_output_weights:
        shards.pop("output_layer.weight", None)  # This is the last stage's copy of the embedding.
    return {name: _concat_shards(name, list(by_rank.values()), model) for name, by_rank in shards.items()}


def _read_stages(iteration: AnyPath, model: ModelConfig) -> list[list[_RankState]]:
    """Read the files of all ranks, and group their states by (virtual) pipeline stage, in the order of the layers."""
    args = read_arguments(iteration)
    tensor_size = args.get("tensor_model_parallel_size", 1)
    pipeline_size = args.get("pipeline_model_parallel_size", 1)
    expert_size = args.get("expert_model_parallel_size", 1)
    if model_spec(model).moe_layers and args.get("expert_tensor_parallel_size", tensor_size) != tensor_size:
        raise UserError(f"{iteration} has its own expert_tensor_parallel_size. Save it with --ckpt-format torch_dist.")
    files = rank_files(iteration)
    stages: dict[tuple[int, int], list[_RankState]] = defaultdict(list)
    for tensor_rank, pipeline_rank, expert_rank in product(
        range(tensor_size), range(pipeline_size), range(expert_size)
    ):
        folder_numbers = [tensor_rank]
        if pipeline_size > 1:
            folder_numbers.append(pipeline_rank)
        if expert_size > 1:
            folder_numbers.append(expert_rank)
        path = files.get(tuple(folder_numbers))
        if path is None:
            raise UserError(
                f"{iteration} lacks the folder of tensor rank {tensor_rank} in pipeline stage {pipeline_rank}. "
                "Copy it again."
            )
        first_expert = expert_rank * model.num_moe_experts // expert_size
        for key, state in read_torch_save(path).items():
            # A virtual pipeline has the keys model0, model1 and so on.
            if model_key := re.fullmatch(r"model(\d*)", key):
                virtual_stage = int(model_key[1] or 0)
                stages[virtual_stage, pipeline_rank].append(
                    _RankState(tensor_rank, first_expert, dict(_flatten(state)))
                )
    return [stages[position] for position in sorted(stages)]


def _shift_number(name: str, container: str, shift: int) -> str:
    """Add `shift` to the number that follows `.layers.` or `.experts.` in a tensor's name."""
    return re.sub(rf"(?<=\.{container}\.)\d+", lambda number: str(int(number[0]) + shift), name)


def _flatten(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the weights of a state dict, which may be nested, under their standard names."""
    for key, value in state.items():
        if isinstance(value, dict) and "_extra_state" not in key:
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None and not re.search(r"_extra_state|inv_freq|local_tokens_per_expert", key):
            yield _standard_name(prefix + key), value


def _concat_shards(name: str, shards: list[LazyTensor], model: ModelConfig) -> LazyTensor:
    """Put a tensor together from the shards of the tensor-parallel ranks."""
    if _is_gated_fc1(name, model):  # Every rank has a part of the gate and a part of the value.
        gates, values = zip(*map(_halves, shards), strict=True)
        return concat_rows([*gates, *values])
    if _SPLIT_BY_ROWS.search(name):
        return concat_rows(shards)
    if _SPLIT_BY_COLUMNS.search(name):
        return concat_columns(shards)
    return shards[0]
