"""A thread in each rank that notices when the rank stands still, or another has failed."""

import gc
import linecache
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable

from shardwright.conf.schema import ParallelConfig
from shardwright.launch.failures import FailureLog, Report
from shardwright.progress import heartbeat

_WAITS_FOR_OTHERS = re.compile(
    r"\.(wait|wait_tensor|wait_tensor\.default|tolist|item|synchronize|new_group|barrier)\(|ProcessGroup"
)
_TIMEOUTS_PER_STAGE = 4
_LOOKS_PER_TIMEOUT = 4


def longest_wait(timeout: int, layout: ParallelConfig) -> int:
    """The seconds that a rank waits for others that are at work. Pipeline stages compile one after another."""
    return timeout * _TIMEOUTS_PER_STAGE * layout.pipeline


class Watchdog:
    """A rank stands still if it ends no step, and stays on one line, for `timeout` seconds.

    So slow work that moves, such as compiling, is no hang. Nor is waiting for a rank that does such work, for up to
    `patience` seconds. Seconds are counted and not read from a clock, since time in which the process is suspended
    must not count.
    """

    def __init__(self, rank: int, failures: FailureLog, timeout: int, patience: int) -> None:
        self._rank, self._failures = rank, failures
        self._timeout, self._patience = timeout, patience
        self._ended = threading.Event()
        self._outer = len(_main_stack()) - 2  # frames above the caller, which are only the launch

    def start(self, on_failure: Callable[[Report], None], each_second: Callable[[], None] = lambda: None) -> None:
        threading.Thread(target=self._watch, args=(on_failure, each_second), daemon=True).start()

    def stop(self) -> None:
        self._ended.set()

    def _watch(self, on_failure: Callable[[Report], None], each_second: Callable[[], None]) -> None:
        stack, has_moved, movement = _main_stack(), False, b""
        since_step = still = all_still = 0  # seconds since this rank ended a step, since it moved, and since any did
        while all_still < self._timeout and still < self._patience and not self._failures.has_reports():
            if self._ended.wait(1):
                return
            each_second()
            before, stack = stack, _main_stack()
            since_step = 0 if heartbeat.is_set() else since_step + 1
            heartbeat.clear()
            still = still + 1 if since_step and stack == before else 0
            all_still = all_still + 1 if still else 0
            has_moved = since_step > 0 and (has_moved or not still)
            # Steps that end in good time cost the file system nothing.
            if since_step and since_step % max(self._timeout // _LOOKS_PER_TIMEOUT, 1) == 0:
                if has_moved:
                    self._failures.note_movement()
                has_moved, seen, movement = False, movement, self._failures.latest_movement()
                all_still = all_still if movement == seen else 0
        line = linecache.getline(*[place for place in stack if not place[0].endswith("torch/_ops.py")][-1][:2])
        is_late = since_step > self._timeout / 2
        frames = "".join(traceback.format_list([(*place, None) for place in stack[self._outer :]])).rstrip()
        text = f"Traceback (most recent call last):\n{frames}"
        if is_late and not _WAITS_FOR_OTHERS.search(line):
            report = Report(self._rank, "hangs", text, time.time())
        else:
            report = Report(self._rank, "waits", f"{text}\nNo step has ended for {since_step} s.", time.time())
        if not self._ended.is_set():
            on_failure(report)


def _main_stack() -> list[tuple[str, int, str]]:
    """Python 3.11 may collect garbage while it makes a frame object. Freeing a tensor then lets the main thread run,
    and the frame is read after it has ended, which corrupts memory or deadlocks (CPython issue 106883).
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        return [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames][::-1]
    finally:
        if was_collecting:
            gc.enable()
