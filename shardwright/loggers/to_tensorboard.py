"""Logging to TensorBoard."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class TensorBoardLogger:
    """Writes event files into the run folder's tensorboard/."""

    def __init__(self, run: Path, first_step: int) -> None:
        self._writer = EventFileWriter(str(run / "tensorboard"), flush_secs=10)
        self.rewind(first_step)

    def rewind(self, step: int) -> None:
        """Have TensorBoard forget what has been logged from this step on."""
        self._add_event(step, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=key, simple_value=value) for key, value in values.items()]
        self._add_event(step, summary=Summary(value=scalars))

    def _add_event(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))

    def finish(self) -> None:
        self._writer.close()
