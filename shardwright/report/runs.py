"""Finding run folders, and summarizing them for a report.

A run may be writing its folder at the same time, and a damaged folder must not hide the others.
"""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shardwright.conf.advice import spell
from shardwright.conf.parse import flatten
from shardwright.data.storage import absolute
from shardwright.data.tasks.scores import STDERR
from shardwright.errors import UserError
from shardwright.report.run_plan import RunPlan, read_plan
from shardwright.store.url_path import AnyPath, sorted_by_name
from shardwright.stored.metrics import METRICS, read_metrics
from shardwright.stored.migrations.secrets import without_stored_secrets
from shardwright.training.run_folder import CONFIG, STATUS, read_status

MetricsRow = dict[str, Any]
# A run fills in the last three from `init_from`, `recipe` and `recipe_options`, which are compared.
_SECTIONS_NOT_COMPARED = ("run.", "launcher.", "logger.", "companions", "base", "model.transforms")
_SEARCH_DEPTH = 2


class TaskScore(NamedTuple):
    value: float | None
    stderr: float | None
    step: int


@dataclass(frozen=True)
class RunSummary:
    """What the table and the ranking need to know about a run."""

    folder: AnyPath
    state: str
    """The state in status.json, or "missing" or "unreadable"."""
    reason: str
    """Why the run is in that state, if there is something to say."""
    step: int
    settings: dict[str, str]
    """The config by dotted keys, with the values spelled as on a command line."""
    loss: float | None
    """The last training loss."""
    val_loss: float | None
    """The last validation loss."""
    tokens_per_s: float | None
    """The median throughput."""
    source_losses: tuple[float | None, ...]
    """The loss on every source in the last evaluation, if that had several."""
    plan: RunPlan
    task_scores: dict[str, TaskScore]
    """The last accuracies, by keys such as `acc/hellaswag`."""


def is_run(folder: AnyPath) -> bool:
    try:
        return (folder / STATUS).exists()
    except PermissionError:  # The folder may not be read.
        return False


def find_runs(paths: Sequence[AnyPath]) -> list[AnyPath]:
    """Return the paths that are runs, and the runs up to two levels below the others, without repeats."""
    by_real_path: dict[AnyPath, AnyPath] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Give a run folder, a sweep, or a folder of those such as runs/.")
        runs = _runs_within(path, _SEARCH_DEPTH)
        if not runs:
            raise UserError(f"there is no run in {path}, or up to two levels below it. A run has a {STATUS}.")
        for run in runs:
            by_real_path.setdefault(run.resolve(), run)
    return list(by_real_path.values())


def _runs_within(folder: AnyPath, depth: int) -> list[AnyPath]:
    if is_run(folder):
        return [folder]
    if not depth:
        return []
    subfolders = [path for path in sorted_by_name(folder.glob("[!.]*")) if path.is_dir()]
    return [run for subfolder in subfolders for run in _runs_within(subfolder, depth - 1)]


def finite_number(row: MetricsRow, key: str) -> float | None:
    """Return the value of `key` if it is a finite number, and otherwise None."""
    value = row.get(key)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def stderr_key(key: str) -> str:
    """Return the key of a score's standard error, as in `acc_stderr/hellaswag`."""
    metric, slash, task = key.partition("/")
    return metric + STDERR + slash + task


def _task_scores(rows: Sequence[MetricsRow]) -> dict[str, TaskScore]:
    for row in reversed(rows):
        if keys := [key for key in row if key.startswith(("acc/", "acc_norm/"))]:
            return {
                key: TaskScore(finite_number(row, key), finite_number(row, stderr_key(key)), row["step"])
                for key in keys
            }
    return {}


def read_run(folder: AnyPath) -> tuple[RunSummary, list[MetricsRow]]:
    """Return the summary of a run and its rows of metrics. A damaged folder gives the state "unreadable"."""
    status: dict[str, Any] = {"state": "missing"}
    rows = []
    settings = {}
    plan = RunPlan()
    try:
        rows = [row for row in read_metrics(folder) if isinstance(row, dict) and finite_number(row, "step") is not None]
        if (folder / STATUS).exists():
            status = read_status(folder)
        settings = _read_settings(folder / CONFIG)
        plan = read_plan(folder, settings)
        # A single unreadable line may be one that is still being written.
        if not rows and (folder / METRICS).exists() and b"\n" in (folder / METRICS).read_bytes().strip():
            raise UserError(f"{folder / METRICS} does not hold a JSON object on each line. Restore it from a copy.")
    except (UserError, OSError) as error:
        status = {"state": "unreadable", "reason": str(error)}
    speeds = [finite_number(row, "tokens_per_s") for row in rows]
    finite_speeds = [speed for speed in speeds if speed is not None]
    # An evaluation that was not finite is the last one all the same: an earlier one must not win the ranking.
    last_evaluated = next((row for row in reversed(rows) if "val_loss" in row), {})
    last_trained = next((row for row in reversed(rows) if row.get("skipped") != "skip_steps"), {})
    summary = RunSummary(
        folder=folder,
        state=str(status.get("state")),
        reason=str(status.get("reason") or ""),
        step=int(max(finite_number(status, "step") or 0, rows[-1]["step"] if rows else 0)),
        settings=settings,
        loss=finite_number(last_trained, "loss"),
        val_loss=finite_number(last_evaluated, "val_loss"),
        tokens_per_s=statistics.median(finite_speeds) if finite_speeds else None,
        source_losses=tuple(
            finite_number(last_evaluated, key) for key in last_evaluated if key.startswith("val_loss/")
        ),
        plan=plan,
        task_scores=_task_scores(rows),
    )
    return summary, rows


def _read_settings(path: AnyPath) -> dict[str, str]:
    """Read the keys of a run's config that a report compares. A missing file has none."""
    try:
        values = without_stored_secrets(yaml.safe_load(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except yaml.YAMLError:
        values = None
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise UserError(f"{path} is damaged. Restore it from a copy.")
    if isinstance(values.get("stages"), list):  # Each key of a stage is compared by itself, as `stages.0.steps`.
        values["stages"] = {str(number): stage for number, stage in enumerate(values["stages"])}
    return {key: spell(value) for key, value in flatten(values).items() if not key.startswith(_SECTIONS_NOT_COMPARED)}


def differing_keys(runs: Sequence[RunSummary]) -> list[str]:
    """List the keys in which the runs differ. A key that a config lacks, as an older one may, is no difference."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({run.settings[key] for run in runs if key in run.settings}) > 1]


def run_names(runs: Sequence[RunSummary]) -> list[str]:
    """Name the runs by their paths, without the folders that all have in common."""
    paths = [Path("/", absolute(str(run.folder))) for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]
