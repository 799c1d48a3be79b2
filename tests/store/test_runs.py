"""Runs that live in a bucket, against the same runs on a disk."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from torch.distributed.checkpoint import FileSystemReader

from benchmarks.s3_server import KEY, READ_ONLY_KEY
from shardwright.store.url_path import UrlPath, path_of
from shardwright.stored.checkpoint import list_checkpoints
from shardwright.training import tensor_store
from shardwright.training.run_folder import read_status
from tests.launch.support import ENDLESS, at_step, started
from tests.support import (
    ANY_LENGTH,
    ROOT,
    SMALL_RUN,
    assert_identical,
    checkpoints,
    column,
    status,
    stored_tensors,
    wait_until,
)

pytestmark = pytest.mark.s3


def in_small_tiles_and_files(world):
    from shardwright.store.folders import BucketStore

    tensor_store.SMALLEST_TILE, BucketStore.file_bytes = 256, 20_000


def test_stages_a_stop_a_resume_on_other_layouts_and_a_fork_have_the_bits_of_a_disk(bucket, train):
    stages = "stages=[{steps:4},{steps:4,train:{seq_length:8}}]"
    settings = [*ANY_LENGTH, stages, "train.deterministic=true", "checkpoint.every=1", "checkpoint.keep=1"]
    options = {"settings": settings, "tampered": in_small_tiles_and_files}
    train("disk", settings=settings)

    (bucket.path / "run/STOP").touch()
    assert "stopping, because of its STOP file" in bucket.train("run", "parallel.data=2", **options).out
    assert not (bucket.path / "run/STOP").exists()
    (bucket.path / "run/checkpoints/step_00000001/notes.txt").write_bytes(b"mine")
    (bucket.path / "run/checkpoints/step_00000099/__0_0.distcp").write_bytes(b"a copy that is still being uploaded")
    bucket.train("run", "parallel.pipeline=2", "train.stop_at=5", "logger=tensorboard", "train.profile=3", **options)
    bucket.train("fork", f"resume_from={bucket.url}/run", **options)
    log = bucket.train("run", **options).out
    assert f"Resuming from {bucket.url}/run/checkpoints/step_00000005" in log
    assert "STOP file" in log  # the first start's lines are still there

    run = bucket.download("run")
    assert status(run) == ("finished", 8)
    assert (column(run), column(run, "val_loss")[-1]) == (column("disk"), column("disk", "val_loss")[-1])
    for folder in (run, bucket.download("fork")):
        assert_identical(stored_tensors(folder, 8), stored_tensors("disk", 8))
    assert checkpoints(run) == sorted(["step_00000001", *checkpoints("disk"), "step_00000099"])
    assert [path.name for path in (run / "checkpoints/step_00000001").iterdir()] == ["notes.txt"]
    last = run / "checkpoints/step_00000008"
    assert len(list(last.glob("*.distcp"))) > 3
    chunks = FileSystemReader(last).read_metadata().state_dict_metadata["weight/decoder.layers.0.mlp.fc2.weight"].chunks
    assert len({chunk.offsets[1] for chunk in chunks}) == 8
    assert list(run.rglob("events.out.tfevents.*"))
    assert len(list((run / "profile").iterdir())) == 2
    assert not any(KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert not list(Path().glob("s3*"))

    # Tensor ranks read strips of the tiles, and a download is a run like any other.
    bucket.train("split", f"resume_from={bucket.url}/run/checkpoints/step_00000004", "parallel.tensor=2", **options)
    assert column(bucket.download("split")) == pytest.approx(column("disk")[4:], rel=1e-5)


def fail_to_write(steps, world):
    """While the newest step is among `steps`, the store takes no tensors from rank 1."""
    from shardwright.training.trainer import Trainer

    step, uploading, current = Trainer.step, UrlPath.uploading, []

    def noted(self, number, *arguments):
        current.append(number)
        time.sleep(0.1)
        return step(self, number, *arguments)

    def refusing(path):
        if world.rank == 1 and current[-1] in steps:
            raise OSError("the store is down")
        return uploading(path)

    Trainer.step, UrlPath.uploading = noted, refusing


def test_a_failed_save_is_retried_while_training_goes_on_and_ends_the_run_only_after_the_limit(bucket):
    settings = ["parallel.data=2", "checkpoint.every=10", "checkpoint.keep=9"]
    log = bucket.train("run", *settings, "train.steps=41", tampered=partial(fail_to_write, range(10, 35))).out
    assert "the store is down (on rank 1). It is tried again for up to 1,800 s in all. At risk: steps 1 to" in log
    steps = [int(path.name[-8:]) for path in list_checkpoints(bucket.path / "run")]
    assert (steps[0], steps[-1]) == (10, 41)
    assert 30 not in steps

    limit = "checkpoint.retry_seconds=2"
    result = bucket.train("ends", *settings, ENDLESS, limit, tampered=partial(fail_to_write, range(20, 999)), ok=False)
    assert "This job's steps 11 to " in result.err
    run = bucket.download("ends")
    assert checkpoints(run) == ["step_00000010"]
    assert status(run) > ("failed", 25)


def lose_an_answer(world):
    write, lost = UrlPath.write_bytes, []

    def unanswered(path, content):
        write(path, content)
        if path.name == "checkpoint.json" and not lost:
            lost.append(path)
            raise OSError("no answer")

    UrlPath.write_bytes = unanswered


def test_a_checkpoint_whose_answer_was_lost_is_not_written_again(bucket):
    assert "no answer" in bucket.train("run", "train.steps=1", tampered=lose_an_answer).out
    assert len(list((bucket.path / "run/checkpoints/step_00000001").glob("*.distcp"))) == 1


def take_over(url, world):
    """Stand for a job that has taken the lease while this one was frozen in step 3."""

    def freeze():
        (path_of(url) / ".lease/000000999999-abc").write_bytes(b'{"host": "far", "seconds": 60}')
        time.sleep(4)

    at_step(3, freeze, world)


def test_a_job_that_has_lost_its_lease_publishes_nothing(bucket):
    settings = ["train.steps=3", "run.lease_seconds=4"]
    result = bucket.train("run", *settings, tampered=partial(take_over, f"{bucket.url}/run"), ok=False)
    assert "another job has taken over" in result.err
    assert list((bucket.path / "run/checkpoints").iterdir()) == []
    assert read_status(bucket.path / "run")["state"] == "running"


def test_two_jobs_that_start_at_once_never_both_train_and_the_one_rides_out_a_restart(bucket, text, tmp_path):
    command = [sys.executable, ROOT / "train.py", *SMALL_RUN, f"data.path={text}", f"run.dir={bucket.url}/run"]
    command += [ENDLESS, "checkpoint.every=20", "run.lease_seconds=12"]
    with (
        started(*command, XDG_CACHE_HOME=str(tmp_path / "a")) as first,
        started(*command, XDG_CACHE_HOME=str(tmp_path / "b")) as second,
    ):
        wait_until(lambda: first.poll() is not None or second.poll() is not None)
        (loser, winner), (idle, busy) = ((first, second), "ab") if first.poll() else ((second, first), "ba")
        assert "another process is training" in loser.stderr.read()
        assert not list((tmp_path / idle).rglob("metrics.jsonl"))

        wait_until(lambda: list_checkpoints(bucket.path / "run"))
        bucket.server.stop()
        time.sleep(3)
        bucket.server.start()
        wait_until(lambda: bucket.server.accepts_writes("bucket"))
        (bucket.path / "run/STOP").touch()
        assert (winner.wait(300), winner.stderr.read()) == (0, "")
    run = bucket.download("run")
    (mirror,) = (tmp_path / busy).rglob("metrics.jsonl")
    assert (run / "metrics.jsonl").read_bytes() == mirror.read_bytes()
    assert status(run) == ("stopped", len(column(run)))
    assert json.loads((run / "status.json").read_text())["checkpoint"] == f"step_{len(column(run)):08}"


@pytest.mark.parametrize(
    ("variables", "url", "message"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "s3://bucket/run", "Unable to locate credentials"),
        ({"AWS_SECRET_ACCESS_KEY": "hush"}, "s3://bucket/run", "Check the address and your credentials"),
        (dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], READ_ONLY_KEY), "s3://bucket/run", "the rights"),
        (dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], READ_ONLY_KEY), "s3://absent/run", "absent"),
    ],
)
def test_a_store_that_cannot_be_written_is_found_before_step_1(variables, url, message, bucket, train, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = train("run", f"run.dir={url}", ok=False)
    assert message in result.err
    assert "step 1" not in result.out
    assert not any(secret in result.err for secret in ("hush", KEY, READ_ONLY_KEY))
