"""A thread in each rank that notices when the rank hangs, or when another rank has failed."""

import gc
import linecache
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from shardwright.conf.schema import ParallelConfig
from shardwright.launch.failures import FailureLog, FailureReport
from shardwright.progress import heartbeat

SPARE_SECONDS = 60  # PyTorch's own timeouts come this much after the watchdog's, whose message says more.
# A rank that stands at a line of source which matches this is waiting for other ranks.
_WAITS_FOR_OTHERS = re.compile(
    r"\.(wait|wait_tensor|wait_tensor\.default|tolist|item|synchronize|new_group|barrier)\(|ProcessGroup"
)
_TIMEOUTS_PER_STAGE = 4
_EXCHANGES_PER_TIMEOUT = 4


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


def longest_wait(timeout: int, layout: ParallelConfig) -> int:
    """Return how many seconds a rank waits for others that are at work. Pipeline stages compile one after another."""
    return timeout * _TIMEOUTS_PER_STAGE * layout.pipeline


class Watchdog:
    """Reports a rank that finishes no step, and stays on one line of code, for `timeout` seconds.

    So slow work that moves, such as compiling, is no hang. Nor is waiting for a rank that does such work, for up to
    `patience` seconds. Seconds are counted and not read from a clock, since time in which the process is suspended
    must not count.
    """

    def __init__(self, rank: int, failures: FailureLog, timeout: int, patience: int) -> None:
        self._rank = rank
        self._failures = failures
        self._timeout = timeout
        self._patience = patience
        self._stopped = threading.Event()
        # The caller's frame and those above it only launch the work, so a report leaves them out.
        self._launch_frames = len(_main_stack()) - 2

    def start(
        self, on_failure: Callable[[FailureReport], None], every_second: Callable[[], None] = lambda: None
    ) -> None:
        """Start the thread. It calls `on_failure` once, with where this rank stands, if any rank fails or hangs."""
        threading.Thread(target=self._watch, args=(on_failure, every_second), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, on_failure: Callable[[FailureReport], None], every_second: Callable[[], None]) -> None:
        stack = _main_stack()
        seconds_since_step = 0
        seconds_still = 0  # This is the time since this rank moved to another line.
        seconds_all_still = 0  # This is the time since any rank was known to move.
        has_moved_since_exchange = False
        last_movement = ""
        exchange_interval = max(self._timeout // _EXCHANGES_PER_TIMEOUT, 1)

        while seconds_all_still < self._timeout and seconds_still < self._patience and not self._failures.has_reports():
            if self._stopped.wait(1):
                return
            every_second()
            previous_stack = stack
            stack = _main_stack()
            has_ended_step = heartbeat.is_set()
            heartbeat.clear()
            if has_ended_step:  # Steps that end in good time cost the file system nothing.
                seconds_since_step = seconds_still = seconds_all_still = 0
                has_moved_since_exchange = False
                continue

            seconds_since_step += 1
            if stack == previous_stack:
                seconds_still += 1
                seconds_all_still += 1
            else:
                seconds_still = seconds_all_still = 0
                has_moved_since_exchange = True

            # Tell the other ranks whether this one has moved, and learn whether any of them has.
            if seconds_since_step % exchange_interval == 0:
                if has_moved_since_exchange:
                    self._failures.note_movement()
                has_moved_since_exchange = False
                movement = self._failures.latest_movement()
                if movement != last_movement:
                    seconds_all_still = 0
                last_movement = movement

        report = self._report(stack, seconds_since_step)
        if not self._stopped.is_set():
            on_failure(report)

    def _report(self, stack: list[_Frame], seconds_since_step: int) -> FailureReport:
        """Say where this rank stands, and whether it hangs there or only waits for others."""
        innermost = next(frame for frame in reversed(stack) if not frame.file.endswith("torch/_ops.py"))
        is_waiting = _WAITS_FOR_OTHERS.search(linecache.getline(innermost.file, innermost.line))
        is_late = seconds_since_step > self._timeout / 2
        entries = [(frame.file, frame.line, frame.function, None) for frame in stack[self._launch_frames :]]
        text = "Traceback (most recent call last):\n" + "".join(traceback.format_list(entries)).rstrip()
        if is_late and not is_waiting:
            return FailureReport(self._rank, "hangs", text, time.time())
        return FailureReport(self._rank, "waits", f"{text}\nNo step has ended for {seconds_since_step} s.", time.time())


def _main_stack() -> list[_Frame]:
    """Return the main thread's stack, outermost frame first.

    The garbage collector is off meanwhile. Python 3.11 may collect while it makes a frame object, and freeing a tensor
    then lets the main thread run. The frame is read after it has ended, which corrupts memory or deadlocks (CPython
    issue 106883).
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        return [_Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames][::-1]
    finally:
        if was_collecting:
            gc.enable()
