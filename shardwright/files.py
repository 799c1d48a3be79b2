"""Reading a user's files, writing files so that a crash leaves the old or the new contents, and locking them.

A path may be on a disk or in a bucket.
"""

import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from shardwright.errors import UserError
from shardwright.store.lease import Lease
from shardwright.store.url_path import AnyPath, UrlPath

# The pointer that Git LFS leaves in the place of a file has one of these sizes in bytes.
POINTER_SIZES = range(24, 200)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwright"


def refuse_pointer(start: bytes, where: object) -> None:
    """Raise a `UserError` if the file that begins with the bytes `start` is a Git LFS pointer."""
    if start.startswith(b"version https://git-lfs."):
        raise UserError(f"{where} is a Git LFS pointer, and not the file itself. Fetch that with: git lfs pull")


def refuse_pointer_at(path: AnyPath) -> None:
    """Raise a `UserError` if `path` is a Git LFS pointer. This is for a file that a library will open."""
    if path.is_file() and path.stat().st_size < POINTER_SIZES.stop:
        read_bytes(path)


def read_bytes(path: AnyPath) -> bytes:
    """Read a user's file whole, and refuse a Git LFS pointer."""
    content = path.read_bytes()
    refuse_pointer(content, path)
    return content


def read_range(path: AnyPath, start: int, stop: int) -> bytes:
    """Read a file's bytes from `start` to `stop`, or as many of them as it has."""
    if isinstance(path, UrlPath):
        return path.read_range(start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def map_range(path: AnyPath, start: int, size: int) -> memoryview:
    """Return a private, writable view of a file's bytes. On a disk they are mapped, which saves copying them."""
    if isinstance(path, UrlPath):
        return memoryview(bytearray(path.read_range(start, start + size)))
    padding = start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), padding + size, access=mmap.ACCESS_COPY, offset=start - padding)
    return memoryview(pages)[padding:]


@contextmanager
def open_to_write(path: AnyPath) -> Iterator[IO[bytes]]:
    """Create a file that is written from its start to its end, and name it in the error if the disk fills up."""
    with writing(path), path.uploading() if isinstance(path, UrlPath) else path.open("wb") as file:
        yield cast(IO[bytes], file)


@contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(path: AnyPath) -> None:
    """Make a file's contents, or a folder's entries, survive a power cut."""
    if isinstance(path, UrlPath):  # A bucket has stored a file once it has answered.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: AnyPath, content: str | bytes) -> None:
    """Replace the contents of `path` atomically. The caller must be its only writer."""
    content = content.encode() if isinstance(content, str) else content
    if isinstance(path, UrlPath):
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.write_bytes(content)
    sync(partial)
    partial.replace(path)


def write_json(path: AnyPath, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=1) + "\n")


def read_json(path: AnyPath) -> dict[str, Any]:
    """Read a user's file that holds one JSON object, such as config.json."""
    content = read_bytes(path)
    try:
        value = json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Download it again.")
    return value


def parse_versioned(content: bytes, where: object, kind: str, version: int) -> dict[str, Any]:
    """Parse the JSON file that heads one of our formats, and check its kind, and that it is of `version` or earlier."""
    refuse_pointer(content, where)
    try:
        value = json.loads(content)
    except ValueError as error:
        raise UserError(f"{where} is damaged ({error}). Restore it from a copy.") from None
    if not isinstance(value, dict) or value.get("format") != kind:
        raise UserError(f"{where} does not describe a {kind}. If it is a file of your own, move it away.")
    if value.get("version") not in range(1, version + 1):
        raise UserError(
            f"{where} has format version {value.get('version')!r}, and this release reads up to {version}. "
            "Upgrade shardwright."
        )
    return value


@contextmanager
def locked(path: AnyPath, busy: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with this process. Wait for it, or fail with the message `busy` if given.

    In a bucket it is a lease, which ends a minute after the process.
    """
    if isinstance(path, UrlPath):
        with Lease(path).held(busy):
            yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            raise UserError(busy) from None
        yield


def is_locked(path: AnyPath) -> bool:
    """Tell whether a process holds the lock at `path`."""
    try:
        with locked(path, "busy"):
            return False
    except UserError:
        return True
