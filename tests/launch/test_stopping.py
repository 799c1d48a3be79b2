"""Whatever asks a run to stop, and whichever process hears it, all ranks save one step."""

import json
import math
import os
import shlex
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from shardwright.training import stopping
from shardwright.training.trainer import Trainer
from tests.launch.support import (
    ENDLESS,
    TORCHRUN,
    at_step,
    endless_run,
    faulty,
    has_ended,
    started,
    steps_done,
    wait_for_step,
)
from tests.support import ROOT, SMALL_RUN, assert_identical, checkpoints, column, status, stored_tensors, wait_until

LAYOUT = ["parallel.pipeline=2", "model.hidden_dropout=0.1"]


def reason():
    return json.loads(Path("run/status.json").read_text())["reason"]


def assert_saved_its_last_step():
    assert status("run") == ("stopped", steps_done())
    assert checkpoints("run") == [f"step_{steps_done():08}"]


@pytest.mark.parametrize(
    ("action", "cause", "code"),
    [
        (partial(signal.raise_signal, signal.SIGTERM), "SIGTERM", 75),
        (partial(signal.raise_signal, signal.SIGUSR1), "SIGUSR1", 75),
        (partial(signal.raise_signal, signal.SIGINT), "Ctrl-C", 130),
        (Path("run/STOP").touch, "its STOP file", 0),
    ],
)
def test_one_rank_stops_all_and_the_run_goes_on_bit_for_bit(train, trained, tamper, action, cause, code):
    trained("whole", *LAYOUT)
    tamper(partial(at_step, 3, action, only_rank=1))
    assert train("run", *LAYOUT, ok=None).code == code
    assert (status("run"), reason(), checkpoints("run")) == (("stopped", 3), cause, ["step_00000003"])
    tamper(None)
    train("run", *LAYOUT)
    for key in ("step", "loss", "val_loss"):
        assert column("run", key) == column("whole", key)
    assert_identical(stored_tensors("run", 6), stored_tensors("whole", 6))


def test_a_signal_in_the_last_step_finishes_the_run(train, tamper):
    tamper(partial(at_step, 6, partial(signal.raise_signal, signal.SIGTERM)))
    train("run")
    assert status("run") == ("finished", 6)


def end_the_job_now(world):
    if world.rank == 1:
        os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()))


def test_the_end_of_a_slurm_job_stops_the_run_without_a_signal(train, tamper):
    tamper(end_the_job_now)
    assert train("run", *LAYOUT, ok=False).code == 75
    assert (status("run"), reason()) == (("stopped", 1), "the time limit")


@pytest.mark.parametrize(("length", "deadline"), [(3600, 3300), (200, 100)])
def test_a_job_stops_its_margin_early_but_trains_for_half_its_time(monkeypatch, tmp_path, length, deadline):
    monkeypatch.setattr(stopping, "_requests", set())
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(length))
    monkeypatch.setattr(time, "time", lambda: 0)
    watch = stopping.StopConditions(300, lambda: False)
    for now, stop in [(deadline - 1, None), (deadline + 1, stopping.BY_TIME)]:
        monkeypatch.setattr(time, "time", lambda now=now: now)
        assert stopping.STOPS[watch.poll()] is stop


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number", "code"), [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 75)])
def test_a_signal_to_the_command_saves(call, text, send, number, code):
    with endless_run(text) as process:
        send(process.pid, number)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == code
        wait_until(lambda: has_ended(process))
    assert_saved_its_last_step()


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_save(call, text):
    with endless_run(text, script=faulty("hold_saves")) as process:
        os.killpg(process.pid, signal.SIGINT)
        wait_until(Path("saving").exists)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130
        wait_until(lambda: has_ended(process))
    assert status("run")[0] == "stopped"


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGTERM, "SIGTERM"), pytest.param(signal.SIGUSR1, "the end of its launcher", marks=pytest.mark.slow)],
)
def test_a_signal_to_torchrun_gives_one_whole_checkpoint(train, text, number, cause):
    """torchrun passes TERM on. USR1 kills it, and would leave its ranks training for ever."""
    with endless_run(text, script=[*TORCHRUN, *faulty("hold_saves")]) as process:
        process.send_signal(number)
        wait_until(Path("saving").exists)
        Path("release").touch()
        wait_until(lambda: has_ended(process))
    assert_saved_its_last_step()
    assert reason() == cause
    train("run", ENDLESS, f"train.stop_at={steps_done() + 1}")


def test_ctrl_c_saves_though_it_has_ended_the_reader_of_the_output(call, text):
    arguments = shlex.join([*SMALL_RUN, f"data.path={text}", "run.dir=run", ENDLESS])
    with started("bash", "-c", f"{sys.executable} {ROOT}/train.py {arguments} 2>&1 | tee log") as process:
        wait_for_step(process, 2)
        os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: has_ended(process))
    assert_saved_its_last_step()


def signal_in_a_bad_step(world):
    at_step(3, partial(signal.raise_signal, signal.SIGTERM), world)
    compute = Trainer.compute_gradients
    Trainer.compute_gradients = lambda self, step, *rest: compute(self, step, *rest)._replace(
        **{"grad_norm": math.nan} if step == 3 else {}
    )


def test_a_stop_waits_for_a_step_that_can_be_saved(train, tamper):
    tamper(signal_in_a_bad_step)
    assert train("run", ok=False).code == 75
    assert checkpoints("run") == ["step_00000004"]
