"""Commands that run while a test acts on them. As a script, this is `train.py` with a fault in its ranks."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from shardwright.launch import command, job, run
from shardwright.launch.snapshot import CODE
from tests.support import ROOT, SMALL_RUN, pretrain_after, wait_until

HOST, ENDLESS = socket.gethostname(), "train.steps=1000000"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]


def faulty(name):
    """Return the Python arguments that run train.py with the fault `name`."""
    return ["-m", __name__, name]


def at_step(number, action, world, only_rank=None):
    """Call `action()` in that step, on one rank or on all."""
    from shardwright.training.trainer import Trainer

    step = Trainer.step

    def interrupted(self, current, *arguments):
        if current == number and only_rank in (None, world.rank):
            action()
        return step(self, current, *arguments)

    Trainer.step = interrupted


def the_first_cause():
    raise ZeroDivisionError("the first cause")


def read_a_dead_disk():
    time.sleep(1000)


def dawdle(world):
    """Slow down each step, which leaves a test the time to act, and other tests the cores."""
    from shardwright.training.trainer import Trainer

    step = Trainer.step

    def slowly(*arguments):
        time.sleep(0.25)
        return step(*arguments)

    Trainer.step = slowly


def hold_the_writer():
    """A save shows that it has begun with the file `saving`, and goes on once there is `release`."""
    from shardwright.training import tensor_store

    save = tensor_store.save

    def held(*arguments):
        Path("saving").touch()
        wait_until(Path("release").exists)
        save(*arguments)

    tensor_store.save = held


def hold_saves(world):
    dawdle(world)
    hold_the_writer()


FAULTS = {
    "crash": partial(at_step, 3, the_first_cause, only_rank=1),
    "hang": partial(at_step, 3, read_a_dead_disk, only_rank=1),
    "kill": partial(at_step, 3, partial(signal.raise_signal, signal.SIGKILL), only_rank=1),
    "freeze": partial(at_step, 3, partial(signal.raise_signal, signal.SIGSTOP), only_rank=1),
    "dawdle": dawdle,
    "hold_saves": hold_saves,
}


def offspring(process):
    """Find the live descendants of `process`, also those in other sessions, by a mark in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if process.mark.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def has_ended(process):
    return not offspring(process)


@contextmanager
def started(*command, errors=subprocess.PIPE, **environment):
    mark = secrets.token_hex(8)
    with subprocess.Popen(
        [*map(str, command)],
        stdout=subprocess.DEVNULL,
        stderr=errors,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT), "TEST_MARK": mark} | environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        process.mark = mark
        try:
            yield process
        finally:
            for pid in offspring(process):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def steps_done(folder="run"):
    path = Path(folder, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def wait_for_step(process, step, folder="run"):
    wait_until(lambda: process.poll() is not None or steps_done(folder) >= step)
    assert process.poll() is None, process.stderr.read()


@contextmanager
def endless_run(text, *overrides, script=(ROOT / "train.py",)):
    arguments = [*SMALL_RUN, f"data.path={text}", "run.dir=run", "parallel.data=2", ENDLESS, *overrides]
    with started(sys.executable, *script, *arguments) as process:
        wait_for_step(process, 2)
        yield process


if __name__ == "__main__":
    run.train_rank = partial(pretrain_after, FAULTS[sys.argv.pop(1)])
    if Path(sys.argv[1]).name == CODE:  # in place of a Slurm job's Python
        del sys.argv[1]
        job.main()
    command.main()
