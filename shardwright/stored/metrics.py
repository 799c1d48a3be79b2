"""Reading a run's metrics, which it may still be writing."""

import json
from contextlib import suppress
from typing import Any

from shardwright.store.url_path import AnyPath
from shardwright.stored.migrations.secrets import upgrade_metrics_row

METRICS = "metrics.jsonl"


def read_metrics(run: AnyPath) -> list[dict[str, Any]]:
    """Return all rows of a run's metrics, except any that a crash left half written."""
    rows = []
    with suppress(FileNotFoundError):
        for line in (run / METRICS).read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                rows.append(upgrade_metrics_row(dict(json.loads(line))))
    return rows


def validation_loss(run: AnyPath) -> float | None:
    """Return the run's last validation loss, or None if there is none or it was not finite."""
    return next((row["val_loss"] for row in reversed(read_metrics(run)) if "val_loss" in row), None)
