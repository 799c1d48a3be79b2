"""One writer at a time in a bucket, by a lease that expires when its holder stops renewing it.

A lease is a folder of entries that are named GENERATION-TOKEN. To take or renew it, a process writes an entry of the
next generation, and then lists the folder. It has succeeded if no other process has an entry of that generation or a
later one. Of two that try at once, the later to write sees the other's entry, so they never both succeed. This needs
only that a listing shows what has been written before it, and neither a conditional write nor a common clock.

Another process tries only after it has watched the newest entry stay the same for as long as that entry says.
"""

import json
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shardwright.errors import UserError
from shardwright.progress import say
from shardwright.store.url_path import UrlPath

DEFAULT_SECONDS = 60
_RENEWALS = 6  # A holder renews its lease this many times within its length.
_POLL_SECONDS = 0.5
_ENTRY = re.compile(r"(\d+)-([0-9a-f]+)")


class Tenure(NamedTuple):
    """What a holder knows of its lease."""

    token: str
    safe_until: float  # This is a time of `now`. Until then, no other process can have taken the lease.
    is_lost: bool = False


class _Entry(NamedTuple):
    generation: int
    token: str


def now() -> float:
    """Return seconds on a clock that all processes of this host share, and that runs on while it is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    """One process's claim to the lease in `folder`. `on_change` is told of each renewal, and of the lease's end."""

    def __init__(
        self,
        folder: UrlPath,
        seconds: float = DEFAULT_SECONDS,
        on_change: Callable[[Tenure], None] = lambda tenure: None,
    ) -> None:
        self._folder = folder
        self._seconds = seconds
        self._on_change = on_change
        self._token = secrets.token_hex(8)
        self._generation = 0

    @contextmanager
    def held(self, busy: str | None = None, dead_token: str | None = None) -> Iterator[None]:
        """Take the lease, and renew it in a thread until the block ends.

        If its holder is alive, fail with the message `busy`, or without one wait for it. A holder with `dead_token` is
        known to have died, so its lease is taken at once.
        """
        self._take(busy, dead_token)
        has_ended = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(has_ended,), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            has_ended.set()
            renewer.join()
            self._on_change(Tenure(self._token, 0))
            # The last entry stays. Without it, a holder that was frozen meanwhile could go on renewing.
            with suppress(OSError):
                self._advance(seconds=0)

    def forget(self) -> None:
        """Remove the entry that `held` has left. A frozen earlier holder may then believe that it has the lease."""
        self._path_of(_Entry(self._generation, self._token)).unlink()

    def _take(self, busy: str | None, dead_token: str | None) -> None:
        while True:
            newest = max(self._entries(), default=None)
            if newest and newest.token not in (dead_token, self._token) and not self._expires(newest, busy):
                continue
            self._generation = newest.generation if newest else 0
            if self._renew():
                return
            time.sleep(random.uniform(0, 2 * _POLL_SECONDS))  # Two that have tried at once may both have failed.

    def _expires(self, entry: _Entry, busy: str | None) -> bool:
        """Watch the newest entry, and tell whether it has stayed the newest for as long as it says."""
        try:
            terms = json.loads(self._path_of(entry).read_bytes())
        except FileNotFoundError:
            return False
        if terms["seconds"] and busy:
            say(f"Waiting up to {terms['seconds']:g} s to see whether the process on {terms['host']} is still alive")
        deadline = now() + terms["seconds"]
        while now() < deadline:
            time.sleep(_POLL_SECONDS)
            newest = max(self._entries(), default=None)
            if newest == entry:
                continue
            if busy and newest and newest.token == entry.token and not self._is_released(newest):
                raise UserError(busy)
            return False
        return True

    def _is_released(self, entry: _Entry) -> bool:
        with suppress(FileNotFoundError):
            return not json.loads(self._path_of(entry).read_bytes())["seconds"]
        return False

    def _renew_until(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(self._seconds / _RENEWALS):
            with suppress(OSError):  # While the server is down, no other process can take the lease either.
                if not self._renew():
                    self._on_change(Tenure(self._token, 0, is_lost=True))
                    return

    def _renew(self) -> bool:
        began = now()
        has_won = self._advance(self._seconds)
        if has_won:  # The other half of the time is for requests that are under way.
            self._on_change(Tenure(self._token, began + self._seconds / 2))
        return has_won

    def _advance(self, seconds: float) -> bool:
        """Write an entry of the next generation, and tell whether it is the only newest one."""
        own = _Entry(self._generation + 1, self._token)
        self._path_of(own).write_bytes(json.dumps({"host": socket.gethostname(), "seconds": seconds}).encode())
        entries = self._entries()
        if own not in entries:  # A rival has removed it, or else the listing is not to be trusted.
            if not any(entry.generation >= own.generation for entry in entries):
                raise OSError(f"{self._folder} does not list a file that has just been written to it")
            return False
        others = [entry for entry in entries if entry != own]
        has_won = all(entry.generation < own.generation for entry in others)
        if has_won:
            self._generation = own.generation
        for entry in others if has_won else [own]:
            self._path_of(entry).unlink()
        return has_won

    def _entries(self) -> list[_Entry]:
        matches = [_ENTRY.fullmatch(path.name) for path in self._folder.iterdir()]
        return [_Entry(int(match[1]), match[2]) for match in matches if match]

    def _path_of(self, entry: _Entry) -> UrlPath:
        return self._folder / f"{entry.generation:012}-{entry.token}"
