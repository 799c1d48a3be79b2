"""Progress of long work: a live bar on a terminal, plain lines elsewhere."""

import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 10.0
heartbeat = threading.Event()  # Each step sets this, and the watchdog clears it to detect a hang.


def say(line: str) -> None:
    """Print a line at once, and survive a closed pipe.

    Ctrl-C also ends a `tee` that reads the output, and that must not cost the run its last checkpoint.
    """
    try:
        print(line, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def quantity(value: float) -> str:
    """Format a number with three significant figures and a suffix, as in 1.23M."""
    for suffix in ("", "k", "M", "B"):
        if value < 999.5:
            return f"{value:.3g}{suffix}"
        value /= 1000
    return f"{value:.3g}T"


def duration(seconds: float) -> str:
    """Format a duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """A progress display for work that goes from `done` to `total`. `log` gets the plain lines, on a terminal too."""

    def __init__(self, total: int, done: int = 0, log: Callable[[str], None] | None = None) -> None:
        self._total = total
        self._log = log
        self._last_line_time = time.monotonic()
        # This has the work that was done at the first update, and that update's time.
        self._first_update: tuple[int, float] | None = None
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(soft_wrap=True),
            transient=True,
            refresh_per_second=2,
            disable=not sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def update(self, done: int, text: str, now: bool = False) -> bool:
        """Show `text` and the time left. Return whether a plain line was due, which `now` forces."""
        # The rate is measured from the first update on, since what comes before it, such as compiling, does not recur.
        if self._first_update is None:
            self._first_update = done, time.monotonic()
        first_done, first_time = self._first_update
        if first_done < done < self._total:
            seconds_left = (time.monotonic() - first_time) * (self._total - done) / (done - first_done)
            text += f"  {duration(seconds_left)} left"
        self._bar.update(self._task, completed=done, description=text)
        self._bar.start()  # The bar starts only here, so that a rank which never updates draws nothing.
        if not now and time.monotonic() - self._last_line_time < SECONDS_BETWEEN_LINES:
            return False
        self._last_line_time = time.monotonic()
        if self._log:
            self._log(text)
        if self._bar.disable:
            say(text)
        return True
