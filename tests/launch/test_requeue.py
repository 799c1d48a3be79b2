"""A job requeues after a fault that may pass, and not after a mistake."""

import errno
import os
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import yaml

from shardwright.conf.schema import ParallelConfig
from shardwright.data import storage
from shardwright.errors import TransientError, UserError
from shardwright.launch import job
from shardwright.launch.boards import FolderBoard
from shardwright.launch.failures import FailureLog, report_of
from shardwright.launch.local import run_ranks
from shardwright.training import state
from tests.data.web import web_server
from tests.support import small_config, wait_until


@pytest.fixture
def start_job(call, trained):
    """Start a job's task on this data. Returns what it printed, and whether its script would requeue it."""

    def start_job(path, *flags):
        trained("run")
        config = small_config()
        config = replace(config, data=replace(config.data, path=path), run=replace(config.run, dir="new"))
        Path("run/job.yaml").write_text(yaml.safe_dump(asdict(config)))
        Path("run/job.sh").touch()
        result = call(job.main, "run/job.yaml", *flags)
        assert result.code != 0
        return result.err, not Path("run/.refused").exists()

    return start_job


@pytest.mark.parametrize(("answer", "requeues"), [(503, True), (429, True), (403, False)])
def test_a_servers_answer(start_job, monkeypatch, answer, requeues):
    monkeypatch.setattr(storage, "LOOKUP_SECONDS", 0)
    with web_server() as server:
        server.failures, server.failure = 1000, answer
        printed, is_requeued = start_job(f"{server.url}/corpus")
    assert f"HTTP {answer}" in printed
    assert is_requeued == requeues


def test_a_node_whose_cuda_is_not_ready(start_job, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    printed, is_requeued = start_job("corpus", "--gpus")
    assert "cannot use them" in printed
    assert is_requeued


def errors_of_all_ranks(world, folder):
    def failing(error, ranks, **options):
        def action():
            if world.rank in ranks:
                raise error

        return lambda: world.on_all_ranks(action, **options)

    def in_a_stage():
        try:
            raise TransientError("HTTP 503")
        except UserError as error:
            raise UserError(f"in stage 2, {error}") from None

    (folder / f"{world.rank}/.metadata").mkdir(parents=True)  # which is an OSError to read
    actions = {
        "stale": failing(OSError(errno.ESTALE, os.strerror(errno.ESTALE)), [1]),
        "full": failing(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), [1]),
        "unmounted": failing(UserError("there is no file"), [1], is_alike=True),
        "mistyped": failing(UserError("there is no file"), [0, 1], is_alike=True),
        "reworded": lambda: world.on_all_ranks(in_a_stage),
        "unreadable": lambda: state.load(world, folder / str(world.rank), {}),
    }
    errors = {}
    for name, action in actions.items():
        with pytest.raises(UserError) as caught:
            action()
        errors[name] = caught.value
    return errors


def test_a_fault_on_one_rank_stays_transient_up_to_the_verdict(tmp_path):
    transient = set()
    for name, error in run_ranks(ParallelConfig(data=2), errors_of_all_ranks, tmp_path)[0].items():
        (tmp_path / name).mkdir()
        log = FailureLog(FolderBoard(tmp_path / name), "ab")
        log.post(report_of(0, error))
        wait_until(log.verdict)
        if isinstance(log.verdict(), TransientError):
            transient.add(name)
    assert transient == {"stale", "unmounted", "reworded", "unreadable"}
