"""Where the parts of a Megatron-LM checkpoint lie, and the arguments that it stores. No torch here."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.convert.pickles import Inert, read_pickled, read_saved
from shardwright.errors import UserError
from shardwright.files import read_json

TRACKER, RELEASE, COMMON = "latest_checkpointed_iteration.txt", "release", "common.pt"
BACKENDS, INDEX, RANK_FILE = "metadata.json", ".metadata", "model_optim_rng.pt"
_COMMON_OBJECT = "common_state/shard_0_1"  # where later releases keep what was in common.pt


class Chunk(NamedTuple):
    """Of `torch_dist`: a part of a tensor, or an object, and the bytes that hold it."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    path: Path
    start: int
    length: int


def is_megatron(folder: Path) -> bool:
    """The folder of `--save`, or one of its iterations."""
    is_distributed = (folder / BACKENDS).is_file() and (folder / INDEX).is_file()
    return (folder / TRACKER).is_file() or is_distributed or bool(rank_files(folder))


def iteration_of(folder: Path) -> Path:
    if not (tracker := folder / TRACKER).is_file():
        return folder
    text = tracker.read_text("utf-8-sig", "replace").strip()
    path = folder / (f"iter_{int(text):07}" if text.isdecimal() else RELEASE)
    if not (text.isdecimal() or text == RELEASE) or not path.is_dir():
        raise UserError(f"{tracker} says {text[:40]!r}, and that iteration is not there. Give the folder of another.")
    return path


def rank_files(iteration: Path) -> dict[tuple[int, ...], Path]:
    """By the numbers in their folders' names: the tensor rank, then the pipeline and expert ranks of sizes above 1."""
    folders = [path for path in iteration.glob("mp_rank_*") if re.fullmatch(r"mp_rank(_\d+)+", path.name)]
    return {tuple(map(int, path.name.split("_")[2:])): path / RANK_FILE for path in sorted(folders)}


def read_chunks(iteration: Path) -> dict[str, list[Chunk]]:
    if (backend := read_json(iteration / BACKENDS).get("sharded_backend")) != "torch_dist":
        raise UserError(f"{iteration} is in the format {backend}. Save it with --ckpt-format torch_dist.")
    try:
        index, chunks = read_pickled(iteration / INDEX).state, {}
        places = {
            (key.state["fqn"], key.state.get("offset") or ()): place.state
            for key, place in index["storage_data"].items()
        }
        for name, stored in index["state_dict_metadata"].items():
            parts = [(each.state["offsets"], each.state["sizes"]) for each in (stored.state or {}).get("chunks", ())]
            chunks[name] = [_chunk(iteration, *part, places[name, part[0]]) for part in parts or [((), ())]]
    except (AttributeError, KeyError, TypeError):
        raise UserError(f"{iteration / INDEX} is no index of a checkpoint. Copy it again.") from None
    return chunks


def _chunk(iteration: Path, offsets: tuple[int, ...], sizes: tuple[int, ...], place: dict[str, Any]) -> Chunk:
    return Chunk(offsets, sizes, iteration / Path(place["relative_path"]).name, place["offset"], place["length"])


def read_arguments(iteration: Path) -> dict[str, Any]:
    """The `args` of its training run."""
    chunks = {} if (ranks := rank_files(iteration)) else read_chunks(iteration)
    if ranks or (iteration / COMMON).is_file():
        common = read_saved(ranks[min(ranks)] if ranks else iteration / COMMON)
    else:
        common = read_saved(*chunks[_COMMON_OBJECT][0][2:])[0] if _COMMON_OBJECT in chunks else None
    args = common.get("args") if isinstance(common, dict) else None
    if not (isinstance(args, Inert) and isinstance(args.state, dict)):
        raise UserError(
            f"{iteration} stores no args, which tell what model it is. Megatron-LM's training stores them. A "
            "checkpoint of NeMo or Megatron Bridge comes in by way of Hugging Face: export it with their tools first."
        )
    if common.get("checkpoint_version") not in (2.0, 3.0):
        version = common.get("checkpoint_version")
        raise UserError(f"{iteration} has the checkpoint_version {version}. Load and save it in a later Megatron-LM.")
    found = {key: value for key, value in args.state.items() if _is_plain(value)}
    if words := chunks.get("embedding.word_embeddings.weight"):  # which may have fewer rows: their loader pads it
        found["padded_vocab_size"] = max(chunk.offsets[0] + chunk.sizes[0] for chunk in words)
    return found


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)
