"""Megatron's `.bin/.idx` pairs, read in place."""

import hashlib
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwright.data.inputs import find_files
from shardwright.data.storage import read_range, read_values, refuse_pointer_of, size_of
from shardwright.errors import TransientError, UserError

# The header, then each sequence's length (int32), then each one's byte offset in the .bin (int64), then
# the first sequence of each document and one closing entry (int64).
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_PROBES, _PROBES_AMONG_MANY, _PROBE_BYTES = 16, 2, 4096
_SUFFIXES = (".bin", ".idx")
_DOCUMENTS_AT_ONCE = 512


def open_pairs(location: str, mends_documents: bool) -> list["IndexedCorpus"]:
    """Those that `location` names, with or without a suffix: one, or all of a folder, glob or brace range."""
    prefixes = _prefixes(location)
    probes = _PROBES if len(prefixes) == 1 else _PROBES_AMONG_MANY
    with ThreadPoolExecutor(16) as pool:  # each takes several requests on an object store
        return list(pool.map(lambda prefix: IndexedCorpus(prefix, probes, mends_documents), prefixes))


def _prefixes(location: str) -> list[str]:
    has_suffix = location.endswith(_SUFFIXES)
    prefix = location[:-4] if has_suffix else location
    if size_of(f"{prefix}.idx") is not None:
        return [prefix]
    for pattern in (location, f"{location}.idx"):
        try:
            names = [file.location for file in find_files([pattern])]
        except TransientError:
            raise
        except UserError:  # that there is no such file
            continue
        if has_suffix or any(name.endswith(".idx") for name in names):
            return list(dict.fromkeys(name[:-4] for name in names if name.endswith(_SUFFIXES)))
        return []
    return [prefix] * has_suffix


class IndexedCorpus:
    """If it `mends_documents`, the sequences are the documents wherever the index of those does not tell them apart."""

    def __init__(self, location: str, probes: int = _PROBES, mends_documents: bool = True) -> None:
        self.location, self._bin, self._idx = location, f"{location}.bin", f"{location}.idx"
        idx_size, bin_size = size_of(self._idx), size_of(self._bin)
        if idx_size is None or bin_size is None:
            raise UserError(f"{self._idx if idx_size is None else self._bin} is missing; the pair needs both.")
        refuse_pointer_of(self._idx, idx_size)
        refuse_pointer_of(self._bin, bin_size)
        header = read_range(self._idx, 0, _HEADER.size)
        magic, version, code, self._sequences, entries = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, 1) or code not in _TOKEN_TYPES:
            raise UserError(f"{self._idx} is not a Megatron index of whole-number tokens.")
        self._dtype = np.dtype(_TOKEN_TYPES[code])
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._documents_at = self._offsets_at + 8 * self._sequences
        if idx_size < self._documents_at + 8 * entries:
            raise UserError(f"{self._idx} is cut short. Copy it again.")

        # Tools that merge pairs may leave it with one document, or with only the first pair's.
        is_whole = entries > 2 and self._number(self._documents_at + 8 * (entries - 1), 8) == self._sequences
        self._lists_documents = is_whole or not mends_documents
        self.documents, self.tokens = entries - 1 if self._lists_documents else self._sequences, 0
        if last := self._sequences:
            self.tokens = self._sequence_start(last - 1) + self._number(self._offsets_at - 4, 4)
        if bin_size != self.tokens * self._dtype.itemsize:
            raise UserError(
                f"{self._bin} has {bin_size} bytes, and its index describes "
                f"{self.tokens * self._dtype.itemsize}. Copy both again."
            )
        # The format has no checksum and the file may be terabytes, so it is known by samples of it.
        digest = hashlib.sha256(header + str(bin_size).encode())
        for at in (bin_size * probe // probes for probe in range(probes)):
            digest.update(read_range(self._bin, at, min(at + _PROBE_BYTES, bin_size)))
        self.identity = digest.hexdigest()

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        content = read_values(self._bin, start * width, stop * width, width, range(self.tokens * width))
        return np.frombuffer(content, self._dtype)

    def document_start(self, document: int) -> int:
        return int(self._edges(document, document)[0])

    def documents_near(self, position: int, extra: int = 0) -> tuple[int, np.ndarray]:
        """A search that guesses by the mean length, and halves what is left where that has not worked."""
        (low, at_low), (high, at_high) = (0, 0), (self.documents, self.tokens + extra * self.documents)
        for attempt in itertools.count():
            if not at_low <= position < at_high or low >= high:
                raise UserError(f"{self._idx} is damaged: no document holds token {position:,}. Copy it again.")
            share = 0.5 if attempt % 3 == 2 else (position - at_low) / (at_high - at_low)
            first = max(min(low + int(share * (high - low)), high - 1) - _DOCUMENTS_AT_ONCE // 2, low)
            last = min(first + _DOCUMENTS_AT_ONCE, high)
            edges = self._edges(first, last)
            if position < (start := int(edges[0]) + extra * first):
                high, at_high = first, start
            elif position >= (end := int(edges[-1]) + extra * last) and last < self.documents:
                low, at_low = last, end
            else:
                break
        return first, edges

    def _edges(self, first: int, last: int) -> np.ndarray:
        """Where the documents from `first` to `last` start."""
        listed = self._lists_documents
        sequences = self._numbers(self._documents_at, first, last + 1) if listed else np.arange(first, last + 1)
        low, high = int(sequences[0]), int(sequences[-1])
        if 0 <= low <= high <= self._sequences and (np.diff(sequences) >= 0).all():
            offsets = self._numbers(self._offsets_at, low, min(high + 1, self._sequences))
            edges = np.append(offsets // self._dtype.itemsize, self.tokens)[sequences - low]
            if (np.diff(edges) >= 0).all():
                return edges
        raise UserError(f"{self._idx} is damaged: its documents are out of order near number {first:,}. Copy it again.")

    def _numbers(self, array: int, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(read_range(self._idx, array + 8 * start, array + 8 * stop), "<i8")

    def _sequence_start(self, sequence: int) -> int:
        return self._number(self._offsets_at + 8 * sequence, 8) // self._dtype.itemsize

    def _number(self, at: int, size: int) -> int:
        return int.from_bytes(read_range(self._idx, at, at + size), "little")
