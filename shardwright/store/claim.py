"""Being the only writer of a run's folder. mirror.py has the same for a bucket."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from shardwright.files import locked

PATIENCE_SECONDS = 30  # A writer waits this long for a lease's renewal that is overdue.


class Claim(Protocol):
    """One job's hold on a folder. Any process of the job on the holder's host may ask about it."""

    local: Path
    """The folder on this host into which small files are written."""

    def held(
        self, busy: str, seconds: int, records: Sequence[str], requests: Sequence[str]
    ) -> AbstractContextManager[None]:
        """Hold the folder until the block ends, or fail with the message `busy`.

        The hold outlasts a dead process by at most `seconds`. Those of the `records` that exist are then in `local`.
        `requests` name empty files that a user may put into the folder.
        """

    def confirm(self, patience: float) -> None:
        """Return once no other job can hold the folder, or raise an error after `patience` seconds."""

    def upload(self, first: str, patience: float) -> None:
        """Bring the folder up to date with `local`, beginning with the file that is named `first`."""

    def has_request(self, name: str) -> bool:
        """Tell, without waiting for a server, whether that file is there. Raise an error if the hold is lost."""


class FolderLock:
    """The claim to a folder on a disk, which is a lock that ends with its process."""

    def __init__(self, folder: Path) -> None:
        self.local = folder

    def held(
        self, busy: str, seconds: int, records: Sequence[str], requests: Sequence[str]
    ) -> AbstractContextManager[None]:
        return locked(self.local / ".lock", busy)

    def confirm(self, patience: float) -> None:
        pass

    def upload(self, first: str, patience: float) -> None:
        pass

    def has_request(self, name: str) -> bool:
        return (self.local / name).exists()
