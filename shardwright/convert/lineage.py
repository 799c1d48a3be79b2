"""What a model was trained on, and which models it comes from, in values that may be published. No torch here."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from shardwright.conf.schema import as_list
from shardwright.conf.stages import stage_ends
from shardwright.convert.find import extras_of
from shardwright.data.storage import is_url
from shardwright.stored.checkpoint import FOLDER, Checkpoint
from shardwright.stored.extras import Extras

_STANDARD_LIBRARY = "the source of Python's standard library"


def public_name(location: str) -> str:
    """Without the folders of the machine, or the credentials that a URL may hold."""
    if is_url(location):
        return _last_part(location)
    return PurePosixPath(location).name if location.startswith("/") else location


def _last_part(location: str) -> str:
    """Return the end of a path or URL, which holds neither a login nor a query."""
    return PurePosixPath(location.partition("?")[0].rpartition("@")[2]).name


def inherited_extras(checkpoint: Checkpoint | None, goes_on: bool) -> Extras:
    """Those of a run that `goes_on` from the checkpoint, or else takes only its weights and so descends from it."""
    if checkpoint is None:
        return Extras()
    extras = extras_of(checkpoint)
    if goes_on:
        return extras
    return replace(extras, parents=[history_of(checkpoint)], is_average=False)


def history_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """An entry of `Extras.parents`, which has the checkpoint's own parents within it."""
    path, counters, extras = checkpoint.path, checkpoint.counters, checkpoint.extras
    history: dict[str, Any] = {"name": path.parents[1].name if path.parent.name == FOLDER else path.name}
    if extras.is_average:
        return history | {"average_of": extras.parents}
    if not counters.step:
        return {"name": extras.base_model or history["name"]} | (
            {"revision": extras.revision} if extras.revision else {}
        )
    history |= {"recipe": checkpoint.config.recipe, "steps": counters.step, "tokens": counters.tokens}
    history["data"] = trained_sources(checkpoint)
    if parent := parent_of(checkpoint):
        history["started_from"] = parent
    return history


def parent_of(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The model whose weights its run began with. A checkpoint from before they were recorded has only the name."""
    origin = checkpoint.config.init_from
    return next(iter(checkpoint.extras.parents), {"name": public_name(origin)} if origin else None)


def begun_stages(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The settings of each stage that has had a step, with the steps that it has had. Empty without `stages`."""
    config, found = checkpoint.config, []
    for stage, before in zip(config.stages or [], [0, *stage_ends(config)], strict=False):
        if before < checkpoint.counters.step:
            data = stage["data"] | {"path": _public_names(stage["data"]["path"])}
            found.append(stage | {"steps": min(stage["steps"], checkpoint.counters.step - before), "data": data})
    return found


def trained_sources(checkpoint: Checkpoint) -> list[str]:
    """All that its run has read: in every stage, and before a fork or an accepted change."""
    by_stage = [stage["data"]["path"] for stage in begun_stages(checkpoint)]
    names = [name for paths in by_stage or [_public_names(checkpoint.config.data.path)] for name in paths]
    if checkpoint.blend:
        present = {source.identity for source in checkpoint.blend.sources}
        earlier = [source.name for source in checkpoint.known if source.identity not in present]
        names += map(_last_part, earlier)
    return list(dict.fromkeys(names))


def _public_names(paths: str | list[str] | None) -> list[str]:
    return [public_name(path) for path in as_list(paths)] or [_STANDARD_LIBRARY]
