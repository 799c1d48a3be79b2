"""The weights of a Hugging Face folder: which files hold them, and the index of those."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch

from shardwright.convert.hf_config import CONFIG
from shardwright.convert.quantized import dequantized
from shardwright.convert.safetensors_file import read_safetensors, write_safetensors
from shardwright.convert.tensors import Lazy, first_few
from shardwright.convert.torch_pickle import read_pickle
from shardwright.errors import UserError, refuse
from shardwright.files import read_json, refuse_pointer_at, write_json

SHARD_BYTES = 5 * 10**9
# The first of these that any file matches says where the weights are.
_LAYOUTS = (
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"pytorch_model\.bin",
    r"pytorch_model\.bin\.index\.json",
    r"model.*\.safetensors",
    r"pytorch_model.*\.bin",
    r"[^.].*\.safetensors",
)


def read_weights(folder: Path) -> dict[str, Lazy]:
    """Check the files against each other, and load no data."""
    return dequantized(_as_stored(folder), folder / CONFIG)


def _as_stored(folder: Path) -> dict[str, Lazy]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the one that holds the model's weights and config.json.")
    names = sorted(path.name for path in folder.iterdir())
    for layout in _LAYOUTS:
        if found := [name for name in names if re.fullmatch(layout, name, re.IGNORECASE)]:
            break
    else:
        raise UserError(f"{folder} has no .safetensors or pytorch_model*.bin file. Give the folder that has them.")
    if found[0].lower().endswith(".json"):
        return _read_indexed(folder / found[0])
    if numbered := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.\w+)", found[0]):
        found += [f"{numbered[1]}{number:05}{numbered[2]}" for number in range(1, int(numbered[3]) + 1)]
    return _read_files(folder, set(found))[0]


def _read_indexed(index: Path) -> dict[str, Lazy]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed or not all(isinstance(file, str) for file in listed.values()):
        raise UserError(f"{index} has no weight_map from tensors to file names. Download it again.")
    for file in listed.values():
        # By the name alone: in Hugging Face's cache, each file is a link that leaves the folder.
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise UserError(f"{index} names {file}, which is outside its folder. Keep the shards beside the index.")
    tensors, homes = _read_files(index.parent, set(listed.values()))
    problems = [
        f"{name} is listed in {listed.get(name, 'no file')}, and found in {homes.get(name, 'none')}"
        for name in listed | homes
        if listed.get(name) != homes.get(name)
    ]
    refuse(f"{index} disagrees with its shards. Download them all from one revision", first_few(problems))
    return tensors


def _read_files(folder: Path, files: set[str]) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors, and the file of each."""
    missing = [file for file in sorted(files) if not (folder / file).is_file()]
    refuse(f"{folder} lacks some of its weights. Download or copy these", first_few(missing))
    tensors: dict[str, Lazy] = {}
    homes: dict[str, str] = {}
    for file in sorted(files):
        path = folder / file
        refuse_pointer_at(path)
        for name, lazy in (read_safetensors if path.suffix.lower() == ".safetensors" else read_pickle)(path).items():
            if name in homes:
                raise UserError(f"{name} is in both {homes[name]} and {file}. Keep only one model in {folder}.")
            tensors[name], homes[name] = lazy, file
    return tensors, homes


def write_weights(
    folder: Path, tensors: Mapping[str, Lazy], dtype: torch.dtype | None = None, shard_bytes: int = SHARD_BYTES
) -> None:
    """Write model.safetensors, or shards and their index. A tensor above `shard_bytes` gets a shard of its own."""
    shards: list[dict[str, Lazy]] = [{}]
    room = shard_bytes
    for name, lazy in tensors.items():
        if shards[-1] and lazy.size(dtype) > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = lazy
        room -= lazy.size(dtype)
    folder.mkdir(exist_ok=True)
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / file, shard, dtype)
        homes |= dict.fromkeys(shard, file)
    total = sum(lazy.size(dtype) for lazy in tensors.values())
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": homes})
