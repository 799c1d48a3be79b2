"""Finding the parts of a Megatron-LM checkpoint, and reading the arguments that it stores.

This module does not import torch.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.convert.pickles import Placeholder, read_pickle, read_torch_save
from shardwright.errors import UserError
from shardwright.files import read_json
from shardwright.store.url_path import AnyPath, sorted_by_name

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # A checkpoint of weights has this folder instead of an iteration's.
COMMON = "common.pt"
BACKENDS = "metadata.json"
INDEX = ".metadata"
_RANK_FILE = "model_optim_rng.pt"
_COMMON_OBJECT = "common_state/shard_0_1"  # Later releases keep here what was in common.pt.


class StoredChunk(NamedTuple):
    """A part of a tensor in a `torch_dist` checkpoint, or an object, and the bytes that hold it."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    path: AnyPath
    start: int
    length: int

    def read(self) -> Any:
        return read_torch_save(self.path, self.start, self.length)


def is_megatron(folder: AnyPath) -> bool:
    """Tell whether a folder is Megatron-LM's `--save` folder, or one of the iterations in it."""
    is_distributed = (folder / BACKENDS).is_file() and (folder / INDEX).is_file()
    return (folder / TRACKER).is_file() or is_distributed or bool(rank_files(folder))


def iteration_folder(folder: AnyPath) -> AnyPath:
    """Return the latest iteration of a `--save` folder, or `folder` itself if it is an iteration's."""
    tracker = folder / TRACKER
    if not tracker.is_file():
        return folder
    latest = tracker.read_bytes().decode("utf-8-sig", "replace").strip()
    path = folder / (f"iter_{int(latest):07}" if latest.isdecimal() else RELEASE)
    if not (latest.isdecimal() or latest == RELEASE) or not path.is_dir():
        raise UserError(f"{tracker} says {latest[:40]!r}, and that iteration is not there. Give the folder of another.")
    return path


def rank_files(iteration: AnyPath) -> dict[tuple[int, ...], AnyPath]:
    """Return the files of a checkpoint that has a folder for every rank, by the numbers in the folders' names.

    The numbers are the tensor rank, and then the pipeline rank and the expert rank, each only if its size is above 1.
    """
    files = {}
    for folder in sorted_by_name(iteration.glob("mp_rank_*")):
        if re.fullmatch(r"mp_rank(_\d+)+", folder.name):
            ranks = tuple(map(int, folder.name.removeprefix("mp_rank_").split("_")))
            files[ranks] = folder / _RANK_FILE
    return files


def read_chunks(iteration: AnyPath) -> dict[str, list[StoredChunk]]:
    """Read the index of a `torch_dist` checkpoint, and return the chunks of every tensor and object."""
    backend = read_json(iteration / BACKENDS).get("sharded_backend")
    if backend != "torch_dist":
        raise UserError(f"{iteration} is in the format {backend}. Save it with --ckpt-format torch_dist.")
    try:
        return _chunks_in_index(read_pickle(iteration / INDEX).state, iteration)
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"{iteration / INDEX} is no index of a checkpoint. Copy it again.") from None


def _chunks_in_index(index: dict[str, Any], iteration: AnyPath) -> dict[str, list[StoredChunk]]:
    """List the chunks in the fields of a `dcp.Metadata`, whose nested objects are placeholders."""
    locations = {
        (key.state["fqn"], key.state.get("offset") or ()): location.state
        for key, location in index["storage_data"].items()
    }

    def locate(name: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> StoredChunk:
        location = locations[name, offsets]
        path = iteration / Path(location["relative_path"]).name
        return StoredChunk(offsets, sizes, path, location["offset"], location["length"])

    chunks = {}
    for name, metadata in index["state_dict_metadata"].items():
        tensor_chunks = (metadata.state or {}).get("chunks")
        if tensor_chunks:
            chunks[name] = [locate(name, chunk.state["offsets"], chunk.state["sizes"]) for chunk in tensor_chunks]
        else:
            chunks[name] = [locate(name, offsets=(), sizes=())]
    return chunks


def read_arguments(iteration: AnyPath) -> dict[str, Any]:
    """Return the `args` of the run that saved a checkpoint, as far as they are numbers, strings or lists of those."""
    files = rank_files(iteration)
    chunks = {} if files else read_chunks(iteration)
    if files:
        common_state = read_torch_save(files[min(files)])
    elif (iteration / COMMON).is_file():
        common_state = read_torch_save(iteration / COMMON)
    elif _COMMON_OBJECT in chunks:
        common_state = chunks[_COMMON_OBJECT][0].read()[0]  # An object is stored in a list.
    else:
        common_state = None
    namespace = common_state.get("args") if isinstance(common_state, dict) else None
    if not (isinstance(namespace, Placeholder) and isinstance(namespace.state, dict)):
        raise UserError(
            f"{iteration} stores no args, which tell what model it is. Megatron-LM's training stores them. A "
            "checkpoint of NeMo or Megatron Bridge comes in by way of Hugging Face: export it with their tools first."
        )
    version = common_state.get("checkpoint_version")
    if version not in (2.0, 3.0):
        raise UserError(f"{iteration} has the checkpoint_version {version}. Load and save it in a later Megatron-LM.")
    args = {key: value for key, value in namespace.state.items() if _is_plain(value)}
    # The stored embedding may have fewer rows than the args say, because Megatron-LM pads it when loading.
    if embedding_chunks := chunks.get("embedding.word_embeddings.weight"):
        args["padded_vocab_size"] = max(chunk.offsets[0] + chunk.sizes[0] for chunk in embedding_chunks)
    return args


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)
