"""Checking where a conversion may write, and what --overwrite may remove."""

from pathlib import Path

from shardwright.convert.hf_config import CONFIG
from shardwright.convert.megatron.folder import INDEX, RELEASE, TRACKER
from shardwright.convert.pinned import folders_read_for
from shardwright.convert.publish import is_occupied
from shardwright.convert.to_peft import ADAPTER_CONFIG
from shardwright.errors import UserError
from shardwright.files import read_json
from shardwright.store.url_path import AnyPath, is_within
from shardwright.stored.checkpoint import DESCRIPTION


def check_destination(path: AnyPath, is_folder: bool, overwrite: bool) -> None:
    """Refuse a destination that is taken, or that is a file where the format needs a folder or the reverse."""
    if not path.exists():
        return
    if path.is_dir() != is_folder:
        actual, required = ("file", "folder") if is_folder else ("folder", "file")
        raise UserError(f"{path} is a {actual}, and this format is a {required}. Choose another name.")
    if not overwrite and is_occupied(path):
        raise UserError(f"{path} exists already. Choose another name, or replace it with --overwrite.")


def check_replaceable(destination: AnyPath, source: AnyPath) -> None:
    """Refuse to overwrite anything that a conversion could not make again."""
    path = destination.resolve()
    folders = folders_read_for(source)
    source_parts = [part for folder in folders for part in (folder, *folder.iterdir()) if not _is_exported_file(part)]
    if any(is_within(part.resolve(), path) for part in source_parts):
        raise UserError(f"replacing {destination} would remove the source, or a part of it. Choose another name.")
    if is_within(Path.cwd(), path):
        raise UserError(f"replacing {destination} would remove the current folder. Choose another name.")
    if path.is_file() and not _is_exported_file(path):
        raise UserError(
            f"--overwrite replaces only a GGUF or .ckpt file, and {destination} is not one. Choose another."
        )
    if not path.is_dir() or not is_occupied(path):
        return
    if not _is_exported_folder(path):
        raise UserError(f"--overwrite replaces only a model's folder, and {destination} is not one. Choose another.")
    if git := next(iter(path.rglob(".git")), None):
        raise UserError(f"replacing {destination} would remove {git}. Convert to a new folder, and copy the files in.")
    for description in path.rglob(DESCRIPTION):
        if read_json(description).get("has_optimizer", True):
            raise UserError(
                f"{description.parent} is a training checkpoint, with optimizer state. Choose another name."
            )


def _is_exported_file(path: AnyPath) -> bool:
    """Tell whether `path` is a GGUF or a MindSpore file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix in (".gguf", ".ckpt") or file.read(4) == b"GGUF"


def _is_exported_folder(folder: AnyPath) -> bool:
    """Tell whether a folder looks like an export to Hugging Face, to PEFT, to Megatron-LM or to our own format."""
    names = {path.name for path in folder.iterdir()}
    if "tokenizer.json" not in names:
        return False
    if TRACKER in names:
        return (folder / RELEASE / INDEX).is_file() and not any(folder.glob("iter_*"))
    return bool(names & {CONFIG, DESCRIPTION, ADAPTER_CONFIG})
