"""Against a real S3 server, SeaweedFS, started here on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

from tests.data.support import contents
from tests.support import FOUR_LAYERS, FOUR_MICRO_BATCHES, ROOT, SMALL_RUN, column, python, wait_until

pytestmark = pytest.mark.s3
KEY = "not-a-secret"


def free_ports():
    """Below the ephemeral range, from which any program's next socket could take one while the server is down."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in range(first_ephemeral - 1, 1023, -1):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


class Server:
    def __init__(self, folder):
        free = list(islice(free_ports(), 8))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": KEY}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.folder, self.url = folder, f"http://127.0.0.1:{free[0]}"
        self.command = [
            *["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"],
            *["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-volume.max=20"],
            *[f"-{name}={port}" for name, port in zip(names, free, strict=True)],
        ]
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)

    def stop(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        self.process.kill()  # it ignores TERM
        self.process.wait()

    def upload(self, local, remote):
        import s3fs

        client = s3fs.S3FileSystem(key=KEY, secret=KEY, endpoint_url=self.url)

        def succeeds():
            with suppress(Exception):  # until it has started
                client.makedirs("corpora", exist_ok=True)
                return client.put(str(local), remote, recursive=True)

        wait_until(succeeds)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


def test_raw_text_is_prepared_from_a_bucket(server, prepare, text, tokenizer):
    Path("raw/deep").mkdir(parents=True)
    for name in ("raw/0.jsonl", "raw/1.jsonl", "raw/deep/2.jsonl"):
        Path(name).write_bytes(text.read_bytes()[: text.read_bytes().index(b"\n", 999 * int(name[-7]))])
    prepare("raw")
    server.upload("raw", "corpora/raw")
    for out, inputs in {"folder": ["raw"], "patterns": ["raw/{0..1}.jsonl", "raw/*/*.jsonl"]}.items():
        arguments = [*(f"s3://corpora/{name}" for name in inputs), "--out", out, "--tokenizer", tokenizer]
        result = python(ROOT / "tools/prepare.py", *arguments, env=server.environment)
        assert (result.code, result.err) == (0, "")
        assert contents(Path(out)) == contents(Path("out"))


def test_a_run_from_a_bucket_equals_the_run_from_disk_and_rides_out_a_restart(server, prepare, train, text):
    prepare(text, "--shard-tokens", 1500)
    server.upload("out", "corpora/prepared")
    settings = ["parallel.data=2", "train.steps=150", FOUR_LAYERS, FOUR_MICRO_BATCHES]  # to outlast stopping the server
    train("disk", "data.path=out", *settings)

    command = [sys.executable, ROOT / "train.py", *SMALL_RUN, *settings, "data.path=s3://corpora/prepared"]
    with subprocess.Popen([*command, "run.dir=run"], env=server.environment, stderr=subprocess.PIPE) as process:
        metrics = Path("run/metrics.jsonl")
        wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size))
        server.stop()
        time.sleep(5)
        steps_when_down = len(column("run"))
        server.start()
        assert (process.communicate(timeout=600)[1], process.returncode) == (b"", 0)
    assert steps_when_down < 150
    assert (column("run"), column("run", "val_loss")) == (column("disk"), column("disk", "val_loss"))

    wrong_key = server.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "Check the address and your credentials" in python(*command[1:], env=wrong_key).err
