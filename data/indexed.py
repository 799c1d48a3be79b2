"""Megatron's `.bin/.idx` pairs, read in place."""

import hashlib
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwright.data.inputs import list_files
from shardwright.data.storage import content_size, read_range, read_values, size_of
from shardwright.errors import TransientError, UserError

# The header, then each sequence's length (int32), then each one's byte offset in the .bin (int64), then
# the first sequence of each document and one closing entry (int64).
_HEADER = struct.Struct("<9sQBQQ")  # The fields are magic, version, type code, sequences, and documents + 1.
_MAGIC = b"MMIDIDX\0\0"
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# A pair's identity is a digest of evenly spaced probes of its .bin. One of many pairs gets fewer probes.
_PROBES = 16
_PROBES_AMONG_MANY = 2
_PROBE_BYTES = 4096
_SUFFIXES = (".bin", ".idx")
_DOCUMENTS_AT_ONCE = 512


def open_pairs(location: str, repairs_document_index: bool) -> list["IndexedCorpus"]:
    """Open the pairs that `location` names, with or without a suffix: one, or all of a folder, glob or brace range."""
    prefixes = _prefixes(location)
    probes = _PROBES if len(prefixes) == 1 else _PROBES_AMONG_MANY
    with ThreadPoolExecutor(16) as pool:  # A pair takes several requests on an object store.
        return list(pool.map(lambda prefix: IndexedCorpus(prefix, probes, repairs_document_index), prefixes))


def _prefixes(location: str) -> list[str]:
    """Return the paths, without a suffix, of the pairs that `location` names."""
    has_suffix = location.endswith(_SUFFIXES)
    prefix = location[:-4] if has_suffix else location
    if size_of(f"{prefix}.idx") is not None:
        return [prefix]
    for pattern in (location, f"{location}.idx"):
        try:
            names = [file.location for file in list_files([pattern])]
        except TransientError:
            raise
        except UserError:  # There is no such file.
            continue
        if has_suffix or any(name.endswith(".idx") for name in names):
            return list(dict.fromkeys(name[:-4] for name in names if name.endswith(_SUFFIXES)))
        return []
    return [prefix] if has_suffix else []


class IndexedCorpus:
    """One `.bin/.idx` pair.

    Tools that merge pairs may leave the index's list of documents with one document, or with only the first pair's.
    With `repairs_document_index`, the sequences of such a pair are taken as its documents.
    """

    def __init__(self, location: str, probes: int = _PROBES, repairs_document_index: bool = True) -> None:
        self.location = location
        self._bin = f"{location}.bin"
        self._idx = f"{location}.idx"
        idx_size = content_size(self._idx)
        bin_size = content_size(self._bin)
        if idx_size is None or bin_size is None:
            raise UserError(f"{self._idx if idx_size is None else self._bin} is missing; the pair needs both.")
        header = read_range(self._idx, 0, _HEADER.size)
        magic, version, type_code, self._sequences, entries = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, 1) or type_code not in _TOKEN_TYPES:
            raise UserError(f"{self._idx} is not a Megatron index of whole-number tokens.")
        self._dtype = np.dtype(_TOKEN_TYPES[type_code])
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._documents_at = self._offsets_at + 8 * self._sequences
        if idx_size < self._documents_at + 8 * entries:
            raise UserError(f"{self._idx} is cut short. Copy it again.")

        is_complete = entries > 2 and self._read_int(self._documents_at + 8 * (entries - 1), 8) == self._sequences
        self._uses_document_index = is_complete or not repairs_document_index
        self.documents = entries - 1 if self._uses_document_index else self._sequences
        self.tokens = self._count_tokens()
        if bin_size != self.tokens * self._dtype.itemsize:
            raise UserError(
                f"{self._bin} has {bin_size} bytes, and its index describes "
                f"{self.tokens * self._dtype.itemsize}. Copy both again."
            )
        # The format has no checksum and the file may be terabytes, so it is known by samples of it.
        digest = hashlib.sha256(header + str(bin_size).encode())
        for probe in range(probes):
            offset = bin_size * probe // probes
            digest.update(read_range(self._bin, offset, min(offset + _PROBE_BYTES, bin_size)))
        self.identity = digest.hexdigest()

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        content = read_values(self._bin, start * width, stop * width, width, range(self.tokens * width))
        return np.frombuffer(content, self._dtype)

    def document_start(self, document: int) -> int:
        return int(self._edges(document, document)[0])

    def documents_near(self, position: int, extra: int = 0) -> tuple[int, np.ndarray]:
        """Find the documents by an interpolation search. Every third step bisects, which bounds the worst case."""
        low = low_position = 0
        high = self.documents
        high_position = self.tokens + extra * self.documents
        for attempt in itertools.count():
            if not low_position <= position < high_position or low >= high:
                raise UserError(f"{self._idx} is damaged: no document holds token {position:,}. Copy it again.")
            share = 0.5 if attempt % 3 == 2 else (position - low_position) / (high_position - low_position)
            guess = min(low + int(share * (high - low)), high - 1)
            first = max(guess - _DOCUMENTS_AT_ONCE // 2, low)
            last = min(first + _DOCUMENTS_AT_ONCE, high)
            edges = self._edges(first, last)
            start = int(edges[0]) + extra * first
            stop = int(edges[-1]) + extra * last
            if position < start:
                high, high_position = first, start
            elif position >= stop and last < self.documents:
                low, low_position = last, stop
            else:
                break
        return first, edges

    def _edges(self, first: int, last: int) -> np.ndarray:
        """Return where the documents from `first` to `last`, inclusive, start."""
        if self._uses_document_index:
            sequences = self._read_int64s(self._documents_at, first, last + 1)
        else:
            sequences = np.arange(first, last + 1)
        low, high = int(sequences[0]), int(sequences[-1])
        if 0 <= low <= high <= self._sequences and (np.diff(sequences) >= 0).all():
            offsets = self._read_int64s(self._offsets_at, low, min(high + 1, self._sequences))
            edges = np.append(offsets // self._dtype.itemsize, self.tokens)[sequences - low]
            if (np.diff(edges) >= 0).all():
                return edges
        raise UserError(f"{self._idx} is damaged: its documents are out of order near number {first:,}. Copy it again.")

    def _count_tokens(self) -> int:
        """Return where the last sequence ends. Its offset and its length are the last entries of their arrays."""
        if not self._sequences:
            return 0
        last_start = self._read_int(self._documents_at - 8, 8) // self._dtype.itemsize
        return last_start + self._read_int(self._offsets_at - 4, 4)

    def _read_int64s(self, array_offset: int, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(read_range(self._idx, array_offset + 8 * start, array_offset + 8 * stop), "<i8")

    def _read_int(self, offset: int, size: int) -> int:
        return int.from_bytes(read_range(self._idx, offset, offset + size), "little")
