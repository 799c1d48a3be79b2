"""Where a conversion may write, and what --overwrite may remove."""

from pathlib import Path

from shardwright.convert.hf_config import CONFIG
from shardwright.convert.megatron.folder import INDEX, RELEASE, TRACKER
from shardwright.errors import UserError
from shardwright.files import read_json
from shardwright.stored.checkpoint import DESCRIPTION


def check_destination(path: Path, is_folder: bool, overwrite: bool) -> None:
    if not path.exists():
        return
    if path.is_dir() != is_folder:
        found, wanted = ("file", "folder") if is_folder else ("folder", "file")
        raise UserError(f"{path} is a {found}, and this format is a {wanted}. Choose another name.")
    if not overwrite and (not is_folder or any(path.iterdir())):
        raise UserError(f"{path} exists already. Choose another name, or replace it with --overwrite.")


def check_replaceable(destination: Path, source: Path) -> None:
    """Only what a conversion could make again may go."""
    path = destination.resolve()
    if any(each.resolve().is_relative_to(path) for each in (source, *source.iterdir()) if not _is_export(each)):
        raise UserError(f"replacing {destination} would remove the source, or a part of it. Choose another name.")
    if Path.cwd().is_relative_to(path):
        raise UserError(f"replacing {destination} would remove the current folder. Choose another name.")
    if path.is_file() and not _is_export(path):
        raise UserError(
            f"--overwrite replaces only a GGUF or .ckpt file, and {destination} is not one. Choose another."
        )
    names = {each.name for each in path.iterdir()} if path.is_dir() else set()
    if not names:
        return
    is_megatrons = TRACKER in names and (path / RELEASE / INDEX).is_file() and not any(path.glob("iter_*"))
    if not ("tokenizer.json" in names and (names & {CONFIG, DESCRIPTION} if TRACKER not in names else is_megatrons)):
        raise UserError(f"--overwrite replaces only a model's folder, and {destination} is not one. Choose another.")
    if git := next(path.rglob(".git"), None):
        raise UserError(f"replacing {destination} would remove {git}. Convert to a new folder, and copy the files in.")
    for file in path.rglob(DESCRIPTION):
        if read_json(file).get("has_optimizer", True):
            raise UserError(f"{file.parent} is a training checkpoint, with optimizer state. Choose another name.")


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix in (".gguf", ".ckpt") or file.read(4) == b"GGUF"
