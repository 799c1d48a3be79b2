"""Checkpoints that are written while training goes on, and those that are kept."""

import errno
import multiprocessing
import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from shardwright.files import is_locked
from shardwright.launch import command, run
from shardwright.training import tensor_store
from tests.launch.support import at_step, hold_the_writer, steps_done
from tests.support import (
    FOUR_MICRO_BATCHES,
    SMALL_RUN,
    assert_identical,
    checkpoints,
    column,
    status,
    stored_tensors,
    wait_until,
)

LAYOUT = ["parallel.data=2", "parallel.pipeline=2", "moe=deepseek", "model.num_moe_experts=4"]


def hold_saves_until_step_4(world):
    hold_the_writer()
    at_step(4, Path("release").touch, world)


def test_a_checkpoint_holds_its_own_step_though_training_has_gone_on(train, tamper):
    settings = [*LAYOUT, "checkpoint.every=2", "checkpoint.keep=3"]
    train("blocking", *settings, "checkpoint.background=false")
    tamper(hold_saves_until_step_4)
    train("run", *settings)
    for step in (2, 4, 6):
        assert_identical(stored_tensors("run", step), stored_tensors("blocking", step))


def die_with_the_writer_held(world):
    hold_the_writer()
    at_step(5, partial(wait_until, Path("saving").exists), world)
    at_step(6, partial(signal.raise_signal, signal.SIGKILL), world)


def test_the_old_checkpoint_stays_until_the_new_one_is_whole(train, tamper):
    settings = ["parallel.data=2", "checkpoint.every=2", "checkpoint.keep=1"]
    train("run", *settings, "train.stop_at=2")
    tamper(die_with_the_writer_held)
    train("run", *settings, ok=False)
    assert Path("saving").exists()
    assert (steps_done(), checkpoints("run")) == (5, ["step_00000002"])
    tamper(None)
    assert "Resuming from run/checkpoints/step_00000002" in train("run", *settings).out


def fill_rank_1s_disk(world):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if world.rank == 1:
        tensor_store._Writer.write_data = refuse


def test_a_failure_in_the_background_ends_the_run_long_before_the_next_save(train, tamper):
    settings = ["parallel.data=2", "train.steps=1000", FOUR_MICRO_BATCHES]
    train("run", *settings, "train.stop_at=19")
    tamper(fill_rank_1s_disk)
    result = train("run", *settings, "checkpoint.every=20", ok=False)
    assert "could not save run/checkpoints/step_00000020: [Errno 28] No space left on device" in result.err
    assert checkpoints("run") == ["step_00000019"]
    assert status("run") < ("failed", 40)


def test_milestones_outlast_the_last_few_and_their_setting(train):
    settings = ["train.steps=9", "checkpoint.every=2", "checkpoint.keep=2"]
    train("run", *settings, "checkpoint.milestone_every=3", "train.stop_at=5")
    assert checkpoints("run") == ["step_00000003", "step_00000004", "step_00000005"]
    Path("run/checkpoints/step_00000004/KEEP").touch()
    train("run", *settings)
    assert checkpoints("run") == [f"step_0000000{step}" for step in (3, 4, 8, 9)]


def train_in_a_new_group(arguments):
    """Run `train.py` in a warm process, and fork its ranks from it, since a new interpreter would cost ten seconds."""
    os.setsid()
    fork = multiprocessing.get_context("fork")
    run.warm_up, multiprocessing.get_context = lambda _: None, lambda _: fork
    sys.argv[1:] = arguments
    command.main()


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_no_bit(train, text):
    settings = ["parallel.data=2", "model.hidden_dropout=0.1", "train.steps=4000", "checkpoint.every=2"]
    settings += ["checkpoint.keep=1", "eval.every=7", FOUR_MICRO_BATCHES]
    arguments = [*SMALL_RUN, f"data.path={text}", "run.dir=run", *settings]
    draw, saves_cut_short = random.Random(0), 0
    for _ in range(20):
        goal = steps_done() + draw.randint(1, 6)
        process = multiprocessing.get_context("forkserver").Process(target=train_in_a_new_group, args=[arguments])
        process.start()
        try:
            wait_until(lambda goal=goal, process=process: steps_done() >= goal or not process.is_alive())
            time.sleep(draw.random() / 10)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        wait_until(lambda: not is_locked(Path("run/.lock")))  # which its ranks hold too
        saves_cut_short += any(Path("run/checkpoints").glob(".*.partial"))
    assert saves_cut_short > 0
    assert status("run")[0] == "running"
    last = steps_done() + 14
    settings.append(f"train.stop_at={last}")
    train("run", *settings)
    train("whole", *settings, "checkpoint.every=1000")
    for key in ("step", "loss", "val_loss"):
        assert column("run", key) == column("whole", key)
    assert_identical(stored_tensors("run", last), stored_tensors("whole", last))


def test_an_old_checkpoint_that_was_moved_away_and_linked_is_left_where_it_is(train):
    settings = ["checkpoint.every=2", "checkpoint.keep=1"]
    train("run", *settings, "train.stop_at=2")
    old = Path("run/checkpoints/step_00000002")
    old.symlink_to(old.rename("archive").absolute())
    train("run", *settings)
    assert checkpoints("run") == ["step_00000006"]
    assert Path("archive/checkpoint.json").exists()
