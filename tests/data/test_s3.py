"""Against a real S3 server, SeaweedFS, started here on loopback."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.data.support import contents
from tests.support import FOUR_LAYERS, FOUR_MICRO_BATCHES, ROOT, SMALL_RUN, column, python, wait_until

pytestmark = pytest.mark.s3


def test_raw_text_is_prepared_from_a_bucket(s3_server, prepare, text, tokenizer):
    Path("raw/deep").mkdir(parents=True)
    for name in ("raw/0.jsonl", "raw/1.jsonl", "raw/deep/2.jsonl"):
        Path(name).write_bytes(text.read_bytes()[: text.read_bytes().index(b"\n", 999 * int(name[-7]))])
    prepare("raw")
    s3_server.client.put("raw", "bucket/raw", recursive=True)
    for out, inputs in {"folder": ["raw"], "patterns": ["raw/{0..1}.jsonl", "raw/*/*.jsonl"]}.items():
        arguments = [*(f"s3://bucket/{name}" for name in inputs), "--out", out, "--tokenizer", tokenizer]
        result = python(ROOT / "tools/prepare.py", *arguments, env=s3_server.environment)
        assert (result.code, result.err) == (0, "")
        assert contents(Path(out)) == contents(Path("out"))


def test_a_run_from_a_bucket_equals_the_run_from_disk_and_rides_out_a_restart(s3_server, prepare, train, text):
    prepare(text, "--shard-tokens", 1500)
    s3_server.client.put("out", "bucket/prepared", recursive=True)
    settings = ["parallel.data=2", "train.steps=150", FOUR_LAYERS, FOUR_MICRO_BATCHES]  # to outlast stopping the server
    train("disk", "data.path=out", *settings)

    command = [sys.executable, ROOT / "train.py", *SMALL_RUN, *settings, "data.path=s3://bucket/prepared"]
    with subprocess.Popen([*command, "run.dir=run"], env=s3_server.environment, stderr=subprocess.PIPE) as process:
        metrics = Path("run/metrics.jsonl")
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size))
        s3_server.stop()
        time.sleep(5)
        steps_when_down = len(column("run"))
        s3_server.start()
        assert (process.communicate(timeout=600)[1], process.returncode) == (b"", 0)
    wait_until(lambda: s3_server.accepts_writes("bucket"))
    assert steps_when_down < 150
    assert (column("run"), column("run", "val_loss")) == (column("disk"), column("disk", "val_loss"))

    wrong_key = s3_server.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "Check the address and your credentials" in python(*command[1:], env=wrong_key).err
