"""When a rank dies or hangs the job ends, and first says which rank that was."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from shardwright.conf.schema import ParallelConfig
from shardwright.launch import failures
from shardwright.launch.boards import FolderBoard
from shardwright.launch.environment import first_host
from shardwright.launch.failures import FailureLog, FailureReport, report_of
from shardwright.launch.local import run_ranks
from shardwright.launch.watchdog import longest_wait
from shardwright.parallel.mcore import parallel_state
from tests.launch.support import FAULTS, HOST, TORCHRUN, at_step, faulty, has_ended, started
from tests.support import SMALL_RUN, status, wait_until

BLAMED = f"error: rank 1 on {HOST} "
SIGNS = {
    "crash": ("failed:\nTraceback", "ZeroDivisionError: the first cause"),
    "hang": ("hangs.", "in read_a_dead_disk"),
    "freeze": ("has died or does not answer", "No step has ended"),
}


def assert_blames_rank_1(printed, beginning, detail):
    assert printed.startswith(BLAMED + beginning), printed
    assert detail in printed
    assert status("run") == ("failed", 2)
    assert printed.startswith("error: " + json.loads(Path("run/status.json").read_text())["reason"])


@pytest.mark.parametrize("fault", ["crash", "hang", "kill", pytest.param("freeze", marks=pytest.mark.slow)])
def test_the_rank_at_fault_is_named(train, tamper, fault):
    tamper(FAULTS[fault])
    result = train("run", "parallel.data=2", "parallel.pipeline=2", "run.timeout=4", ok=None)
    assert result.code == 70
    assert_blames_rank_1(result.err, *SIGNS.get(fault, ("was killed by SIGKILL", "If memory ran out")))


@pytest.mark.slow
def test_a_rank_that_waits_in_a_layers_collective_is_not_blamed(train, tamper):
    tamper(FAULTS["hang"])
    result = train("run", "parallel.tensor=2", "parallel.sequence=true", "run.timeout=4", ok=None)
    assert_blames_rank_1(result.err, *SIGNS["hang"])


@pytest.mark.parametrize("fault", ["crash", pytest.param("hang", marks=pytest.mark.slow)])
def test_under_torchrun_too_and_no_rank_is_left(call, text, fault):
    arguments = [*SMALL_RUN, f"data.path={text}", "run.dir=run", "run.timeout=6"]
    with started(sys.executable, *TORCHRUN, *faulty(fault), *arguments) as process:
        printed = process.stderr.read()
        assert process.wait() != 0
        wait_until(lambda: has_ended(process))
    assert_blames_rank_1(printed, *SIGNS[fault])
    assert printed.count("error: rank") == 1


def work_slowly():
    time.sleep(1.5)
    time.sleep(1.5)
    time.sleep(1.5)
    time.sleep(1.5)


def test_slow_work_that_moves_is_no_hang(train, tamper):
    tamper(partial(at_step, 2, work_slowly))
    train("run", "run.timeout=4")


def work_for_long():
    for _ in range(7):
        time.sleep(0.7)
        time.sleep(0.7)


def test_a_stage_that_waits_for_anothers_slow_work_does_not_hang(train, tamper):
    tamper(partial(at_step, 2, work_for_long, only_rank=0))
    train("run", "parallel.pipeline=2", "run.timeout=6")


def waits_of(world):
    groups = [torch.distributed.group.WORLD, parallel_state.get_pipeline_model_parallel_group()]
    timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]
    return min(*timeouts, groups[0].get_group_store().timeout).total_seconds()


def test_pytorch_lets_a_stage_wait_for_all_the_others():
    layout = ParallelConfig(data=1, pipeline=2)
    assert min(run_ranks(layout, waits_of, timeout=100)) > longest_wait(100, layout) >= 2 * 100


@pytest.mark.parametrize(
    ("reports", "message"),
    [
        ([("waits", "x"), ("crash", "failed: later"), ("crash", "failed: first")], "rank 2 on c failed: first"),
        ([("hangs", "in a kernel"), ("hangs", "reading"), ("hangs", "in a kernel")], "rank 1 on b hangs"),
        ([("waits", "x"), ("waits", "x")], "rank 2 on c has died"),
        ([("waits", "x")] * 3, "all ranks are alive, and have lost touch with each other. The network between a, b, c"),
    ],
)
def test_the_verdict(tmp_path, monkeypatch, reports, message):
    monkeypatch.setattr(failures, "SECONDS_TO_ANSWER", 0)
    board = FailureLog(FolderBoard(tmp_path), "abc")
    assert board.verdict() is None
    for rank, (kind, text) in enumerate(reports):
        board.post(FailureReport(rank, kind, text, 10 - rank))
    wait_until(board.verdict)
    assert str(board.verdict()).startswith(message)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("n1", "n1"),
        ("a,b", "a"),
        ("gpu[07-09,12],cpu1", "gpu07"),
        ("r[2,4]-n[01-16].ib", "r2-n01.ib"),
        ("x,n[1-2]", "x"),
    ],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_running_out_of_gpu_memory_comes_with_advice():
    text = report_of(3, torch.OutOfMemoryError("CUDA out of memory.")).text
    assert "CUDA out of memory. To need less, lower train.micro_batch_size" in text
    assert "To need less" not in report_of(3, RuntimeError("other")).text
