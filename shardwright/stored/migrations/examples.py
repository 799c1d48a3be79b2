"""Fine-tuning runs that began with the first rendering of conversations go on with its cached examples.

That rendering gave some records other tokens, so such a run keeps its batches only with those cache entries. Their
names include no rendering number, and their indexes do not list the hashes of the training examples.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardwright.conf.stages import stages_of
from shardwright.data.examples import ExampleCache
from shardwright.data.inputs import InputFile
from shardwright.data.packing import INDEX
from shardwright.stored.checkpoint import Checkpoint


def first_rendering_entry(
    cache: ExampleCache,
    files: Sequence[InputFile],
    val_fraction: float,
    continued: Checkpoint | None,
    data_path: str | list[str],
) -> Path | None:
    """Return the cache entry of the first rendering that the `continued` run needs for `files`, if there is one."""
    if continued is None:
        return None
    folder = cache.entry(files, val_fraction)
    is_in_use = any(source.location == str(folder) for source in [*continued.known, *continued.validation])
    if (folder / INDEX).exists() and (is_in_use or _was_planned_with_first_rendering(data_path, continued)):
        return folder
    return None


def _was_planned_with_first_rendering(data_path: str | list[str], continued: Checkpoint) -> bool:
    """Tell whether a stage of a run that began with the first rendering reads `data_path`.

    The start of that run has cached the examples of all its stages, also of those that have not begun.
    """
    is_in_a_stage = any(stage["data"]["path"] == data_path for stage in stages_of(continued.config))
    return is_in_a_stage and any(_is_of_first_rendering(Path(source.location)) for source in continued.known)


def _is_of_first_rendering(folder: Path) -> bool:
    if not (folder / INDEX).exists():
        return False
    with np.load(folder / INDEX) as index:
        return "trained_keys" not in index
