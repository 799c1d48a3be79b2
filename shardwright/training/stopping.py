"""Requests for a run to save and stop before its last step. Nothing here imports torch."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

STOP_FILE = "STOP"  # A user creates this file in the run folder to stop the run.


class Stop(NamedTuple):
    """A reason to stop. A run that should be started again exits with an error, lest a scheduler think it finished."""

    cause: str
    exit_status: int


BY_TIME = Stop("the time limit", os.EX_TEMPFAIL)
BY_ORPHANING = Stop("the end of its launcher", os.EX_TEMPFAIL)
BY_SIGNAL = {
    signal.SIGUSR1: Stop("SIGUSR1", os.EX_TEMPFAIL),
    signal.SIGTERM: Stop("SIGTERM", os.EX_TEMPFAIL),
    signal.SIGINT: Stop("Ctrl-C", 128 + signal.SIGINT),
}
BY_FILE = Stop("its STOP file", 0)
# Of several requests, the one that comes last in this list counts. Ranks agree on it by the maximum of the indices.
STOPS = [None, BY_TIME, BY_ORPHANING, *BY_SIGNAL.values(), BY_FILE]

_requests: set[Stop] = set()  # Signal handlers add to this, so it belongs to the whole process.


def request(stop: Stop) -> None:
    """Ask this process to save and stop after its current step."""
    _requests.add(stop)


def requested() -> Stop | None:
    """Return the request that takes precedence among those that this process has received."""
    return max(_requests.copy(), key=STOPS.index, default=None)


def listen(signals: Iterable[int] = BY_SIGNAL) -> None:
    """Turn these signals into requests to stop. A repeated one does no more, since a launcher may deliver one twice."""
    for number in signals:
        signal.signal(number, lambda received, _: request(BY_SIGNAL[signal.Signals(received)]))


class StopConditions:
    """Watches for the stops that no signal announces: the time limit of the Slurm job, and the STOP file."""

    def __init__(self, margin: int, has_stop_file: Callable[[], bool] | None) -> None:
        self._has_stop_file = has_stop_file  # Only the leader looks for the file.
        job_end = float(os.environ.get("SLURM_JOB_END_TIME") or math.inf)
        halfway = (time.time() + job_end) / 2
        self._deadline = max(job_end - margin, halfway)  # A short job still trains for half its time.

    def poll(self) -> int:
        """Check both conditions, and return the index in `STOPS` of this rank's request that takes precedence."""
        if time.time() > self._deadline:
            request(BY_TIME)
        if self._has_stop_file and self._has_stop_file():
            request(BY_FILE)
        return STOPS.index(requested())
