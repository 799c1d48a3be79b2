"""Reading and writing the weights of a Hugging Face folder, which are one file, or shards and their index."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from shardwright.convert.hf_config import CONFIG
from shardwright.convert.pickles import Placeholder, SavedTensor, read_torch_save
from shardwright.convert.quantized import dequantize
from shardwright.convert.safetensors_file import DTYPES, read_safetensors, write_safetensors
from shardwright.convert.tensors import LazyTensor, dtype_name, first_few, map_saved_tensor
from shardwright.errors import UserError, refuse
from shardwright.files import read_json, write_json
from shardwright.store.url_path import AnyPath

SHARD_BYTES = 5 * 10**9
# The weights are in the files that match the first of these patterns that any file matches.
_WEIGHT_FILE_PATTERNS = (
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"pytorch_model\.bin",
    r"pytorch_model\.bin\.index\.json",
    r"model.*\.safetensors",
    r"pytorch_model.*\.bin",
    r"[^.].*\.safetensors",
)
_SHARD_NAME = re.compile(r"(?P<prefix>.*-)\d{5}(?P<suffix>-of-(?P<count>\d{5})\.\w+)")
_DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in DTYPES.values()}


def read_weights(folder: AnyPath) -> dict[str, LazyTensor]:
    """Return a folder's tensors, dequantized. Its files are checked against one another, and no data is loaded."""
    file_names = _find_weight_files(folder)
    if file_names[0].lower().endswith(".json"):
        tensors = _read_indexed_shards(folder / file_names[0])
    else:
        tensors, _ = _read_files(folder, {*file_names, *_sibling_shards(file_names[0])})
    return dequantize(tensors, folder / CONFIG)


def _find_weight_files(folder: AnyPath) -> list[str]:
    """Return the sorted names of the files that hold the weights, or the name of their index."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the one that holds the model's weights and config.json.")
    names = sorted(path.name for path in folder.iterdir())
    for pattern in _WEIGHT_FILE_PATTERNS:
        matching = [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
        if matching:
            return matching
    raise UserError(f"{folder} has no .safetensors or pytorch_model*.bin file. Give the folder that has them.")


def _sibling_shards(file_name: str) -> list[str]:
    """List all the shards that a name like model-00001-of-00003.safetensors implies, so that none goes missing."""
    shard = _SHARD_NAME.fullmatch(file_name)
    if not shard:
        return []
    return [f"{shard['prefix']}{number:05}{shard['suffix']}" for number in range(1, int(shard["count"]) + 1)]


def _read_indexed_shards(index: AnyPath) -> dict[str, LazyTensor]:
    """Read the shards that an index lists, and check that they hold what it says."""
    listed_in = read_json(index).get("weight_map")
    maps_to_names = isinstance(listed_in, dict) and all(isinstance(name, str) for name in listed_in.values())
    if not listed_in or not maps_to_names:
        raise UserError(f"{index} has no weight_map from tensors to file names. Download it again.")
    for file_name in listed_in.values():
        # Only the name is checked, because in Hugging Face's cache every file is a link that leaves the folder.
        if Path(file_name).is_absolute() or ".." in Path(file_name).parts:
            raise UserError(
                f"{index} names {file_name}, which is outside its folder. Keep the shards beside the index."
            )
    tensors, found_in = _read_files(index.parent, set(listed_in.values()))
    problems = [
        f"{name} is listed in {listed_in.get(name, 'no file')}, and found in {found_in.get(name, 'none')}"
        for name in listed_in | found_in
        if listed_in.get(name) != found_in.get(name)
    ]
    refuse(f"{index} disagrees with its shards. Download them all from one revision", first_few(problems))
    return tensors


def _read_files(folder: AnyPath, file_names: set[str]) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the tensors in these files, and the name of the file that each is in."""
    missing = [file_name for file_name in sorted(file_names) if not (folder / file_name).is_file()]
    refuse(f"{folder} lacks some of its weights. Download or copy these", first_few(missing))
    tensors: dict[str, LazyTensor] = {}
    found_in: dict[str, str] = {}
    for file_name in sorted(file_names):
        path = folder / file_name
        read_file = read_safetensors if path.suffix.lower() == ".safetensors" else _read_state_dict
        for name, lazy in read_file(path).items():
            if name in found_in:
                raise UserError(f"{name} is in both {found_in[name]} and {file_name}. Keep only one model in {folder}.")
            tensors[name] = lazy
            found_in[name] = file_name
    return tensors, found_in


def _read_state_dict(path: AnyPath) -> dict[str, LazyTensor]:
    """Return the tensors of a pytorch_model*.bin file."""
    state = read_torch_save(path)
    values = list(state.values()) if isinstance(state, dict) else [state]
    if any(isinstance(value, Placeholder) and not _is_tensor(value) for value in values):
        raise UserError(
            f"{path} holds objects other than tensors, and loading those could run code. "
            "Use the model's safetensors files, or save its state_dict() alone."
        )
    if not isinstance(state, dict) or not all(isinstance(name, str) and _is_tensor(state[name]) for name in state):
        raise UserError(f"{path} does not map names to tensors. Save the model's state_dict() alone.")
    tensors = {}
    for name, saved in state.items():
        if not isinstance(saved, SavedTensor) or saved.dtype_name not in _DTYPES_BY_NAME:
            raise UserError(f"{name} in {path} is quantized, sparse or without data. Use the plain weights.")
        dtype = _DTYPES_BY_NAME[saved.dtype_name]
        tensors[name] = LazyTensor(saved.shape, dtype, partial(map_saved_tensor, saved, dtype))
    return tensors


def _is_tensor(value: object) -> bool:
    """Tell whether a value of a pickle is a tensor. A special one is the placeholder of a `_rebuild_*` function."""
    return isinstance(value, SavedTensor) or type(value).__name__.startswith("_rebuild_")


def write_weights(
    folder: AnyPath, tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None = None, shard_bytes: int = SHARD_BYTES
) -> None:
    """Write model.safetensors, or shards and their index. A tensor above `shard_bytes` gets a shard of its own."""
    shards = _split_into_shards(tensors, dtype, shard_bytes)
    folder.mkdir(exist_ok=True)
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / file_name, shard, dtype)
        weight_map |= dict.fromkeys(shard, file_name)
    metadata = {"total_size": sum(lazy.nbytes(dtype) for lazy in tensors.values())}
    write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def _split_into_shards(
    tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None, shard_bytes: int
) -> list[dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = [{}]
    free_bytes = shard_bytes
    for name, lazy in tensors.items():
        if shards[-1] and lazy.nbytes(dtype) > free_bytes:
            shards.append({})
            free_bytes = shard_bytes
        shards[-1][name] = lazy
        free_bytes -= lazy.nbytes(dtype)
    return shards
