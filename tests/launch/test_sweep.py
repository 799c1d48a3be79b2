"""Hydra's -m."""

import math
import os
import signal
from functools import partial
from pathlib import Path

import pytest
from hydra._internal.hydra import Hydra

from shardwright.launch import command, run
from shardwright.tools import verify
from shardwright.training import stopping
from tests.launch.support import FAULTS, at_step
from tests.support import SMALL_RUN, assert_identical, column, pretrain_after, status, stored_tensors


@pytest.fixture
def sweep(call, text):
    return partial(call, command.main, "-m", *SMALL_RUN, f"data.path={text}", "run.dir=sweep")


def crash_seed_2(world, start):
    return pretrain_after(FAULTS["crash"] if start.config.seed == 2 else None, world, start)


def test_a_failed_trial_leaves_the_others_as_they_are_alone_and_only_it_is_done_again(sweep, train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(run, "train_rank", crash_seed_2)
        result = sweep("seed=1,2,3", "parallel.data=2")
    assert result.code == 1
    assert "1 of 3 trials failed" in result.err
    for seed in (1, 3):
        train(f"alone{seed}", f"seed={seed}", "parallel.data=2")
        assert column(f"sweep/seed_{seed}") == column(f"alone{seed}")
        assert_identical(stored_tensors(f"sweep/seed_{seed}", 6), stored_tensors(f"alone{seed}", 6))
    best = sorted(["seed_1", "seed_3"], key=lambda name: column(f"sweep/{name}", "val_loss")[-1])
    table = [line.split()[:2] for line in result.out.splitlines() if line.startswith("seed_")]
    assert table[:3] == [[best[0], "finished"], [best[1], "finished"], ["seed_2", "failed"]]
    assert "ZeroDivisionError: the first cause" in result.out

    logs = {name: Path("sweep", name, "train.log").read_text() for name in best}
    assert sweep("seed=1,2,3,4", "parallel.data=2").code == 0
    assert [status(f"sweep/seed_{seed}") for seed in (2, 4)] == [("finished", 6)] * 2
    assert logs == {name: Path("sweep", name, "train.log").read_text() for name in best}


@pytest.mark.parametrize(
    ("overrides", "messages"),
    [
        (["parallel.tensor=1,3,5"], ["- tensor_3: the config is not valid", "- tensor_5: "]),
        (["seed=1,2", "+optim.lrr=1"], ["- all trials: ", "nearest is optim.lr"]),
        (["train.seq_length=16,100000"], ["- seq_length_100000: ", "one sample needs"]),
        (["optim=cosine,nothing"], ["optim/nothing"]),
    ],
)
def test_all_trials_are_checked_before_the_first_starts(sweep, overrides, messages):
    result = sweep(*overrides)
    assert result.code == 1
    assert all(message in result.err for message in messages), result.err
    assert list(Path().iterdir()) == []


def test_a_sweep_is_named_by_what_is_fixed_and_a_trial_by_all_that_varies(call):
    varied = ["optim=wsd,linear", "train.steps=5,6", "seed=3", "+exp=tiny"]
    result = call(command.main, "-m", *varied, "launcher=slurm", "launcher.dry_run=true")
    folders = [line.removeprefix(f"run={Path.cwd()}/") for line in result.out.splitlines() if line.startswith("run=")]
    trials = [f"optim_{name}-steps_{steps}" for name in ("wsd", "linear") for steps in (5, 6)]
    assert folders == [f"runs/tiny-seed_3-sweep_optim_steps/{trial}" for trial in trials]


def test_a_sweeper_gets_each_validation_loss_also_in_batches(sweep, monkeypatch):
    returned, search = [], Hydra.multirun
    monkeypatch.setattr(Hydra, "multirun", lambda *words, **named: returned.extend(search(*words, **named)))
    assert sweep("optim.lr=0.01,1e30,0.02", "hydra.sweeper.max_batch_size=2").code == 1
    first, last = (column(f"sweep/lr_{lr}", "val_loss")[-1] for lr in (0.01, 0.02))
    assert [[job.return_value for job in batch] for batch in returned] == [[first, math.inf], [last]]


def test_a_signal_stops_the_whole_sweep(sweep, tamper):
    tamper(partial(at_step, 2, partial(signal.raise_signal, signal.SIGTERM)))
    assert sweep("seed=1,2").code == 75
    assert [(path.name, status(path)) for path in Path("sweep").iterdir()] == [("seed_1", ("stopped", 2))]


def test_so_does_one_that_comes_too_late_for_its_trial(sweep, tamper, monkeypatch):
    monkeypatch.setattr(stopping, "_requests", set())
    tamper(partial(at_step, 6, partial(os.kill, os.getpid(), signal.SIGTERM)))
    assert sweep("seed=1,2").code == 75
    assert [(path.name, status(path)) for path in Path("sweep").iterdir()] == [("seed_1", ("finished", 6))]


def test_only_train_sweeps_and_not_as_a_rank(call, sweep, monkeypatch):
    assert "only `shardwright train` sweeps" in call(verify.main, "-m", "seed=1,2").err
    monkeypatch.setattr(stopping, "listen", lambda numbers: None)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "not under torchrun" in sweep("seed=1,2").err
