"""The files that record a run. One process writes them. Nothing here imports torch."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from shardwright.errors import UserError
from shardwright.files import locked, parse_versioned, sync, write_json, write_whole, writing
from shardwright.progress import say
from shardwright.stored.checkpoint import KEEP, clear_unpublished, is_prunable, list_checkpoints, prune, unpublished
from shardwright.stored.metrics import METRICS, read_metrics, validation_loss
from shardwright.stored.stretches import DATA, read_stretches
from shardwright.training.rollbacks import write_rollbacks
from shardwright.training.start import Start

FORMAT = "shardwright run"
VERSION = 2
STATUS = "status.json"
CONFIG = "config.yaml"
LOG = "train.log"
_LOCK = ".lock"


class RunFolder:
    """A run's folder, with its status, config, metrics and log."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claimed(self, start: Start) -> Iterator[None]:
        """Lock the folder as its only writer, and set its records back to the step of `start`.

        If the enclosed code raises, status.json records that the run has failed or was interrupted.
        """
        self._refuse_overwriting()
        busy = f"another process is training in {self.path}. Wait for it, or start another run with run.name=NAME."
        with locked(self.path / _LOCK, busy):
            planned_newest = [start.checkpoint.path] if start.checkpoint and start.is_resumed else []
            if list_checkpoints(self.path)[-1:] != planned_newest:
                raise UserError(busy)  # Another process has saved, and ended, since `start` was planned.
            self._begin(start)
            try:
                yield
            except BaseException as error:
                self.record_end("stopped" if isinstance(error, KeyboardInterrupt) else "failed", str(error))
                raise

    def _refuse_overwriting(self) -> None:
        """Refuse a folder with files that a new run would destroy: the record of a trained run, or the user's own."""
        path = self.path
        if (path / STATUS).exists():
            if self.status().get("checkpoint") and not list_checkpoints(path):
                raise UserError(
                    f"the checkpoints of {path} are gone, and starting again would overwrite its record. Remove the "
                    "folder, or start another run with run.name=NAME."
                )
            return
        for name in (CONFIG, METRICS, DATA, "tokenizer.json"):
            if (path / name).exists():
                raise UserError(f"{path} is not a run folder, and has a {name} of its own. Choose another run.dir.")

    def record_end(self, state: str, reason: str) -> None:
        """Record that the run has ended early, as `failed` or `stopped`, at the last step that is on record."""
        with suppress(OSError):  # The disk may be full.
            steps = [self.status()["step"], *(row["step"] for row in read_metrics(self.path))]
            self.set_status(state, max(steps), reason)
            self.log(f"The run {state}. {reason}")

    def record_failed_start(self, reason: str) -> None:
        """Record a failure before training, unless another process holds the folder or has recorded the same."""
        with suppress(UserError), locked(self.path / _LOCK, "busy"):
            if self.status().get("reason") != reason:
                self.record_end("failed", reason)

    def restart_from(self, start: Start) -> None:
        """Set the claimed folder to the start of the next stage, or back to an earlier checkpoint.

        Later checkpoints are removed first, so that none is left once the rollback is on record.
        """
        for path in reversed(list_checkpoints(self.path)):
            if start.checkpoint and path.name > start.checkpoint.path.name:
                path.rename(unpublished(path))
        self._begin(start)

    def _begin(self, start: Start) -> None:
        """Write the records of a run that trains from `start` on, and drop those of later steps."""
        clear_unpublished(self.path)  # This comes first, since an unfinished checkpoint may be what fills the disk.
        step = start.counters.step
        self.set_status("running", step)
        write_whole(self.path / CONFIG, yaml.safe_dump(asdict(start.config), sort_keys=False, allow_unicode=True))
        start.dataset.tokenizer.save(self.path)
        self._record_data(start)
        self._protect_pinned_weights(start)
        if start.rollbacks:
            write_rollbacks(self.path, start.rollbacks)
        # Steps after the checkpoint will be done again, and the record keeps one row for each.
        rows = read_metrics(self.path) if step else []
        write_whole(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step))

    def _protect_pinned_weights(self, start: Start) -> None:
        """Keep another run from pruning a checkpoint that this one needs as its teacher or its base."""
        for path in filter(is_prunable, (Path(pinned.path) for pinned in start.config.pinned_weights)):
            try:
                (path / KEEP).touch()
            except OSError as error:
                announce(self, f"Warning: this run needs {path}, whose own run may remove it ({error}). Copy it.")
            else:
                announce(self, f"Note    {path} now has a file {KEEP}, since this run needs it")

    def _record_data(self, start: Start) -> None:
        """Record in data.json what the steps from here on will read. Earlier steps may have had other settings."""
        config = start.config
        counters = start.counters
        stretch = {
            "first_step": counters.step + 1,
            "first_sample": counters.samples,
            "seed": config.seed,
            "train": asdict(config.train),
            "sources": [asdict(source) for source in start.blend.sources],
            "cursors": [asdict(cursor) for cursor in start.blend.cursors],
            "blend_start": start.blend.first_sample,
            "config": asdict(config),
            "checkpoint": start.checkpoint and str(start.checkpoint.path.absolute()),
        }
        earlier = [record for record in read_stretches(self.path) if record["first_step"] <= counters.step]
        write_whole(self.path / DATA, json.dumps([*earlier, stretch]) + "\n")

    def close_without_training(self, start: Start) -> str:
        """Describe a run with no step left, and finish the bookkeeping that a kill after its last save cuts short."""
        step = start.counters.step
        steps = start.config.train.steps
        if step == steps and (self.path / STATUS).exists() and self.status()["state"] != "finished":
            with self.claimed(start):
                prune(self.path, start.config.checkpoint.keep)
                self.set_status("finished", step)
        loss = validation_loss(self.path)
        state = "is finished" if step >= steps else "has reached train.stop_at"
        validation = f", with validation loss {loss:.4f}" if loss else ""
        return f"{self.path} {state} at step {step:,}{validation}. There is nothing to do."

    def status(self) -> dict[str, Any]:
        """Read status.json."""
        return parse_versioned((self.path / STATUS).read_bytes(), self.path / STATUS, FORMAT, VERSION)

    def set_status(self, state: str, step: int, reason: str = "") -> None:
        """Write status.json, which also names the newest checkpoint."""
        checkpoints = list_checkpoints(self.path)
        status = {
            "format": FORMAT,
            "version": VERSION,
            "state": state,
            "step": step,
            "checkpoint": checkpoints[-1].name if checkpoints else None,
        }
        if reason:
            status["reason"] = reason
        write_json(self.path / STATUS, status)

    def add_metrics(self, row: dict[str, Any]) -> None:
        """Append a row to metrics.jsonl. A value that is not finite becomes null, since strict readers refuse NaN."""
        nonfinite = [key for key, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
        self._append(METRICS, json.dumps(row | dict.fromkeys(nonfinite)))

    def set_task_results(self, name: str, results: list[dict[str, Any]]) -> None:
        """Write the result of each item of a task, in place of those of the previous evaluation."""
        path = self.path / "task_results" / f"{name.replace('/', '_')}.jsonl"
        path.parent.mkdir(exist_ok=True)
        write_whole(path, "".join(json.dumps(result) + "\n" for result in results))

    def sync_metrics(self) -> None:
        """Make the rows written so far survive a power cut."""
        sync(self.path / METRICS)

    def log(self, line: str) -> None:
        """Append a line to train.log, with the time."""
        self._append(LOG, f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}")

    def _append(self, name: str, line: str) -> None:
        path = self.path / name
        with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(line + "\n")


def announce(folder: RunFolder | None, line: str) -> None:
    """Print a line and append it to train.log. Only the leader has a `folder`, so the other ranks stay silent."""
    if folder:
        say(line)
        folder.log(line)
