"""The store interface: making a folder of many files appear or vanish at one stroke, on a disk or in a bucket."""

import math
import re
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from shardwright.files import sync
from shardwright.store.url_path import AnyPath, UrlPath

P = TypeVar("P", Path, UrlPath)
T = TypeVar("T")
R = TypeVar("R")


class FolderKind(NamedTuple):
    """What a bucket must know of the folders that it publishes."""

    head: str  # This file is written last, and a folder counts only while it is there.
    own_files: re.Pattern[str]  # Files with other names are a user's, and are never removed.


class Store(Protocol):
    """A parent folder whose subfolders are published whole. It has one writer at a time."""

    @property
    def transfers(self) -> int:
        """How many files a process reads or writes at once."""

    @property
    def file_bytes(self) -> float:
        """The size at which a writer begins its next file."""

    @property
    def bills_reads(self) -> bool:
        """Whether a reader should be able to fetch small parts, even at the cost of a larger index."""

    def file_suffix(self) -> str:
        """Return the end of the names of one attempt's large files."""

    def workplace(self, name: str) -> AnyPath:
        """Return where the files of a subfolder are written until it is published."""

    def begin(self, name: str) -> None:
        """Note that the subfolder is about to be written."""

    def publish(self, name: str) -> None:
        """Make the subfolder count. All its files have been written, the head last."""

    def is_published(self, name: str) -> bool:
        """Tell whether a subfolder that is listed counts."""

    def withdraw(self, name: str) -> None:
        """Make the subfolder count no more. `clear_unpublished` then removes its files."""

    def clear_unpublished(self, confirm_claim: Callable[[], None]) -> None:
        """Remove what is half written or withdrawn, as far as that is possible.

        `confirm_claim` raises an error if this process is no longer the writer, whose own work this would remove.
        """


class _Parent(Generic[P]):
    def __init__(self, parent: P, kind: FolderKind) -> None:
        self._parent: P = parent
        self._kind = kind

    def _hidden(self, name: str) -> P:
        return self._parent / f".{name}.partial"


class DiskStore(_Parent[Path]):
    """A subfolder is written under a hidden name, and is published and withdrawn by renaming it."""

    transfers = 1
    file_bytes = math.inf  # Cluster file systems prefer few files.
    bills_reads = False

    def file_suffix(self) -> str:
        return ""

    def workplace(self, name: str) -> Path:
        return self._hidden(name)

    def begin(self, name: str) -> None:
        pass

    def publish(self, name: str) -> None:
        sync(self._hidden(name))
        self._hidden(name).rename(self._parent / name)
        sync(self._parent)

    def is_published(self, name: str) -> bool:
        return True  # Until then it has another name.

    def withdraw(self, name: str) -> None:
        (self._parent / name).rename(self._hidden(name))

    def clear_unpublished(self, confirm_claim: Callable[[], None]) -> None:
        """Errors are ignored, because on NFS a folder cannot be removed while someone reads a file in it."""
        for path in self._parent.glob(".step_*.partial"):
            if path.is_symlink():  # The user has moved the folder itself elsewhere, and there it stays.
                path.unlink()
            shutil.rmtree(path, ignore_errors=True)


class BucketStore(_Parent[UrlPath]):
    """A subfolder is written in place, and counts once its head is there.

    Meanwhile a hidden, empty file beside it says that it is ours to clear. So a user's copy that is still being
    uploaded is left alone.
    """

    transfers = 8
    file_bytes = 1 << 25  # Such a file is one request, so a kill leaves no multipart upload behind.
    bills_reads = True

    def file_suffix(self) -> str:
        """A job that has lost its lease may still be uploading, and must not overwrite the next job's files."""
        return f"_{secrets.token_hex(4)}"

    def workplace(self, name: str) -> UrlPath:
        return self._parent / name

    def begin(self, name: str) -> None:
        self._hidden(name).touch()

    def publish(self, name: str) -> None:
        with suppress(OSError):  # The head has published it, and `clear_unpublished` removes a marker that is left.
            self._hidden(name).unlink()

    def is_published(self, name: str) -> bool:
        return (self._parent / name / self._kind.head).exists()

    def withdraw(self, name: str) -> None:
        self._hidden(name).touch()
        (self._parent / name / self._kind.head).unlink()

    def clear_unpublished(self, confirm_claim: Callable[[], None]) -> None:
        for marker in self._parent.glob(".step_*.partial"):
            folder = self._parent / marker.name.removeprefix(".").removesuffix(".partial")
            if not self.is_published(folder.name):
                files = [path for path in folder.iterdir() if self._kind.own_files.fullmatch(path.name)]
                confirm_claim()
                list(in_order(UrlPath.unlink, files, self.transfers))
            confirm_claim()
            marker.unlink()


def store_of(parent: AnyPath, kind: FolderKind) -> Store:
    return BucketStore(parent, kind) if isinstance(parent, UrlPath) else DiskStore(parent, kind)


def transfers_for(path: AnyPath) -> int:
    """Return how many files to read or write at once at `path`."""
    return BucketStore.transfers if isinstance(path, UrlPath) else DiskStore.transfers


def in_order(transfer: Callable[[T], R], items: Iterable[T], at_once: int) -> Iterator[R]:
    """Yield `transfer(item)` for each item. At most `at_once` are under way or waiting, which bounds their memory."""
    if at_once == 1:
        yield from map(transfer, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(at_once) as pool:
        for item in items:
            pending.append(pool.submit(transfer, item))
            if len(pending) == at_once:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
