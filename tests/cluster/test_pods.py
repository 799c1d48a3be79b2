"""The manifest's own command, on two hosts that have only an S3 server in common."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from benchmarks.s3_server import Server
from shardwright.tools import prepare
from tests.convert.families import difference, our_logits, their_logits
from tests.launch.support import ENDLESS, offspring, started
from tests.launch.test_manifest import expanded
from tests.support import ROOT, SMALL_RUN, assert_identical, checkpoints, column, status, stored_tensors, wait_until

RUN = [*SMALL_RUN, ENDLESS, "train.deterministic=true", "model.hidden_dropout=0.1", "checkpoint.every=2"]
RUN += ["checkpoint.keep=1", "eval.every=7", "model.activation=swiglu", "model.bias=false", "optim.lr=1e-3"]
RUN += ["model.normalization=rmsnorm", "model.position_embedding_type=rope"]
JOB = ["launcher=kubernetes", "launcher.container=ours", "launcher.nodes=2", "launcher.gpus_per_node=0"]
JOB += [f"launcher.python={sys.executable}", "run.dir=s3://runs/run", "data.path=s3://runs/corpus"]
JOB += ["run.lease_seconds=6", "launcher.max_restarts=9"]
LAYOUTS = ["parallel.data=2", "parallel.pipeline=2"]
OWN_DISK = "/mnt"
WITH_THE_CLIENT = """
import s3fs, time
client = s3fs.S3FileSystem()
for _ in range(600):
    try:
        {}
        break
    except Exception:
        time.sleep(0.5)
"""


class Cluster:
    """Does Kubernetes' part: it starts a pod on an empty disk, with the variables of the manifest and a Secret."""

    def __init__(self, hosts, server, stack, log):
        self.hosts, self.server, self.stack, self.log, self.pods = hosts, server, stack, log, {}

    def apply(self, *settings):
        _, job = yaml.safe_load_all(self.python(ROOT / "train.py", *RUN, *JOB, *settings, "launcher.dry_run=true"))
        (self.container,) = job["spec"]["template"]["spec"]["containers"]
        name = job["metadata"]["name"]
        for index, host in enumerate(self.hosts):
            host.run("sh", "-c", f"echo 10.0.0.1 {name}-0.{name} >> /etc/hosts")
            self.replace(index)

    def kill(self, index):
        while index in self.pods and (pids := offspring(self.pods[index])):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def replace(self, index):
        self.kill(index)
        host = self.hosts[index]
        host.run("mount", "-t", "tmpfs", "none", OWN_DISK)
        variables = self.server.variables | {"JOB_COMPLETION_INDEX": str(index)}
        variables |= dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], OWN_DISK)
        variables |= {entry["name"]: expanded(entry["value"], variables) for entry in self.container["env"]}
        command = [expanded(word, variables) for word in self.container["command"]]
        in_its_disk = "env", f"--chdir={OWN_DISK}"
        self.pods[index] = self.stack.enter_context(
            started(*host.enter, *in_its_disk, *command, errors=self.log, **variables)
        )

    def steps_done(self):
        """Count the rows of metrics on the first pod's own disk."""
        assert [pod.poll() for pod in self.pods.values()] == [None, None], Path(self.log.name).read_text()
        disk = Path(f"/proc/{self.hosts[0].pid}/root{OWN_DISK}")
        with suppress(OSError):
            return sum(path.read_bytes().count(b"\n") for path in disk.glob("shardwright/runs/*/records/metrics.jsonl"))
        return 0

    def wait_for_steps(self, count):
        """A start takes its rows back to its checkpoint's, so this waits until they have grown that many times."""
        for _ in range(count):
            seen = [self.steps_done()]
            wait_until(lambda seen=seen: seen.append(self.steps_done()) or 0 < seen[-2] < seen[-1], pause=0.01)

    def python(self, *arguments):
        command = self.hosts[1].command(sys.executable, *arguments)
        done = subprocess.run(command, env=self.server.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.mark.parametrize(
    "kills", [pytest.param(3, marks=pytest.mark.cluster), pytest.param(50, marks=[pytest.mark.slow, pytest.mark.long])]
)
def test_kills_restarts_and_other_layouts_change_no_bit(kills, hosts, call, train, text, tokenizer, tmp_path):
    assert call(prepare.main, text, "--out", "corpus", "--tokenizer", tokenizer).code == 0
    (tmp_path / "server").mkdir()
    server, draw = Server(tmp_path / "server", "10.0.0.2", hosts[1].enter), random.Random(0)
    with ExitStack() as stack:
        server.start()
        stack.callback(server.stop)
        cluster = Cluster(hosts, server, stack, stack.enter_context(Path("pods.log").open("a")))
        upload = "client.makedirs('runs', exist_ok=True); client.put('corpus/', 'runs/corpus/', recursive=True)"
        cluster.python("-c", WITH_THE_CLIENT.format(upload))
        cluster.apply(LAYOUTS[0])
        for number in range(kills):
            if number > 3 and draw.random() < 0.25:  # during start-up
                time.sleep(draw.uniform(0, 15))
            else:  # With a save every two steps, one is nearly always under way.
                cluster.wait_for_steps(draw.randint(3, 9))
                time.sleep(draw.random() / 5)
            if number % 10 == 1:
                server.stop()
                cluster.kill(1)
                server.start()
                cluster.python("-c", WITH_THE_CLIENT.format("client.pipe_file('runs/probe', bytes(10_000))"))
                cluster.replace(1)
            elif number % 5 == 2:
                cluster.apply(LAYOUTS[(number // 5 + 1) % 2])
            else:
                cluster.replace(draw.randrange(2) if number else 0)

        # An eviction saves, and both pods ask to be replaced.
        cluster.wait_for_steps(3)
        for pod in cluster.pods.values():
            pod.terminate()
        assert [pod.wait(120) for pod in cluster.pods.values()] == [os.EX_TEMPFAIL] * 2
        cluster.python("-c", WITH_THE_CLIENT.format("client.get('runs/run/', 'evicted/', recursive=True)"))
        state, step = status("evicted")
        assert (state, checkpoints("evicted")[-1]) == ("stopped", f"step_{step:08}")

        end = f"train.stop_at={step + 3}"
        cluster.apply(LAYOUTS[0], end)
        assert [pod.wait(200) for pod in cluster.pods.values()] == [0, 0]
        cluster.replace(1)  # This one was lost just as it ended, and has no peer left to wait for.
        assert cluster.pods[1].wait(60) == 0
        cluster.python(ROOT / "tools/convert.py", "s3://runs/run", "s3://runs/hf", "--to=hf", "--no-verify")
        download = "[client.get(f'runs/{name}/', f'{name}/', recursive=True) for name in ('run', 'hf')]"
        cluster.python("-c", WITH_THE_CLIENT.format(download))

    train("whole", "data.path=corpus", end, "checkpoint.every=1000", settings=RUN)
    assert (column("run"), column("run", "val_loss")) == (column("whole"), column("whole", "val_loss"))
    assert_identical(stored_tensors("run", step + 3), stored_tensors("whole", step + 3))
    assert len(checkpoints("run")) <= 2
    assert difference(their_logits(Path("hf")), our_logits("whole")) < 1e-4
    print(f"{step + 3} steps; {Path('run/train.log').read_text().count('Resuming')} resumes")
