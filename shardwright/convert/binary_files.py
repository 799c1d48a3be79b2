"""Opening and checksumming the binary files of a model. This module does not import torch."""

import zlib
from io import BufferedReader
from typing import BinaryIO

from shardwright.files import refuse_pointer_at
from shardwright.store.url_path import AnyPath

_CHECKSUM_BLOCK_BYTES = 1 << 20


def open_to_read(path: AnyPath) -> BufferedReader:
    """Open a file of weights or their index, and refuse a Git LFS pointer. Every reader opens its files this way."""
    refuse_pointer_at(path)
    return path.open("rb")


def crc32_of(file: BinaryIO, start: int, size: int) -> int:
    """Compute the CRC-32 of `size` bytes of a file from `start` on, without holding them all in memory."""
    file.seek(start)
    checksum = 0
    for done in range(0, size, _CHECKSUM_BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(size - done, _CHECKSUM_BLOCK_BYTES)), checksum)
    return checksum
