"""What a report knows of run folders. They may be in mid-write, and one that is damaged must not hide the others."""

import hashlib
import json
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import yaml

from shardwright.conf.advice import spell
from shardwright.conf.parse import flatten
from shardwright.data.tokenizer import load_tokenizer
from shardwright.errors import UserError
from shardwright.stored.metrics import METRICS, read_metrics
from shardwright.stored.migrations.configs import stored_train_config
from shardwright.stored.stretches import DATA, read_stretches
from shardwright.training.run_folder import CONFIG, STATUS, RunFolder
from shardwright.urls import set_secrets_aside

Row = dict[str, Any]
_NOT_COMPARED = ("run.", "launcher.", "logger.")


@dataclass(frozen=True)
class Run:
    folder: Path
    state: str  # of status.json, or "missing" or "unreadable"
    reason: str
    step: int
    settings: dict[str, str]
    loss: float | None  # the last of each
    val_loss: float | None
    tokens_per_s: float | None  # the median
    source_losses: tuple[float | None, ...] = ()  # of the last evaluation, if it had several sources
    # As its latest start has planned them:
    tokens: int = 0
    budget: int | None = None  # the tokens that were asked for, which `tokens` rounds up to whole steps
    seq_length: int = 0
    validation: str = ""  # equal for runs that are validated on the same tokens
    weights: tuple[Fraction, ...] = ()  # of the sources in `val_loss`


def is_run(folder: Path) -> bool:
    return os.path.exists(folder / STATUS)  # noqa: PTH110 (Path's may raise)


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each run once: the paths that are runs, and the runs up to two levels below the others."""

    def within(folder: Path, depth: int) -> list[Path]:
        if is_run(folder):
            return [folder]
        return [run for each in sorted(folder.glob("[!.]*/")) for run in within(each, depth - 1)] if depth else []

    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Give a run folder, a sweep, or a folder of those such as runs/.")
        if not (runs := within(path, 2)):
            raise UserError(f"there is no run in {path}, or up to two levels below it. A run has a {STATUS}.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def number(row: Row, key: str) -> float | None:
    value = row.get(key)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def read_run(folder: Path) -> tuple[Run, list[Row]]:
    """The run, and its rows of metrics."""
    status: Row = {"state": "missing"}
    settings, rows, planned = {}, [], {}
    try:
        rows = [row for row in read_metrics(folder) if isinstance(row, dict) and number(row, "step") is not None]
        if (folder / STATUS).exists():
            status = RunFolder(folder).status()
        settings = _settings(folder / CONFIG)
        planned = _planned(folder, settings)
        if not rows and (folder / METRICS).exists() and (folder / METRICS).read_bytes().strip().count(b"\n"):
            raise UserError(f"{folder / METRICS} does not hold a JSON object on each line. Restore it from a copy.")
    except (UserError, OSError) as error:
        status = {"state": "unreadable", "reason": str(error)}
    speeds = [speed for row in rows if (speed := number(row, "tokens_per_s")) is not None]
    # An evaluation that was not finite is the last one all the same: an earlier one must not win the ranking.
    evaluated = next((row for row in reversed(rows) if "val_loss" in row), {})
    trained = next((row for row in reversed(rows) if row.get("skipped") != "skip_steps"), {})
    run = Run(
        folder,
        str(status.get("state")),
        str(status.get("reason") or ""),
        int(max(number(status, "step") or 0, rows[-1]["step"] if rows else 0)),
        settings,
        number(trained, "loss"),
        number(evaluated, "val_loss"),
        statistics.median(speeds) if speeds else None,
        tuple(number(evaluated, key) for key in evaluated if key.startswith("val_loss/")),
        **planned,
    )
    return run, rows


def _settings(path: Path) -> dict[str, str]:
    try:
        values = set_secrets_aside(yaml.safe_load(path.read_bytes()), is_stored=True)
    except FileNotFoundError:
        return {}
    except yaml.YAMLError:
        values = None
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise UserError(f"{path} is damaged. Restore it from a copy.")
    return {key: spell(value) for key, value in flatten(values).items() if not key.startswith(_NOT_COMPARED)}


def _planned(folder: Path, settings: dict[str, str]) -> Row:
    try:
        if not (stretches := read_stretches(folder)):
            return {}
        train = stretches[-1]["train"]
        stages = stretches[-1].get("config", {}).get("stages") or []
        sources = sorted(_validated_sources(stretches, stages), key=lambda source: source["identity"])
        text: object = [(source["identity"], source["ranges"]) for source in sources]  # and so what is held out
        weights = tuple(Fraction(source["weight"], sum(each["weight"] for each in sources)) for source in sources)
        if settings.get("data.val_path", "null") != "null":
            text = [settings.get(f"data.{key}") for key in ("val_path", "val_tokens", "text_field")]
            text, weights = [text, load_tokenizer(str(folder.absolute())).digest], ()
        ramped = stored_train_config(train)
        samples = ramped.samples_through(train["steps"]) - ramped.samples_through(stretches[-1]["first_step"] - 1)
        tokens = _tokens_before(stretches) + samples * train["seq_length"]
        return {
            "tokens": tokens,
            "budget": _budget(stages or [{"tokens": train.get("tokens"), "train": train}], tokens),
            "seq_length": train["seq_length"],
            "validation": hashlib.sha256(json.dumps(text).encode()).hexdigest(),
            "weights": weights,
        }
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{folder / DATA} is damaged ({error}). Restore it from a copy.") from None


def _validated_sources(stretches: list[Row], stages: list[Row]) -> list[Row]:
    """Return the sources of the first stage with their weights in `val_loss`, and the later ones with none."""
    first_end = stages[0]["steps"] if stages else math.inf
    count = max(sum(stretch["first_step"] <= first_end for stretch in stretches), 1)
    sources = list(stretches[count - 1]["sources"])
    for source in (source for stretch in stretches[count:] for source in stretch["sources"]):
        if all(source["identity"] != other["identity"] for other in sources):
            sources.append(source | {"weight": 0})
    return sources


def _budget(stages: list[Row], tokens: int) -> int | None:
    """Return the sum of the stages' lengths in tokens, if all have one and the run's `tokens` only round it up."""
    if not all(stage.get("tokens") for stage in stages):
        return None
    budget: int = sum(stage["tokens"] for stage in stages)
    rounding = sum(stage["train"]["global_batch_size"] * stage["train"]["seq_length"] for stage in stages)
    return budget if 0 <= tokens - budget < rounding else None


def _tokens_before(stretches: list[Row]) -> int:
    """The latest stretch. A fork's origin is taken to have had the fork's first sequence length."""
    firsts = [0, *(stretch["first_sample"] for stretch in stretches)]
    lengths = [stretch["train"]["seq_length"] for stretch in (stretches[0], *stretches[:-1])]
    return sum((stop - start) * length for start, stop, length in zip(firsts, firsts[1:], lengths, strict=False))


def differing(runs: Sequence[Run]) -> list[str]:
    """The keys in which the runs differ. A key that a config lacks, as an older release's may, is no difference."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({run.settings[key] for run in runs if key in run.settings}) > 1]


def names(runs: Sequence[Run]) -> list[str]:
    """Their paths, without the folders that all have in common."""
    paths = [Path(os.path.abspath(run.folder)) for run in runs]  # noqa: PTH100 (a link keeps its own name)
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]
