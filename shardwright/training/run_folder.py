"""The files that record a run. One process writes them. Nothing here imports torch."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from typing import Any

import yaml

from shardwright.data.tasks.find import keep_in_run
from shardwright.data.tasks.scores import write_results
from shardwright.errors import TransientError, UserError
from shardwright.files import parse_versioned, sync, write_json, write_whole, writing
from shardwright.progress import say
from shardwright.store.claim import PATIENCE_SECONDS, Claim, FolderLock
from shardwright.store.lease import DEFAULT_SECONDS
from shardwright.store.mirror import Mirror
from shardwright.store.url_path import AnyPath, UrlPath, path_of
from shardwright.stored.checkpoint import (
    KEEP,
    clear_unpublished,
    is_prunable,
    list_checkpoints,
    newest_checkpoint,
    prune,
    withdraw,
)
from shardwright.stored.metrics import METRICS, read_metrics, validation_loss
from shardwright.stored.stretches import DATA, read_stretches
from shardwright.training.rollbacks import ROLLBACKS, write_rollbacks
from shardwright.training.start import Start
from shardwright.training.stopping import STOP_FILE

FORMAT = "shardwright run"
VERSION = 2
STATUS = "status.json"
CONFIG = "config.yaml"
LOG = "train.log"


def read_status(run: AnyPath) -> dict[str, Any]:
    """Read a run's status.json."""
    return parse_versioned((run / STATUS).read_bytes(), run / STATUS, FORMAT, VERSION)


class RunFolder:
    """A run's folder, as its one writer sees it.

    The checkpoints are in `path`. The status, config, metrics and log are written to `records`, which is the same
    folder on a disk, and its local mirror for a bucket.
    """

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._claim: Claim = Mirror(path) if isinstance(path, UrlPath) else FolderLock(path)
        self.records = self._claim.local

    @contextmanager
    def claimed(self, start: Start) -> Iterator[None]:
        """Become the folder's only writer, and set its records back to the step of `start`.

        If the enclosed code raises, status.json records that the run has failed or was interrupted.
        """
        self.refuse_overwriting()
        busy = f"another process is training in {self.path}. Wait for it, or start another run with run.name=NAME."
        continued = [STATUS, METRICS, LOG, DATA, ROLLBACKS, f"{start.config.logger.kind}.json"]
        with self._claim.held(busy, start.config.run.lease_seconds, continued, [STOP_FILE]):
            planned_newest = start.checkpoint.path if start.checkpoint and start.is_resumed else None
            if newest_checkpoint(self.path) != planned_newest:
                raise TransientError(busy)  # Another process has saved, and ended, since `start` was planned.
            self._begin(start)
            try:
                yield
            except BaseException as error:
                self.record_end("stopped" if isinstance(error, KeyboardInterrupt) else "failed", str(error))
                raise
            self.make_durable()

    def confirm_claim(self, patience: float = PATIENCE_SECONDS) -> None:
        """Return once this job is certain to be the folder's writer still. Call it before any change to `path`."""
        self._claim.confirm(patience)

    def make_durable(self, patience: float = PATIENCE_SECONDS) -> None:
        """Make the records so far survive a power cut, or the loss of this host."""
        sync(self.records / METRICS)
        self._claim.upload(first=STATUS, patience=patience)  # Without a status, it would not count as a run folder.

    def is_asked_to_stop(self) -> bool:
        """Tell whether the user has put a STOP file there, and raise an error if another job has taken over."""
        return self._claim.has_request(STOP_FILE)

    def prune(self, keep: int, proven: int = 0) -> None:
        """Remove old checkpoints. If the store fails, the next save removes them."""
        try:
            prune(self.path, keep, proven, lambda: self.confirm_claim(patience=0))
        except (OSError, UserError) as error:
            announce(self, f"Note    old checkpoints are kept for now: {error}")

    def refuse_overwriting(self) -> None:
        """Refuse a folder with files that a new run would destroy: the record of a trained run, or the user's own."""
        path = self.path
        if (path / STATUS).exists():
            if read_status(path).get("checkpoint") and not newest_checkpoint(path):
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
        with suppress(OSError, UserError):  # The disk may be full, or the lease lost.
            steps = [self.status()["step"], *(row["step"] for row in read_metrics(self.records))]
            self.set_status(state, max(steps), reason, newest_checkpoint(self.path))
            self.log(f"The run {state}. {reason}")
            self.make_durable(patience=0)

    def record_failed_start(self, reason: str) -> None:
        """Record a failure before training, unless another process holds the folder or has recorded the same."""
        with suppress(UserError), self._claim.held("busy", DEFAULT_SECONDS, [STATUS, METRICS, LOG], []):
            if self.status().get("reason") != reason:
                self.record_end("failed", reason)

    def restart_from(self, start: Start) -> None:
        """Set the claimed folder to the start of the next stage, or back to an earlier checkpoint.

        Later checkpoints are removed first, so that none is left once the rollback is on record.
        """
        self.confirm_claim()
        for path in reversed(list_checkpoints(self.path)):
            if start.checkpoint and path.name > start.checkpoint.path.name:
                withdraw(path)
        self._begin(start)

    def _begin(self, start: Start) -> None:
        """Write the records of a run that trains from `start` on, and drop those of later steps."""
        # This comes first, since an unfinished checkpoint may be what fills the disk.
        clear_unpublished(self.path, self.confirm_claim)
        step = start.counters.step
        self.set_status("running", step, newest=newest_checkpoint(self.path))
        write_whole(self.records / CONFIG, yaml.safe_dump(asdict(start.config), sort_keys=False, allow_unicode=True))
        start.dataset.tokenizer.save(self.records)
        keep_in_run(start.fetched_tasks, self.path)
        self._record_data(start)
        self._protect_pinned_weights(start)
        if start.rollbacks:
            write_rollbacks(self.records, start.rollbacks)
        # Steps after the checkpoint will be done again, and the record keeps one row for each.
        rows = read_metrics(self.records) if step else []
        write_whole(self.records / METRICS, "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step))
        self.make_durable()

    def _protect_pinned_weights(self, start: Start) -> None:
        """Keep another run from pruning a checkpoint that this one needs as its teacher or its base."""
        for path in filter(is_prunable, (path_of(pinned.path) for pinned in start.config.pinned_weights)):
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
        earlier = [record for record in read_stretches(self.records) if record["first_step"] <= counters.step]
        write_whole(self.records / DATA, json.dumps([*earlier, stretch]) + "\n")

    def close_without_training(self, start: Start) -> str:
        """Describe a run with no step left, and finish the bookkeeping that a kill after its last save cuts short."""
        step = start.counters.step
        steps = start.config.train.steps
        if step == steps and (self.path / STATUS).exists() and read_status(self.path)["state"] != "finished":
            with self.claimed(start):
                self.prune(start.config.checkpoint.keep)
                self.set_status("finished", step)
        loss = validation_loss(self.path)
        state = "is finished" if step >= steps else "has reached train.stop_at"
        validation = f", with validation loss {loss:.4f}" if loss else ""
        return f"{self.path} {state} at step {step:,}{validation}. There is nothing to do."

    def status(self) -> dict[str, Any]:
        return read_status(self.records)

    def set_status(self, state: str, step: int, reason: str = "", newest: AnyPath | None = None) -> None:
        """Write status.json. It names the `newest` checkpoint, or else the same as before."""
        earlier = self.status().get("checkpoint") if (self.records / STATUS).exists() else None
        status = {
            "format": FORMAT,
            "version": VERSION,
            "state": state,
            "step": step,
            "checkpoint": newest.name if newest else earlier,
        }
        if reason:
            status["reason"] = reason
        write_json(self.records / STATUS, status)

    def add_metrics(self, row: dict[str, Any]) -> None:
        """Append a row to metrics.jsonl. A value that is not finite becomes null, since strict readers refuse NaN."""
        nonfinite = [key for key, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
        self._append(METRICS, json.dumps(row | dict.fromkeys(nonfinite)))

    def set_task_results(self, name: str, results: list[dict[str, Any]]) -> None:
        """Write the result of each item of a task, in place of those of the previous evaluation."""
        folder = self.records / "task_results"
        folder.mkdir(exist_ok=True)
        write_results(folder, name, results)

    def log(self, line: str) -> None:
        """Append a line to train.log, with the time."""
        self._append(LOG, f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}")

    def _append(self, name: str, line: str) -> None:
        path = self.records / name
        with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(line + "\n")


def announce(folder: RunFolder | None, line: str) -> None:
    """Print a line and append it to train.log. Only the leader has a `folder`, so the other ranks stay silent."""
    if folder:
        say(line)
        folder.log(line)
