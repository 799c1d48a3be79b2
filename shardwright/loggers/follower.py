"""A process that reads metrics.jsonl as it grows, and hands the rows to a logger.

It ends when its standard input closes, so also when the process that started it is killed.
"""

import importlib
import json
import os
import secrets
import select
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import yaml

from shardwright import urls
from shardwright.conf.launch_schema import LoggerConfig
from shardwright.errors import UserError, missing_extra
from shardwright.files import read_json, write_json
from shardwright.stored.metrics import METRICS
from shardwright.training.run_folder import CONFIG
from shardwright.training.start import Start
from shardwright.training.stopping import BY_SIGNAL

SECONDS_TO_FINISH = 30  # after the run's end, whose checkpoint is safe by then


class Logger(Protocol):
    """Each module of this package has a `Logger(run, config, run_id, first_step)`."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def rewind(self, step: int) -> None:
        """The run has rolled back, and the steps from this one on come again."""

    def finish(self) -> None: ...


def check_logger(logger: LoggerConfig) -> None:
    if logger.kind == "tensorboard" and not find_spec("tensorboard"):
        raise missing_extra("logger=tensorboard", "tensorboard", "tensorboard")


@contextmanager
def following(start: Start) -> Iterator[None]:
    """Within a claim of the run's folder."""
    kind = start.config.logger.kind
    if kind == "none":
        yield
        return
    # `sent` advances only once a logger has finished, so the next start sends again what a kill may have lost.
    path = start.folder / f"{kind}.json"
    record: dict[str, Any] = {"id": secrets.token_hex(8), "sent": -1}
    with suppress(UserError, OSError):  # missing or damaged
        record |= read_json(path)
    write_json(path, record | {"sent": min(record["sent"], start.counters.step) if start.counters.step else -1})
    command = [sys.executable, "-P", "-m", __name__, kind, str(start.folder)]
    environment = {name: value for name, value in os.environ.items() if name != urls.VARIABLE}
    # In a session of its own, which a terminal's Ctrl-C does not reach.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, env=environment) as process:
        yield
    if process.returncode:
        print(f"Note    {kind} may lack the last steps. {start.folder / METRICS} has them all.", file=sys.stderr)


def follow(kind: str, run: Path) -> None:
    path = run / f"{kind}.json"
    record = read_json(path)
    config = yaml.safe_load((run / CONFIG).read_bytes())
    # By its checksum, a step that a rollback has repeated is told from one that is only read again.
    checksums = {json.loads(line)["step"]: zlib.crc32(line) for line in (run / METRICS).read_bytes().split(b"\n")[:-1]}
    module = importlib.import_module(f"shardwright.loggers.to_{kind}")
    logger: Logger = module.Logger(run, config, record["id"], record["sent"] + 1)
    for line in _lines(run / METRICS):
        row, checksum = json.loads(line), zlib.crc32(line)
        step = row.pop("step")
        if step <= record["sent"]:
            if checksums.get(step) == checksum:
                continue
            logger.rewind(step)
        record["sent"], checksums[step] = step, checksum
        logger.log(step, {key: value for key, value in row.items() if isinstance(value, int | float)})
    logger.finish()
    write_json(path, record)


def _lines(path: Path) -> Iterator[bytes]:
    """From the start again when the file is replaced, as at a rollback."""
    has_ended = False
    while not has_ended:
        with path.open("rb") as file:
            unfinished = b""
            while not has_ended and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                is_closed = bool(select.select([sys.stdin], [], [], 1)[0])
                *lines, unfinished = (unfinished + file.read()).split(b"\n")
                yield from lines
                has_ended = is_closed and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _end_in_time() -> None:
    select.select([sys.stdin], [], [])
    threading.Event().wait(SECONDS_TO_FINISH)
    os.killpg(0, signal.SIGKILL)  # with W&B's own process


if __name__ == "__main__":
    for number in BY_SIGNAL:  # Slurm signals all processes of a job, and this one has rows to hand over
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_in_time, daemon=True).start()
    try:
        follow(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:
        sys.exit(f"Note    {sys.argv[1]} has failed, and training goes on without it: {error!r}")
