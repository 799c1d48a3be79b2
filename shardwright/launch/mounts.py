"""The folders that a job in a container must be given."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config, as_list
from shardwright.conf.stages import in_stages
from shardwright.data.cache import default_cache
from shardwright.errors import UserError


def cache_folder(config: Config) -> Path:
    return Path(config.data.cache_dir) if config.data.cache_dir else default_cache()


def container_mounts(config: Config, launcher: LauncherConfig, run: Path) -> list[str]:
    """Pyxis's `HOST:INSIDE` entries: the folders that the job uses, each at its own path, and then the user's."""
    own = launcher.mounts or []
    covered = [Path(mount.split(":")[:2][-1]) for mount in own]
    # A finished stage's corpus may be gone, and Pyxis would fail for it. A dry run may be on another machine.
    read = [folder for folder in _folders_read(config) if launcher.dry_run or folder.exists()]
    folders = [Path.cwd(), run, cache_folder(config), *read]
    mounts = []
    # A link leads nowhere in the container unless its target is there too.
    for folder in sorted({*folders, *(folder.resolve() for folder in folders)}):
        if any(folder.is_relative_to(other) for other in covered):
            continue
        if re.search("[,:]", str(folder)):
            raise UserError(f"Pyxis cannot mount {folder}, whose name has a comma or a colon. Rename it.")
        covered.append(folder)
        mounts.append(f"{folder}:{folder}")
    return [*mounts, *own]


def _folders_read(config: Config) -> Iterator[Path]:
    data, retrieval = config.data, config.retrieval
    names = [path for stage in in_stages(config) for path in as_list(stage.data.path)]
    names += [*as_list(data.val_path), *as_list(config.eval.tasks), *as_list(retrieval.path)]
    models = [*as_list(data.tokenizer), *as_list(config.init_from), *as_list(retrieval.embedder)]
    for name in [*names, *models, *as_list(config.resume_from)]:
        if name.startswith("/"):  # and so is neither a URL nor a Hugging Face name
            folder = _folder_of(Path(name))
            yield folder
            yield from (_folder_of(entry.resolve()) for entry in folder.glob("*") if _is_read_link(entry, name))
    hub = Path(os.environ.get("HF_HOME") or default_cache().with_name("huggingface"))
    if hub.exists() and any(not name.startswith("/") for name in models):
        yield hub


def _is_read_link(entry: Path, name: str) -> bool:
    """Whether `entry` is a link in the folder `name`, or among the files that it stands for."""
    return str(entry).startswith(re.split(r"[*?\[{]", name)[0]) and entry.is_symlink() and entry.exists()


def _folder_of(path: Path) -> Path:
    """The folder that holds all that a path stands for: a file, a .bin/.idx pair, a glob or a brace range."""
    while not path.exists() and re.search(r"[*?\[{]", str(path)):
        path = path.parent
    is_file = path.is_file() or Path(f"{path}.idx").exists()
    return path.parent if is_file and path.parent != Path("/") else path
