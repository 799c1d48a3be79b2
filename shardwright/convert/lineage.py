"""Recording what a model was trained on and which models it descends from, in values that are safe to publish.

This module does not import torch.
"""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from shardwright.conf.schema import as_list
from shardwright.conf.stages import stage_ends
from shardwright.convert.find import checkpoint_extras
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import FOLDER, Checkpoint
from shardwright.stored.extras import Extras
from shardwright.stored.migrations.exports import stored_parent
from shardwright.urls import is_url

_DEFAULT_DATA = "the source of Python's standard library"


def public_name(location: str) -> str:
    """Name a path or URL without the machine's folders, and without the credentials that a URL may hold."""
    if is_url(location):
        return _last_part(location)
    return PurePosixPath(location).name if location.startswith("/") else location


def _last_part(location: str) -> str:
    """Return the end of a path or URL, which holds neither a login nor a query."""
    return PurePosixPath(location.partition("?")[0].rpartition("@")[2]).name


def run_folder_of(checkpoint: Checkpoint) -> AnyPath | None:
    """Return the folder of the checkpoint's run, or None if the checkpoint does not lie in one."""
    return checkpoint.path.parent.parent if checkpoint.path.parent.name == FOLDER else None


def inherited_extras(checkpoint: Checkpoint | None, is_resumed: bool) -> Extras:
    """Return the extras of a run that starts from `checkpoint`.

    A run that `is_resumed` keeps them as they are. Any other takes only the weights, and has the checkpoint as parent.
    """
    if checkpoint is None:
        return Extras()
    extras = checkpoint_extras(checkpoint)
    if is_resumed:
        return extras
    return replace(extras, parents=[history_of(checkpoint)], is_average=False)


def history_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Describe a checkpoint as an entry of `Extras.parents`, with its own parents nested in it."""
    name = (run_folder_of(checkpoint) or checkpoint.path).name
    extras = checkpoint.extras
    if extras.is_average:
        return {"name": name, "average_of": extras.parents}
    history: dict[str, Any]
    if not checkpoint.counters.step:
        history = {"name": extras.base_model or name}
        if extras.revision:
            history["revision"] = extras.revision
        return history
    history = {
        "name": name,
        "recipe": checkpoint.config.recipe,
        "steps": checkpoint.counters.step,
        "tokens": checkpoint.counters.tokens,
        "data": trained_sources(checkpoint),
    }
    if parent := parent_of(checkpoint):
        history["started_from"] = parent
    return history


def parent_of(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the history of the model whose weights the checkpoint's run began with, if there is one."""
    return stored_parent(checkpoint, public_name)


def begun_stages(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Return the settings of the stages that have begun, each with the steps done so far. Without `stages`, none."""
    config = checkpoint.config
    stages = []
    for stage, steps_before in zip(config.stages or [], [0, *stage_ends(config)], strict=False):
        steps_done = min(stage["steps"], checkpoint.counters.step - steps_before)
        if checkpoint.counters.step > steps_before:
            data = stage["data"] | {"path": _public_names(stage["data"]["path"])}
            stages.append(stage | {"steps": steps_done, "data": data})
    return stages


def trained_sources(checkpoint: Checkpoint) -> list[str]:
    """Name all the data that a checkpoint's run has read: in every stage, and before a fork or an accepted change."""
    if stages := begun_stages(checkpoint):
        names = [name for stage in stages for name in stage["data"]["path"]]
    else:
        names = _public_names(checkpoint.config.data.path)
    if checkpoint.blend:
        in_blend = {source.identity for source in checkpoint.blend.sources}
        names += [_last_part(source.name) for source in checkpoint.known if source.identity not in in_blend]
    return list(dict.fromkeys(names))


def _public_names(data_path: str | list[str] | None) -> list[str]:
    return [public_name(path) for path in as_list(data_path)] or [_DEFAULT_DATA]
