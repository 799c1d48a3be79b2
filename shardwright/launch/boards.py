"""Where ranks leave messages about a failure, which must arrive when their own connections are what has failed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from shardwright.files import write_whole

_STORE_TIMEOUT = timedelta(seconds=30)


class Board(Protocol):
    """Lines of text by topic, which all ranks can add to and read. A failure of the board is an `OSError`."""

    def post(self, topic: str, sender: str, line: str) -> None:
        """Add a line. A sender posts at most one to a topic."""

    def lines(self, topic: str) -> list[str]: ...

    def is_first(self, topic: str) -> bool:
        """Elect one rank: this is true for only the first to ask."""

    def set(self, name: str, value: str) -> None: ...

    def get(self, name: str) -> str:
        """Return the value that was set last, or an empty text."""


class FolderBoard:
    """A board in an existing folder that all ranks can write to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, str] = {}

    def post(self, topic: str, sender: str, line: str) -> None:
        write_whole(self._folder / f"{topic}.{sender}.txt", line)

    def lines(self, topic: str) -> list[str]:
        # The folder is listed, since NFS remembers for a while that a name was missing.
        paths = list(self._folder.glob(f"{topic}.*.txt"))
        for path in set(paths) - self._read.keys():
            self._read[path] = path.read_text(encoding="utf-8")
        return [self._read[path] for path in paths]

    def is_first(self, topic: str) -> bool:
        try:
            (self._folder / topic).mkdir()  # Creating a folder is atomic, also on NFS.
        except FileExistsError:
            return False
        return True

    def set(self, name: str, value: str) -> None:
        (self._folder / name).write_text(value)

    def get(self, name: str) -> str:
        try:
            return (self._folder / name).read_text()
        except FileNotFoundError:
            return ""


class StoreBoard:
    """A board in the key-value store at which the ranks have met, for hosts without a folder in common.

    It has a connection of its own, and ends with rank 0's host. `prefix` tells it from the board of an earlier start.
    """

    def __init__(self, prefix: str) -> None:
        import torch.distributed as dist  # A command that only checks its config does not import torch.

        with _as_os_error():
            server = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_STORE_TIMEOUT)
        self._store: Any = dist.PrefixStore(prefix, server)

    def post(self, topic: str, sender: str, line: str) -> None:
        with _as_os_error():
            self._store.append(topic, f"{line}\n")

    def lines(self, topic: str) -> list[str]:
        return self.get(topic).splitlines()

    def is_first(self, topic: str) -> bool:
        with _as_os_error():
            return self._store.add(f"{topic}.election", 1) == 1

    def set(self, name: str, value: str) -> None:
        with _as_os_error():
            self._store.set(name, value)

    def get(self, name: str) -> str:
        with _as_os_error():
            return self._store.get(name).decode() if self._store.check([name]) else ""


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(str(error)) from None
