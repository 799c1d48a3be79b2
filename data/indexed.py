"""Megatron's `.bin/.idx` pair, read in place."""

import hashlib
import struct

import numpy as np

from shardwright.data.storage import read_range, size_of
from shardwright.errors import UserError

# The header, then each sequence's length (int32), then each one's byte offset in the .bin (int64), then
# the first sequence of each document and one closing entry (int64).
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_PROBES, _PROBE_BYTES = 16, 4096


def indexed_prefix(location: str) -> str | None:
    """The prefix of the pair that `location` names, with or without a suffix."""
    prefix = location[:-4] if location.endswith((".bin", ".idx")) else location
    return prefix if prefix != location or size_of(f"{prefix}.idx") is not None else None


class IndexedCorpus:
    def __init__(self, location: str) -> None:
        self.location, self._bin, self._idx = location, f"{location}.bin", f"{location}.idx"
        idx_size, bin_size = size_of(self._idx), size_of(self._bin)
        if idx_size is None or bin_size is None:
            raise UserError(f"{self._idx if idx_size is None else self._bin} is missing; the pair needs both.")
        header = read_range(self._idx, 0, _HEADER.size)
        magic, version, code, self._sequences, entries = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, 1) or code not in _TOKEN_TYPES:
            raise UserError(f"{self._idx} is not a Megatron index of whole-number tokens.")
        self._dtype = np.dtype(_TOKEN_TYPES[code])
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._documents_at = self._offsets_at + 8 * self._sequences
        if idx_size < self._documents_at + 8 * entries:
            raise UserError(f"{self._idx} is cut short. Copy it again.")

        self.documents, self.tokens = entries - 1, 0
        if last := self._sequences:
            self.tokens = self._sequence_start(last - 1) + self._number(self._offsets_at - 4, 4)
        if bin_size != self.tokens * self._dtype.itemsize:
            raise UserError(
                f"{self._bin} has {bin_size} bytes, and its index describes "
                f"{self.tokens * self._dtype.itemsize}. Copy both again."
            )
        # The format has no checksum and the file may be terabytes, so it is known by samples of it.
        digest = hashlib.sha256(header + str(bin_size).encode())
        for at in (bin_size * probe // _PROBES for probe in range(_PROBES)):
            digest.update(read_range(self._bin, at, min(at + _PROBE_BYTES, bin_size)))
        self.identity = digest.hexdigest()

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        return np.frombuffer(read_range(self._bin, start * width, stop * width), self._dtype)

    def document_start(self, document: int) -> int:
        sequence = self._number(self._documents_at + 8 * document, 8)
        return self._sequence_start(sequence) if sequence < self._sequences else self.tokens

    def _sequence_start(self, sequence: int) -> int:
        return self._number(self._offsets_at + 8 * sequence, 8) // self._dtype.itemsize

    def _number(self, at: int, size: int) -> int:
        return int.from_bytes(read_range(self._idx, at, at + size), "little")
