"""The folders that a job in a container must be given."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config, as_list
from shardwright.conf.stages import expand_stages
from shardwright.data.tasks.entries import TaskEntry
from shardwright.errors import UserError
from shardwright.files import default_cache

_WILDCARD = re.compile(r"[*?\[{]")  # A glob or a brace range begins with one of these characters.


def cache_folder(config: Config) -> Path:
    return Path(config.data.cache_dir) if config.data.cache_dir else default_cache()


def container_mounts(config: Config, launcher: LauncherConfig, run: Path) -> list[str]:
    """Return Pyxis's `HOST:INSIDE` entries: the folders that the job uses, each at its own path, then the user's."""
    user_mounts = launcher.mounts or []
    mounted = [_path_inside(mount) for mount in user_mounts]
    # A finished stage's corpus may be gone, and Pyxis would fail for it. A dry run may be on another machine.
    inputs = [folder for folder in _input_folders(config) if launcher.dry_run or folder.exists()]
    folders = [Path.cwd(), run, cache_folder(config), *inputs]
    mounts = []
    # A link leads nowhere in the container unless its target is there too.
    for folder in sorted({*folders, *(folder.resolve() for folder in folders)}):
        if any(folder.is_relative_to(parent) for parent in mounted):
            continue
        if re.search("[,:]", str(folder)):
            raise UserError(f"Pyxis cannot mount {folder}, whose name has a comma or a colon. Rename it.")
        mounted.append(folder)
        mounts.append(f"{folder}:{folder}")
    return [*mounts, *user_mounts]


def _path_inside(mount: str) -> Path:
    """Return where a mount `HOST[:INSIDE[:FLAGS]]` appears in the container."""
    host, *rest = mount.split(":")
    return Path(rest[0] if rest else host)


def local_inputs(config: Config) -> list[str]:
    """Return the paths on disk of all data and models that the config names."""
    names = [path for stage_config in expand_stages(config) for path in as_list(stage_config.data.path)]
    names += [*as_list(config.data.val_path), *as_list(config.retrieval.path)]
    names += [TaskEntry.parse(entry).source for entry in as_list(config.eval.tasks)]
    names += [*_model_names(config), *as_list(config.resume_from), *(pinned.path for pinned in config.pinned_weights)]
    # Anything else is a URL or a Hugging Face name.
    return [name for name in dict.fromkeys(names) if name.startswith("/")]


def _model_names(config: Config) -> list[str]:
    names = [*as_list(config.data.tokenizer), *as_list(config.init_from), *as_list(config.retrieval.embedder)]
    return [*names, *(pinned.source for pinned in config.pinned_weights)]


def _input_folders(config: Config) -> Iterator[Path]:
    """Yield the local folders of all data and models that the config names."""
    for name in local_inputs(config):
        folder = _folder_of(Path(name))
        yield folder
        yield from (_folder_of(child.resolve()) for child in folder.glob("*") if _is_input_link(child, name))
    hub_cache = Path(os.environ.get("HF_HOME") or default_cache().with_name("huggingface"))
    if hub_cache.exists() and any(not name.startswith("/") for name in _model_names(config)):
        yield hub_cache


def _is_input_link(path: Path, name: str) -> bool:
    """Tell whether `path` is a symbolic link in the folder `name`, or among the files that `name` stands for."""
    literal_prefix = _WILDCARD.split(name)[0]
    return str(path).startswith(literal_prefix) and path.is_symlink() and path.exists()


def _folder_of(path: Path) -> Path:
    """Return the folder that holds all that a path stands for: a file, a .bin/.idx pair, a glob or a brace range."""
    while not path.exists() and _WILDCARD.search(str(path)):
        path = path.parent
    is_file = path.is_file() or Path(f"{path}.idx").exists()
    return path.parent if is_file and path.parent != Path("/") else path
