"""Opening and checksumming the binary files of a model. This module does not import torch."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import BinaryIO

from shardwright.files import refuse_pointer_at, writing

_CHECKSUM_BLOCK_BYTES = 1 << 20


def open_to_read(path: Path) -> BufferedReader:
    """Open a file of weights or their index, and refuse a Git LFS pointer. Every reader opens its files this way."""
    refuse_pointer_at(path)
    return path.open("rb")


@contextmanager
def open_to_write(path: Path) -> Iterator[BufferedWriter]:
    """Create a file, and name it in the error if the disk fills up."""
    with writing(path), path.open("wb") as file:
        yield file


def crc32_of(file: BinaryIO, start: int, size: int) -> int:
    """Compute the CRC-32 of `size` bytes of a file from `start` on, without holding them all in memory."""
    file.seek(start)
    checksum = 0
    for done in range(0, size, _CHECKSUM_BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(size - done, _CHECKSUM_BLOCK_BYTES)), checksum)
    return checksum
