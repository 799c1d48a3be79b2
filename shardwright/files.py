"""Reading a user's files, writing files so that a crash leaves the old or the new contents, and locking them."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwright.errors import UserError

# The pointer that Git LFS leaves in the place of a file has one of these sizes in bytes.
POINTER_SIZES = range(24, 200)


def refuse_pointer(start: bytes, where: object) -> None:
    """Raise a `UserError` if the file that begins with the bytes `start` is a Git LFS pointer."""
    if start.startswith(b"version https://git-lfs."):
        raise UserError(f"{where} is a Git LFS pointer, and not the file itself. Fetch that with: git lfs pull")


def refuse_pointer_at(path: Path) -> None:
    """Raise a `UserError` if `path` is a Git LFS pointer. This is for a file that a library will open."""
    if path.is_file() and path.stat().st_size < POINTER_SIZES.stop:
        read_bytes(path)


def read_bytes(path: Path) -> bytes:
    """Read a user's file whole, and refuse a Git LFS pointer."""
    content = path.read_bytes()
    refuse_pointer(content, path)
    return content


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: str | bytes) -> None:
    """Replace the contents of `path` atomically. The caller must be its only writer."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
    sync(partial)
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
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
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with this process. Wait for it, or fail with the message `busy` if given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            raise UserError(busy) from None
        yield


def is_locked(path: Path) -> bool:
    """Tell whether a process holds the lock at `path`."""
    try:
        with locked(path, "busy"):
            return False
    except UserError:
        return True
