"""Copying files between disks and buckets, as for a library that takes only the name of a local file."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.files import open_to_write
from shardwright.store.folders import in_order, transfers_for
from shardwright.store.url_path import AnyPath, UrlPath

_BLOCK_BYTES = 1 << 24
_SMALL_READS_AT_ONCE = 32


def copy_file(source: AnyPath, destination: AnyPath) -> None:
    """Copy a file without holding all of it in memory."""
    with source.open("rb") as reader, open_to_write(destination) as writer:
        shutil.copyfileobj(reader, writer, _BLOCK_BYTES)


def read_blocks(path: AnyPath, offsets: range, size: int) -> Iterator[bytes]:
    """Yield `size` bytes of a file from each offset. A bucket is asked for several at once, or for all in one piece."""
    if isinstance(path, UrlPath) and offsets.step > size:
        yield from in_order(lambda start: path.read_range(start, start + size), offsets, _SMALL_READS_AT_ONCE)
        return
    with path.open("rb") as file:
        for start in offsets:
            file.seek(start)
            yield file.read(size)


@contextmanager
def downloaded(folder: AnyPath) -> Iterator[Path]:
    """Yield `folder` if it is on a disk, and otherwise a temporary copy of the files at its top."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        files = [path for path in folder.iterdir() if path.is_file()]
        list(in_order(lambda path: copy_file(path, Path(scratch, path.name)), files, transfers_for(folder)))
        yield Path(scratch)


@contextmanager
def made_on_disk(path: AnyPath) -> Iterator[Path]:
    """Yield `path` if it is on a disk, and otherwise a temporary one. A file made there is uploaded after the block."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch, path.name)
        if Path(scratch, path.name).exists():
            copy_file(Path(scratch, path.name), path)
