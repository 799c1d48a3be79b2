"""A file that is read through a function for ranges of its bytes."""

import io
import os
from collections.abc import Callable
from typing import Any


class RangeFile(io.RawIOBase):
    """A file of `size` bytes. `read_range(start, stop)` returns exactly those bytes."""

    def __init__(self, read_range: Callable[[int, int], bytes | memoryview], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        buffer[:count] = self._read_range(self._position, self._position + count)
        self._position += count
        return count

    def readall(self) -> bytes:
        """Read the rest with one call, where the base class would make one for every few kilobytes."""
        return self.read(max(self._size - self._position, 0))
