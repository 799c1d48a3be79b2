"""The prepared corpus: WebDataset shards of tokenized documents, under a manifest. See docs/data.md."""

import hashlib
import io
import itertools
import json
import tarfile
import zlib
from bisect import bisect_right
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardwright.data.interface import locate
from shardwright.data.storage import expect_size, read_file, read_range, read_values, size_of
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import parse_versioned, sync, write_json, write_whole, writing
from shardwright.store.transfer import made_on_disk
from shardwright.store.url_path import AnyPath
from shardwright.stored.migrations.corpora import upgrade_manifest

FORMAT = "shardwright corpus"
VERSION = 2
MANIFEST = "manifest.json"
BLOCK_TOKENS = 1 << 20  # A block is one WebDataset sample, with whole documents of at least so many tokens.
PAGE_BYTES = 1 << 15  # A sample reads its pages whole, and a rank keeps a checksum for each page.
_END_TYPE = np.dtype("<i8")
_CHECKSUM_TYPE = np.dtype("<u4")


@dataclass(frozen=True)
class Shard:
    """A manifest's entry for the files `NAME.tar` and `NAME.index.npy`."""

    name: str
    size: int
    documents: int
    tokens: int
    blocks: int
    sha256: str
    index_sha256: str
    page_bytes: int  # The index has a CRC-32 for every page of this size. At 0 it has none.


class _ShardIndex(NamedTuple):
    """The rows of a shard's index, with an entry for each block."""

    token_offsets: list[int]  # The block's tokens begin at this byte of the tar.
    end_offsets: list[int]  # The array of the ends of the block's documents begins at this byte.
    first_tokens: list[int]  # Tokens and documents are both counted from the start of the shard.
    first_documents: list[int]


class _BlockSize(NamedTuple):
    tokens: int
    token_bytes: int
    documents: int


def token_type(tokenizer: Tokenizer) -> np.dtype:
    """Return the smallest type in which a corpus can store the tokenizer's ids."""
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


class ShardWriter:
    """A writer that packs documents into the blocks of one shard. The same documents give the same bytes."""

    def __init__(self, folder: AnyPath, name: str) -> None:
        from webdataset import TarWriter  # It imports torch, which takes seconds.

        self.tokens = 0
        self._name = name
        self._index_path = folder / f"{name}.index.npy"
        # The tar is read again for its index, so one for a bucket is made on the disk.
        self._placing = ExitStack()
        self._path = self._placing.enter_context(made_on_disk(folder / f"{name}.tar"))
        self._file = self._path.open("wb")
        self._writer = TarWriter(self._file, encoder=False, mtime=0)
        self._block: list[np.ndarray] = []
        self._block_start = 0
        self._block_sizes: list[_BlockSize] = []

    def add(self, document: np.ndarray) -> None:
        self._block.append(document)
        self.tokens += len(document)
        if self.tokens - self._block_start >= BLOCK_TOKENS:
            self._write_block()

    def _write_block(self) -> None:
        tokens = np.concatenate(self._block)
        ends = np.cumsum([len(document) for document in self._block], dtype=_END_TYPE)
        key = f"{self._name}-{len(self._block_sizes):05}"
        with writing(self._path):
            self._writer.write({"__key__": key, "tokens.npy": _npy(tokens), "ends.npy": _npy(ends)})
        self._block_sizes.append(_BlockSize(len(tokens), tokens.nbytes, len(ends)))
        self._block = []
        self._block_start = self.tokens

    def finish(self) -> Shard:
        """Close the tar, write its index, and return its entry for the manifest."""
        if self._block:
            self._write_block()
        with writing(self._path):
            self._writer.close()
            self._file.close()
        sync(self._path)
        digest = hashlib.sha256()
        page_checksums = []
        with self._path.open("rb") as file:
            while page := file.read(PAGE_BYTES):
                digest.update(page)
                page_checksums.append(zlib.crc32(page))
        index = _npy(np.array(self._index(), _END_TYPE)) + _npy(np.array(page_checksums, _CHECKSUM_TYPE))
        size = self._path.stat().st_size
        self._placing.close()
        write_whole(self._index_path, index)
        return Shard(
            name=self._name,
            size=size,
            documents=sum(block.documents for block in self._block_sizes),
            tokens=self.tokens,
            blocks=len(self._block_sizes),
            sha256=digest.hexdigest(),
            index_sha256=hashlib.sha256(index).hexdigest(),
            page_bytes=PAGE_BYTES,
        )

    def _index(self) -> _ShardIndex:
        """Find where the arrays of each block lie in the finished tar."""
        with tarfile.open(self._path) as archive:
            member_stops = np.array([member.offset_data + member.size for member in archive])
        # An .npy file ends with its values, and a block's members are in the order of their names.
        ends_stops, tokens_stops = member_stops.reshape(-1, 2).T
        tokens, token_bytes, documents = np.array(self._block_sizes).T
        return _ShardIndex(
            token_offsets=tokens_stops - token_bytes,
            end_offsets=ends_stops - documents * _END_TYPE.itemsize,
            first_tokens=tokens.cumsum() - tokens,
            first_documents=documents.cumsum() - documents,
        )

    def abandon(self) -> None:
        """Remove the shard, unless it has been finished."""
        if not self._file.closed:
            self._path.unlink()
            with suppress(OSError):  # The disk may be full.
                self._writer.close()
                self._file.close()
            self._placing.close()


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_manifest(folder: AnyPath, tokenizer: Tokenizer, shards: list[Shard], dropped: dict[str, int]) -> None:
    """Write the manifest, which completes a corpus. `dropped` counts the dropped documents by reason."""
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "tokenizer": {
            "vocab_size": tokenizer.vocab_size,
            "end_id": tokenizer.end_id,
            "start_ids": tokenizer.document_start_ids,
            "digest": tokenizer.digest,
        },
        "dtype": token_type(tokenizer).str,
        "documents": sum(shard.documents for shard in shards),
        "tokens": sum(shard.tokens for shard in shards),
        "dropped": dropped,
        "shards": [asdict(shard) for shard in shards],
    }
    write_json(folder / MANIFEST, manifest)


class ShardedCorpus:
    """A prepared corpus. Opening reads the manifest alone, and a shard's index is read when it is first needed."""

    def __init__(self, location: str) -> None:
        self.location = location
        path = f"{location}/{MANIFEST}"
        stored = parse_versioned(read_file(path), path, FORMAT, VERSION)
        try:
            manifest = upgrade_manifest(stored)
            self._dtype = np.dtype(manifest["dtype"])
            self.tokenizer_digest = manifest["tokenizer"]["digest"]
            self.vocab_size: int = manifest["tokenizer"]["vocab_size"]
            self.start_ids: list[int] = manifest["tokenizer"]["start_ids"]
            self.shards = [Shard(**entry) for entry in manifest["shards"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
        *self._first_tokens, self.tokens = accumulate((shard.tokens for shard in self.shards), initial=0)
        *self._first_documents, self.documents = accumulate((shard.documents for shard in self.shards), initial=0)
        self.identity = hashlib.sha256(json.dumps([shard.sha256 for shard in self.shards]).encode()).hexdigest()
        self._indexes: dict[int, _ShardIndex] = {}
        self._page_checksums: dict[int, np.ndarray] = {}
        # Callers mostly go from one document to the next. Key and value are one attribute, since threads share it.
        self._cached_edges = (-1, -1), np.empty(0, _END_TYPE)

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        width = self._dtype.itemsize
        while start < stop:
            number = bisect_right(self._first_tokens, start) - 1
            shard = self.shards[number]
            index = self.index(number)
            position = start - self._first_tokens[number]  # This is counted from the start of the shard.
            block = bisect_right(index.first_tokens, position) - 1
            block_start = index.first_tokens[block]
            block_stop = index.first_tokens[block + 1] if block + 1 < shard.blocks else shard.tokens
            count = min(stop - start, block_stop - position)
            if count <= 0:
                raise IndexError(f"token {start} of a corpus of {self.tokens}")
            array = range(index.token_offsets[block], index.token_offsets[block] + (block_stop - block_start) * width)
            offset = array.start + (position - block_start) * width
            pieces.append(self._read_bytes(number, offset, offset + count * width, width, array))
            start += count
        return np.frombuffer(b"".join(pieces), self._dtype)

    def document_start(self, document: int) -> int:
        if document == self.documents:
            return self.tokens
        number = bisect_right(self._first_documents, document) - 1
        index = self.index(number)
        within_shard = document - self._first_documents[number]
        block = bisect_right(index.first_documents, within_shard) - 1
        return int(self._edges(number, block)[within_shard - index.first_documents[block]])

    def documents_near(self, position: int, extra: int = 0) -> tuple[int, np.ndarray]:
        number, within = locate(self._first_tokens, self._first_documents, position, extra)
        index = self.index(number)
        block, _ = locate(index.first_tokens, index.first_documents, within, extra)
        return self._first_documents[number] + index.first_documents[block], self._edges(number, block)

    def _edges(self, number: int, block: int) -> np.ndarray:
        """Return where in the corpus the documents of a block of shard `number` start, and where the last ends."""
        cached_block, edges = self._cached_edges
        if cached_block == (number, block):
            return edges
        shard = self.shards[number]
        index = self.index(number)
        width = _END_TYPE.itemsize
        count = [*index.first_documents, shard.documents][block + 1] - index.first_documents[block]
        array = range(index.end_offsets[block], index.end_offsets[block] + count * width)
        ends = np.frombuffer(self._read_bytes(number, array.start, array.stop, width, array), _END_TYPE)
        edges = np.append(0, ends) + self._first_tokens[number] + index.first_tokens[block]
        if (np.diff(edges) <= 0).any():
            raise UserError(f"{self.tar(shard)} is damaged after byte {array.start:,}. Copy it again.")
        self._cached_edges = (number, block), edges
        return edges

    def _read_bytes(self, number: int, start: int, stop: int, width: int, array: range) -> bytes:
        """Read bytes of an `array` in shard `number` with one request, and check them. Its index has been read."""
        shard = self.shards[number]
        size = shard.page_bytes
        if not size:
            return read_values(self.tar(shard), start, stop, width, array)
        pages = range(start // size, -(-stop // size))
        content = memoryview(read_range(self.tar(shard), pages.start * size, min(pages.stop * size, shard.size)))
        for page in pages:
            offset = (page - pages.start) * size
            if zlib.crc32(content[offset : offset + size]) != self._page_checksums[number][page]:
                raise UserError(
                    f"{self.tar(shard)} is damaged: the {size:,} bytes from byte {page * size:,} do not match their "
                    "checksum. Copy it again, or prepare it again."
                )
        return bytes(content[start - pages.start * size : stop - pages.start * size])

    def tar(self, shard: Shard) -> str:
        return f"{self.location}/{shard.name}.tar"

    def index(self, number: int) -> _ShardIndex:
        """Return the index of a shard. The first call reads it, and checks it and the size of the tar."""
        if number in self._indexes:
            return self._indexes[number]
        shard = self.shards[number]
        path = f"{self.location}/{shard.name}.index.npy"
        expect_size(self.tar(shard), shard.size)
        # The file's size follows from the manifest, so it is read as a range: in one request, which is retried.
        arrays: list[np.ndarray] = [np.empty((len(_ShardIndex._fields), shard.blocks), _END_TYPE)]
        if shard.page_bytes:
            arrays.append(np.empty(-(-shard.size // shard.page_bytes), _CHECKSUM_TYPE))
        ends = list(itertools.accumulate(len(_npy(array)) for array in arrays))
        content = read_range(path, 0, ends[-1])
        if hashlib.sha256(content).hexdigest() != shard.index_sha256:
            raise UserError(f"{path} does not match its checksum in the manifest. Copy it again.")
        # `np.load` would parse each header with `ast`, which in Python 3.11 can fail if two threads do so at once.
        rows, *page_checksums = (
            np.frombuffer(content[end - array.nbytes : end], array.dtype).reshape(array.shape)
            for array, end in zip(arrays, ends, strict=True)
        )
        if page_checksums:
            self._page_checksums[number] = page_checksums[0]
        self._indexes[number] = _ShardIndex(*rows.tolist())
        return self._indexes[number]


def is_prepared(location: str) -> bool:
    return size_of(f"{location}/{MANIFEST}") is not None
