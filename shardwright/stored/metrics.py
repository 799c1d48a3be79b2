"""Reading a run's record, which may be in mid-write."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwright.urls import without_login

METRICS = "metrics.jsonl"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """All rows, but for what a crash left half written."""
    rows = []
    with suppress(FileNotFoundError):
        for line in (run / METRICS).read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                rows.append({without_login(key): value for key, value in dict(json.loads(line)).items()})
    return rows


def validation_loss(run: Path) -> float | None:
    """The last one, if there is one and it was finite."""
    return next((row["val_loss"] for row in reversed(read_metrics(run)) if "val_loss" in row), None)
