"""The follower: a process that reads metrics.jsonl as it grows, and hands the rows to a logger.

It ends when its standard input closes, which also happens when the process that started it is killed. It keeps a
record in the run folder, KIND.json, with the logger's id for the run and the last step that has been sent.
"""

import json
import os
import secrets
import select
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import yaml

from shardwright import urls
from shardwright.conf.launch_schema import LoggerConfig
from shardwright.errors import UserError, missing_extra
from shardwright.files import read_json, write_json
from shardwright.stored.metrics import METRICS
from shardwright.training.run_folder import CONFIG, RunFolder
from shardwright.training.start import Start
from shardwright.training.stopping import BY_SIGNAL

# The follower is killed this long after the run has ended. The run's checkpoint is safe by then.
SECONDS_TO_FINISH = 30


class Logger(Protocol):
    """What the follower needs of a logging service."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def rewind(self, step: int) -> None:
        """Prepare for the steps from this one on to come again, because the run has rolled back."""

    def finish(self) -> None: ...


def check_logger(logger: LoggerConfig) -> None:
    """Refuse a logger whose optional package is not installed."""
    if logger.kind == "tensorboard" and not find_spec("tensorboard"):
        raise missing_extra("logger=tensorboard", "tensorboard", "tensorboard")


@contextmanager
def following(start: Start) -> Iterator[None]:
    """Run the follower for the duration of the block. The caller must have claimed the run's folder."""
    kind = start.config.logger.kind
    if kind == "none":
        yield
        return
    # `sent` advances only once a logger has finished, so the next start sends again what a kill may have lost.
    records = RunFolder(start.folder).records
    record_path = records / f"{kind}.json"
    record: dict[str, Any] = {"id": secrets.token_hex(8), "sent": -1}
    with suppress(UserError, OSError):  # A missing or damaged record starts afresh.
        record |= read_json(record_path)
    record["sent"] = min(record["sent"], start.counters.step) if start.counters.step else -1
    write_json(record_path, record)
    command = [sys.executable, "-P", "-m", __name__, kind, str(records)]
    environment = {name: value for name, value in os.environ.items() if name != urls.VARIABLE}
    # A session of its own keeps a terminal's Ctrl-C from reaching the process.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, env=environment) as process:
        yield
    if process.returncode:
        print(f"Note    {kind} may lack the last steps. {start.folder / METRICS} has them all.", file=sys.stderr)


def follow(kind: str, run: Path) -> None:
    """Send the run's rows that have not been sent yet to a logger of this kind, until standard input closes."""
    record_path = run / f"{kind}.json"
    record = read_json(record_path)
    config = yaml.safe_load((run / CONFIG).read_bytes())
    # A row's checksum tells a step that a rollback has repeated from one that is only being read again.
    *whole_lines, _ = (run / METRICS).read_bytes().split(b"\n")
    checksums = {json.loads(line)["step"]: zlib.crc32(line) for line in whole_lines}
    logger = _open_logger(kind, run, config, record["id"], first_step=record["sent"] + 1)
    for line in _tail_lines(run / METRICS):
        row = json.loads(line)
        step = row.pop("step")
        checksum = zlib.crc32(line)
        if step <= record["sent"]:
            if checksums.get(step) == checksum:
                continue
            logger.rewind(step)
        record["sent"] = step
        checksums[step] = checksum
        logger.log(step, {key: value for key, value in row.items() if isinstance(value, int | float)})
    logger.finish()
    write_json(record_path, record)


def _open_logger(kind: str, run: Path, config: dict[str, Any], run_id: str, first_step: int) -> Logger:
    """Start a logger. Its library is imported only here, so that the training process never loads it."""
    if kind == "wandb":
        from shardwright.loggers.to_wandb import WandbLogger

        return WandbLogger(run, config, run_id)
    from shardwright.loggers.to_tensorboard import TensorBoardLogger

    return TensorBoardLogger(run, first_step)


def _tail_lines(path: Path) -> Iterator[bytes]:
    """Yield a file's whole lines as they appear, until standard input closes.

    If the file is replaced, as it is by a rollback, the new one is read from its start.
    """
    has_ended = False
    while not has_ended:
        with path.open("rb") as file:
            unfinished_line = b""
            while not has_ended and _is_current(file, path):
                is_stdin_closed = _wait_for_stdin_to_close(timeout=1)
                *lines, unfinished_line = (unfinished_line + file.read()).split(b"\n")
                yield from lines
                has_ended = is_stdin_closed and _is_current(file, path)


def _is_current(file: BinaryIO, path: Path) -> bool:
    """Tell whether an open file is still the one at `path`."""
    return os.path.samestat(os.fstat(file.fileno()), path.stat())


def _wait_for_stdin_to_close(timeout: float | None = None) -> bool:
    """Wait, and tell whether standard input has closed. Nothing is written to it, so only its end makes it readable."""
    readable, _, _ = select.select([sys.stdin], [], [], timeout)
    return bool(readable)


def _kill_if_overdue() -> None:
    """Kill this process, together with W&B's own, if it has not finished in time after the run's end."""
    _wait_for_stdin_to_close()
    time.sleep(SECONDS_TO_FINISH)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    kind, run = sys.argv[1:]
    for signal_number in BY_SIGNAL:  # Slurm signals all processes of a job, and this one still has rows to hand over.
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_kill_if_overdue, daemon=True).start()
    try:
        follow(kind, Path(run))
    except Exception as error:
        sys.exit(f"Note    {kind} has failed, and training goes on without it: {error!r}")


if __name__ == "__main__":
    main()
