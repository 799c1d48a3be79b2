"""A Megatron-LM checkpoint's tensors, whole and under our names, from `torch_dist` or from `mp_rank_*` folders."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.megatron.family import MEGATRON
from shardwright.convert.megatron.folder import Chunk, rank_files, read_arguments, read_chunks
from shardwright.convert.pickles import SavedTensor, Storage, read_saved
from shardwright.convert.rearrange import from_family
from shardwright.convert.tensors import Lazy, joined_columns, joined_rows
from shardwright.errors import UserError

Check = Callable[[Storage], None]  # which reads a storage for its checksum, once
_DTYPES = {"FloatStorage": torch.float32, "BFloat16Storage": torch.bfloat16, "HalfStorage": torch.float16}
# From the names of Transformer Engine's layers, of its grouped experts, and of the models before megatron-core.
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
_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")
_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight$")


def read_megatron(iteration: Path, model: ModelConfig) -> dict[str, Lazy]:
    theirs = _read_ranks(iteration, model) if rank_files(iteration) else _read_distributed(iteration)
    return from_family(with_halves_swapped(theirs, model), model, MEGATRON, iteration, "args")


def with_halves_swapped(tensors: Mapping[str, Lazy], model: ModelConfig) -> dict[str, Lazy]:
    """Their gated fc1 has the gate first, and ours the value."""
    return {
        name: joined_rows(_halves(lazy)[::-1]) if _is_gated(name, model) else lazy for name, lazy in tensors.items()
    }


def _is_gated(name: str, model: ModelConfig) -> bool:
    return model.activation.endswith("swiglu") and bool(_FC1.search(name))


def _halves(lazy: Lazy) -> list[Lazy]:
    return [lazy.part(0, lazy.shape[0] // 2), lazy.part(lazy.shape[0] // 2, lazy.shape[0])]


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _lazy(name: str, saved: object, check: Check, place: tuple[int, ...] = ()) -> Lazy:
    """The tensor, or what lies at `place` along its first axes."""
    if not isinstance(saved, SavedTensor) or saved.storage.kind not in _DTYPES:
        raise UserError(f"{name} is no tensor in fp32, bf16 or fp16. Save the checkpoint with plain weights.")

    def load() -> torch.Tensor:
        check(saved.storage)
        return torch.frombuffer(saved.storage.mapped(), dtype=dtype)[saved.offset :].as_strided(
            saved.shape, saved.stride
        )[place]

    dtype = _DTYPES[saved.storage.kind]
    return Lazy(tuple(saved.shape[len(place) :]), dtype, load)


def _read_distributed(iteration: Path) -> dict[str, Lazy]:
    """Layers that are all alike are stacked along a first axis, and experts along the next."""
    bands: dict[str, dict[int, dict[tuple[int, ...], Lazy]]] = defaultdict(lambda: defaultdict(dict))
    check = cache(Storage.check)
    for key, chunks in read_chunks(iteration).items():
        if re.match(r"(embedding|decoder|output_layer|mtp)\.", key) and "_extra_state" not in key:
            for chunk in chunks:
                for name, (row, *column), lazy in _unstacked(key, chunk, check):
                    bands[_renamed(name)][row][tuple(column)] = lazy
    tensors = {
        name: joined_rows([joined_columns([band[at] for at in sorted(band)]) for _, band in sorted(rows.items())])
        for name, rows in bands.items()
    }
    for name in [name.removesuffix("_w") for name in tensors if name.endswith("_w")]:  # the halves of a gated fc1
        tensors[name] = joined_rows([tensors.pop(f"{name}_{half}") for half in "wv"])
    return tensors


def _unstacked(key: str, chunk: Chunk, check: Check) -> Iterator[tuple[str, tuple[int, ...], Lazy]]:
    template = re.sub(r"^decoder\.layers\.(?!\d)", "decoder.layers.{}.", key.replace("{", "").replace("}", ""))
    template = re.sub(r"\.experts\.experts\.(?!\d)", ".experts.{}.", template)
    axes, saved = template.count("{}"), read_saved(*chunk[2:])
    for place in product(*map(range, chunk.sizes[:axes])):
        numbers = (first + step for first, step in zip(chunk.offsets, place, strict=False))
        yield template.format(*numbers), chunk.offsets[axes:], _lazy(key, saved, check, place)


def _read_ranks(iteration: Path, model: ModelConfig) -> dict[str, Lazy]:
    """Each file numbers its layers and its experts from 0."""
    args, files, check = read_arguments(iteration), rank_files(iteration), cache(Storage.check)
    tensor, pipeline, expert = (args.get(f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline", "expert"))
    if model.moe_layers and args.get("expert_tensor_parallel_size", tensor) != tensor:
        raise UserError(f"{iteration} has its own expert_tensor_parallel_size. Save it with --ckpt-format torch_dist.")
    stages: dict[tuple[int, int], list[tuple[int, int, dict[str, Any]]]] = defaultdict(list)
    for t, p, e in product(range(tensor), range(pipeline), range(expert)):
        numbers = (t, *[p] * (pipeline > 1), *[e] * (expert > 1))
        if numbers not in files:
            raise UserError(f"{iteration} lacks the folder of tensor rank {t} in pipeline stage {p}. Copy it again.")
        for key, state in read_saved(files[numbers]).items():
            if chunk := re.fullmatch(r"model(\d*)", key):
                stages[int(chunk[1] or 0), p].append((t, e, dict(_flat(state))))
    parts: dict[str, dict[int, Lazy]] = defaultdict(dict)
    first_layer = 0
    for _, ranks in sorted(stages.items()):
        for t, e, state in ranks:
            for name, saved in state.items():
                whole = _counted_from(
                    _counted_from(name, "layers", first_layer), "experts", e * model.num_moe_experts // expert
                )
                parts[whole][t] = _lazy(name, saved, check)
        first_layer += len({name.split(".")[2] for name in ranks[0][2] if name.startswith("decoder.layers.")})
    if model.share_embeddings_and_output_weights:
        parts.pop("output_layer.weight", None)  # the last stage's copy
    return {name: _joined(name, list(each.values()), model) for name, each in parts.items()}


def _counted_from(name: str, what: str, first: int) -> str:
    return re.sub(rf"(?<=\.{what}\.)\d+", lambda number: str(first + int(number[0])), name)


def _flat(state: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, dict) and "_extra_state" not in key:
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None and not re.search(r"_extra_state|inv_freq|local_tokens_per_expert", key):
            yield _renamed(prefix + key), value


def _joined(name: str, parts: list[Lazy], model: ModelConfig) -> Lazy:
    if _is_gated(name, model):  # each rank has a part of both halves
        return joined_rows([half for halves in zip(*map(_halves, parts), strict=True) for half in halves])
    if _BY_ROWS.search(name):
        return joined_rows(parts)
    return joined_columns(parts) if _BY_COLUMNS.search(name) else parts[0]
