"""The program of each pod of a Kubernetes Job. It starts this node's ranks, and starts them again after a failure.

Kubernetes replaces only a pod that is lost. The other pods keep their nodes, and wait here for the new one.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from shardwright.conf.schema import Config
from shardwright.errors import RankError, UserError, reported
from shardwright.launch.batch_script import FROZEN, REFUSAL
from shardwright.launch.meeting import Peers, gather_pods, join_pods
from shardwright.progress import say
from shardwright.stored.checkpoint import step_path
from shardwright.stored.migrations.configs import stored_config
from shardwright.training import stopping
from shardwright.training.run_folder import read_status
from shardwright.training.start import run_folder

CONFIG_VARIABLE = "SHARDWRIGHT_CONFIG"
MEETING_PORT = 29499
RANKS_PORT = 29500
REFUSED = UserError.exit_status  # The manifest makes the whole Job fail on this exit status.
_SECONDS_TO_EXPLAIN = 20  # After a failure, the ranks get this long to name its cause before they are killed.
_SECONDS_AFTER_A_SETBACK = 20  # This gives a server that is down the time to come back.
_STATUS_SECONDS = 30  # A pod that waits for the others looks this often whether the run has ended.


class Pod:
    """One node of a run. `folder` is an empty folder on its own disk."""

    def __init__(self, frozen: str, index: int, pods: int, first_pod: str, folder: Path) -> None:
        self._config: Config = stored_config(yaml.safe_load(frozen))
        self._index = index
        self._pods = pods
        self._first_pod = first_pod
        self._folder = folder
        self._next_look = 0.0
        self._first_status = self._status()
        (folder / FROZEN).write_text(frozen, encoding="utf-8")

    def run(self, max_restarts: int) -> int:
        """Train until the run ends or this pod is told to, and return the pod's exit status."""
        setbacks = 0
        while peers := self._meet():
            checkpoint = self._status().get("checkpoint")
            status = self._run_ranks(peers)
            if status == 0:
                return 0
            if (self._folder / REFUSAL).exists():
                return REFUSED
            # Only the first pod knows whether any pod was lost, so it alone ends a crash loop.
            if self._status().get("checkpoint", checkpoint) != checkpoint:
                setbacks = 0
            elif self._index == 0 and status != os.EX_TEMPFAIL and not peers.has_lost_a_pod:
                setbacks += 1
                if setbacks > max_restarts and not stopping.requested():
                    raise UserError(f"giving up: {setbacks} start(s) in a row saved no checkpoint.")
                _pause(setbacks * _SECONDS_AFTER_A_SETBACK)
        return os.EX_TEMPFAIL if stopping.requested() else 0

    def _meet(self) -> Peers | None:
        """Wait for the other pods. Return None if this pod is told to end, or the others have ended the run."""
        if self._gives_up():
            return None
        say(f"Pod {self._index} is waiting until all {self._pods} pod(s) are there")
        if self._index == 0:
            return gather_pods(MEETING_PORT, self._pods, self._gives_up)
        return join_pods(self._first_pod, MEETING_PORT, self._index, self._gives_up)

    def _gives_up(self) -> bool:
        if stopping.requested():
            return True
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _STATUS_SECONDS
        # Kubernetes does not start a pod again that has succeeded, so its peers would wait for it in vain.
        status = self._status()
        train = self._config.train
        last = step_path(run_folder(self._config), train.stop_at or train.steps).name
        is_complete = status.get("state") in ("finished", "stopped") and status.get("checkpoint") == last
        was_stopped_now = self._first_status not in ({}, status) and status.get("reason") == stopping.BY_FILE.cause
        has_ended = is_complete or was_stopped_now
        if has_ended:
            say(f"{self._config.run.dir} is at step {status['step']:,}. There is nothing to do.")
        return has_ended

    def _status(self) -> dict:
        """Read the run's status.json. If that fails, return nothing, and the ranks will say why."""
        try:
            return read_status(run_folder(self._config))
        except FileNotFoundError:  # The run is new.
            return {"checkpoint": None}
        except (OSError, UserError):
            return {}

    def _run_ranks(self, peers: Peers) -> int:
        """Start this pod's ranks, pass a request to stop on to them, and return their worst exit status."""
        ranks = self._start_ranks()
        has_passed_on = False
        deadline = None
        while None in (statuses := [rank.poll() for rank in ranks]):
            peers.poll()
            if stopping.requested() and not has_passed_on:
                has_passed_on = True
                for rank in ranks:
                    rank.send_signal(signal.SIGTERM)
            if deadline is None and (peers.has_failure or set(statuses) - {None, 0, os.EX_TEMPFAIL}):
                deadline = time.monotonic() + _SECONDS_TO_EXPLAIN
                peers.leave(is_well=False)
            if deadline and time.monotonic() > deadline:
                for rank in ranks:
                    rank.kill()
        peers.poll(seconds=0)
        is_well = set(statuses) <= {0, os.EX_TEMPFAIL}
        peers.leave(is_well)
        return max(filter(None, statuses), default=0) if is_well else RankError.exit_status

    def _start_ranks(self) -> list[subprocess.Popen[bytes]]:
        world_size = self._config.parallel.world_size
        count = world_size // self._pods
        command = [sys.executable, "-m", "shardwright.launch.job", str(self._folder / FROZEN)]
        if self._config.run.device == "gpu":
            command.append("--gpus")
        environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ)  # torchrun has the same default.
        environment |= {"MASTER_ADDR": self._first_pod, "MASTER_PORT": str(RANKS_PORT), "WORLD_SIZE": str(world_size)}
        environment |= {"GROUP_RANK": str(self._index), "LOCAL_WORLD_SIZE": str(count)}
        return [
            subprocess.Popen(command, env=environment | {"RANK": str(self._index * count + n), "LOCAL_RANK": str(n)})
            for n in range(count)
        ]


def _pause(seconds: int) -> None:
    for _ in range(seconds):
        if not stopping.requested():
            time.sleep(1)


def main() -> None:
    stopping.listen([signal.SIGTERM, signal.SIGINT])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-pod", required=True, metavar="HOST", help="the name or address of pod 0")
    parser.add_argument("--pods", type=int, required=True)
    parser.add_argument("--max-restarts", type=int, required=True)
    args = parser.parse_args()
    index = int(os.environ["JOB_COMPLETION_INDEX"])
    with reported(), tempfile.TemporaryDirectory() as folder:
        pod = Pod(os.environ[CONFIG_VARIABLE], index, args.pods, args.first_pod, Path(folder))
        status = pod.run(args.max_restarts)
    sys.exit(status)


if __name__ == "__main__":
    main()
