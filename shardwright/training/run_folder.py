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
from shardwright.stored.checkpoint import clear_unpublished, list_checkpoints, prune, unpublished
from shardwright.stored.metrics import METRICS, read_metrics, validation_loss
from shardwright.stored.stretches import DATA, read_stretches
from shardwright.training.spikes import write_rollbacks
from shardwright.training.start import Start

FORMAT, VERSION = "shardwright run", 2
STATUS, CONFIG, LOG = "status.json", "config.yaml", "train.log"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claimed(self, start: Start) -> Iterator[None]:
        """Be the folder's only writer, set it back to the step of `start`, and record a bad end."""
        path = self.path
        if (path / STATUS).exists():
            if self.status().get("checkpoint") and not list_checkpoints(path):
                raise UserError(
                    f"the checkpoints of {path} are gone, and starting again would overwrite its record. Remove the "
                    "folder, or start another run with run.name=NAME."
                )
        elif foreign := [name for name in (CONFIG, METRICS, DATA, "tokenizer.json") if (path / name).exists()]:
            raise UserError(f"{path} is not a run folder, and has a {foreign[0]} of its own. Choose another run.dir.")
        busy = f"another process is training in {path}. Wait for it, or start another run with run.name=NAME."
        with locked(path / _LOCK, busy):
            own = [start.checkpoint.path] if start.checkpoint and start.is_resumed else []
            if list_checkpoints(path)[-1:] != own:  # it has saved, and ended, since `start` was planned
                raise UserError(busy)
            self._begin(start)
            try:
                yield
            except BaseException as error:
                self.record_end("stopped" if isinstance(error, KeyboardInterrupt) else "failed", str(error))
                raise

    def record_end(self, state: str, reason: str) -> None:
        with suppress(OSError):  # the disk may be full
            self.set_status(
                state, max([self.status()["step"], *(row["step"] for row in read_metrics(self.path))]), reason
            )
            self.log(f"The run {state}. {reason}")

    def record_failed_start(self, reason: str) -> None:
        """Unless another process holds the folder, or has recorded the same."""
        with suppress(UserError), locked(self.path / _LOCK, "busy"):
            if self.status().get("reason") != reason:
                self.record_end("failed", reason)

    def go_on(self, start: Start) -> None:
        """With the next stage, or from an earlier checkpoint. The later ones go before the rollback is on record."""
        for path in reversed(list_checkpoints(self.path)):
            if start.checkpoint and path.name > start.checkpoint.path.name:
                path.rename(unpublished(path))
        self._begin(start)

    def _begin(self, start: Start) -> None:
        clear_unpublished(self.path)  # first, since it may be what fills the disk
        step = start.counters.step
        self.set_status("running", step)
        write_whole(self.path / CONFIG, yaml.safe_dump(asdict(start.config), sort_keys=False, allow_unicode=True))
        start.dataset.tokenizer.save(self.path)
        self._record_data(start)
        if start.rollbacks:
            write_rollbacks(self.path, start.rollbacks)
        # Steps after the checkpoint will be done again, and the record keeps one row for each.
        rows = read_metrics(self.path) if step else []
        write_whole(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step))

    def _record_data(self, start: Start) -> None:
        """Note what the steps from here on will read. Earlier steps may have had other settings."""
        config, counters = start.config, start.counters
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
        earlier = [each for each in read_stretches(self.path) if each["first_step"] <= counters.step]
        write_whole(self.path / DATA, json.dumps([*earlier, stretch]) + "\n")

    def settle(self, start: Start) -> str:
        """Describe a run with no step left, and finish the bookkeeping that a kill after its last save cuts short."""
        step, steps = start.counters.step, start.config.train.steps
        if step == steps and (self.path / STATUS).exists() and self.status()["state"] != "finished":
            with self.claimed(start):
                prune(self.path, start.config.checkpoint.keep)
                self.set_status("finished", step)
        loss = validation_loss(self.path)
        state = "is finished" if step >= steps else "has reached train.stop_at"
        validation = f", with validation loss {loss:.4f}" if loss else ""
        return f"{self.path} {state} at step {step:,}{validation}. There is nothing to do."

    def status(self) -> dict[str, Any]:
        return parse_versioned((self.path / STATUS).read_bytes(), self.path / STATUS, FORMAT, VERSION)

    def set_status(self, state: str, step: int, reason: str = "") -> None:
        status: dict[str, Any] = {"format": FORMAT, "version": VERSION, "state": state, "step": step}
        status["checkpoint"] = next((path.name for path in reversed(list_checkpoints(self.path))), None)
        write_json(self.path / STATUS, status | ({"reason": reason} if reason else {}))

    def add_metrics(self, row: dict[str, Any]) -> None:
        # JSON has no NaN, and strict readers refuse a file with one.
        row = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        self._append(METRICS, json.dumps(row))

    def set_task_results(self, name: str, results: list[dict[str, Any]]) -> None:
        (path := self.path / "task_results" / f"{name.replace('/', '_')}.jsonl").parent.mkdir(exist_ok=True)
        write_whole(path, "".join(json.dumps(result) + "\n" for result in results))

    def sync_metrics(self) -> None:
        sync(self.path / METRICS)

    def log(self, line: str) -> None:
        self._append(LOG, f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}")

    def _append(self, name: str, line: str) -> None:
        path = self.path / name
        with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(line + "\n")
