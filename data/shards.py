"""The prepared corpus: WebDataset shards of tokenized documents, under a manifest. See docs/data.md."""

import hashlib
import io
import json
import tarfile
import zlib
from bisect import bisect_right
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwright.data.storage import expect_size, is_url, read_file, read_range, read_values, size_of
from shardwright.data.streams import locate
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import parse_versioned, refuse_pointer_at, sync, write_json, write_whole, writing

FORMAT, VERSION, MANIFEST = "shardwright corpus", 2, "manifest.json"
BLOCK_TOKENS = 1 << 20
PAGE_BYTES = 1 << 15  # a sample reads its pages whole, and a rank keeps a checksum for each page
_END_TYPE, _CHECKSUM_TYPE = np.dtype("<i8"), np.dtype("<u4")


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
    page_bytes: int = 0  # of which its index has a CRC-32 each. Version 1 has none


class _Index(NamedTuple):
    """The rows of a shard's index, with an entry for each block."""

    token_offsets: list[int]  # where in the tar its tokens begin
    end_offsets: list[int]  # and its documents' ends
    first_tokens: list[int]  # counted within the shard
    first_documents: list[int]


def token_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


class ShardWriter:
    """Packs documents into the blocks of one shard. The same documents give the same bytes."""

    def __init__(self, folder: Path, name: str) -> None:
        from webdataset import TarWriter  # here, because it imports torch

        self.tokens = 0
        self._name, self._path = name, folder / f"{name}.tar"
        self._file = self._path.open("wb")
        self._writer = TarWriter(self._file, encoder=False, mtime=0)
        self._block: list[np.ndarray] = []
        self._block_start = 0
        self._arrays: list[tuple[int, int, int]] = []  # each block's tokens, their bytes, and documents

    def add(self, document: np.ndarray) -> None:
        self._block.append(document)
        self.tokens += len(document)
        if self.tokens - self._block_start >= BLOCK_TOKENS:
            self._write_block()

    def _write_block(self) -> None:
        tokens = np.concatenate(self._block)
        ends = np.cumsum([len(document) for document in self._block], dtype=_END_TYPE)
        key = f"{self._name}-{len(self._arrays):05}"
        with writing(self._path):
            self._writer.write({"__key__": key, "tokens.npy": _npy(tokens), "ends.npy": _npy(ends)})
        self._arrays.append((len(tokens), tokens.nbytes, len(ends)))
        self._block, self._block_start = [], self.tokens

    def finish(self) -> Shard:
        if self._block:
            self._write_block()
        with writing(self._path):
            self._writer.close()
            self._file.close()
        sync(self._path)
        with tarfile.open(self._path) as archive:
            # An .npy file ends with its values, and a block's members are in the order of their names.
            member_ends = np.array([member.offset_data + member.size for member in archive]).reshape(-1, 2)
        tokens, token_bytes, documents = np.array(self._arrays).T
        rows = _Index(
            member_ends[:, 1] - token_bytes,
            member_ends[:, 0] - documents * _END_TYPE.itemsize,
            tokens.cumsum() - tokens,
            documents.cumsum() - documents,
        )
        digest, pages = hashlib.sha256(), []
        with self._path.open("rb") as file:
            while page := file.read(PAGE_BYTES):
                digest.update(page)
                pages.append(zlib.crc32(page))
        index = _npy(np.array(rows, _END_TYPE)) + _npy(np.array(pages, _CHECKSUM_TYPE))
        write_whole(self._path.with_suffix(".index.npy"), index)
        counts = self._path.stat().st_size, int(documents.sum()), self.tokens, len(tokens)
        return Shard(self._name, *counts, digest.hexdigest(), hashlib.sha256(index).hexdigest(), PAGE_BYTES)

    def abandon(self) -> None:
        """Remove the shard, unless it has been finished."""
        if not self._file.closed:
            self._path.unlink()
            with suppress(OSError):  # the disk may be full
                self._writer.close()
                self._file.close()


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_manifest(folder: Path, tokenizer: Tokenizer, shards: list[Shard], dropped: dict[str, int]) -> None:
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
    """Opening reads the manifest alone. A shard's index is read when it is first needed."""

    def __init__(self, location: str) -> None:
        self.location = location
        path = f"{location}/{MANIFEST}"
        manifest: dict[str, Any] = parse_versioned(read_file(path), path, FORMAT, VERSION)
        try:
            self._dtype, self.tokenizer_digest = np.dtype(manifest["dtype"]), manifest["tokenizer"]["digest"]
            self.start_ids: list[int] = manifest["tokenizer"].get("start_ids", [])
            self.shards = [Shard(**entry) for entry in manifest["shards"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
        *self._first_tokens, self.tokens = accumulate((s.tokens for s in self.shards), initial=0)
        *self._first_documents, self.documents = accumulate((s.documents for s in self.shards), initial=0)
        self.identity = hashlib.sha256(json.dumps([shard.sha256 for shard in self.shards]).encode()).hexdigest()
        self._indexes, self._checksums = dict[int, _Index](), dict[int, np.ndarray]()
        self._latest_edges = (-1, -1), np.empty(0, _END_TYPE)

    def read(self, start: int, stop: int) -> np.ndarray:
        parts, width = [], self._dtype.itemsize
        while start < stop:
            number = bisect_right(self._first_tokens, start) - 1
            shard, index, at = self.shards[number], self.index(number), start - self._first_tokens[number]
            block = bisect_right(index.first_tokens, at) - 1
            block_end = index.first_tokens[block + 1] if block + 1 < shard.blocks else shard.tokens
            count = min(stop - start, block_end - at)
            if count <= 0:
                raise IndexError(f"token {start} of a corpus of {self.tokens}")
            first = index.token_offsets[block]
            offset = first + (at - index.first_tokens[block]) * width
            array = range(first, first + (block_end - index.first_tokens[block]) * width)
            parts.append(self._bytes(number, offset, offset + count * width, width, array))
            start += count
        return np.frombuffer(b"".join(parts), self._dtype)

    def document_start(self, document: int) -> int:
        if document == self.documents:
            return self.tokens
        number = bisect_right(self._first_documents, document) - 1
        index, at = self.index(number), document - self._first_documents[number]
        block = bisect_right(index.first_documents, at) - 1
        return int(self._edges(number, block)[at - index.first_documents[block]])

    def documents_near(self, position: int, extra: int = 0) -> tuple[int, np.ndarray]:
        number, within = locate(self._first_tokens, self._first_documents, position, extra)
        index = self.index(number)
        block = locate(index.first_tokens, index.first_documents, within, extra)[0]
        return self._first_documents[number] + index.first_documents[block], self._edges(number, block)

    def _edges(self, number: int, block: int) -> np.ndarray:
        """Where in the corpus a block's documents start, and where the last ends."""
        latest = self._latest_edges  # callers mostly go from one document to the next
        if latest[0] != (number, block):
            index, width = self.index(number), _END_TYPE.itemsize
            count = [*index.first_documents, self.shards[number].documents][block + 1] - index.first_documents[block]
            array = range(index.end_offsets[block], index.end_offsets[block] + count * width)
            ends = np.frombuffer(self._bytes(number, array.start, array.stop, width, array), _END_TYPE)
            edges = np.append(0, ends) + self._first_tokens[number] + index.first_tokens[block]
            if (np.diff(edges) <= 0).any():
                raise UserError(
                    f"{self.tar(self.shards[number])} is damaged after byte {array.start:,}. Copy it again."
                )
            latest = self._latest_edges = (number, block), edges
        return latest[1]

    def _bytes(self, number: int, start: int, stop: int, width: int, array: range) -> bytes:
        """Of an `array` in a shard whose index has been read. One request reads them, and they are checked."""
        shard = self.shards[number]
        if not (size := shard.page_bytes):
            return read_values(self.tar(shard), start, stop, width, array)
        pages = range(start // size, -(-stop // size))
        content = memoryview(read_range(self.tar(shard), pages.start * size, min(pages.stop * size, shard.size)))
        for at, page in enumerate(pages):
            if zlib.crc32(content[at * size : (at + 1) * size]) != self._checksums[number][page]:
                raise UserError(
                    f"{self.tar(shard)} is damaged: the {size:,} bytes from byte {page * size:,} do not match their "
                    "checksum. Copy it again, or prepare it again."
                )
        return bytes(content[start - pages.start * size : stop - pages.start * size])

    def tar(self, shard: Shard) -> str:
        return f"{self.location}/{shard.name}.tar"

    def index(self, number: int) -> _Index:
        if number not in self._indexes:
            shard = self.shards[number]
            path = f"{self.location}/{shard.name}.index.npy"
            expect_size(self.tar(shard), shard.size)
            # The size is known, so this is a range: one request, and retried like any other.
            arrays: list[np.ndarray] = [np.empty((len(_Index._fields), shard.blocks), _END_TYPE)]
            arrays += [np.empty(-(-shard.size // shard.page_bytes), _CHECKSUM_TYPE)] if shard.page_bytes else []
            size = sum(len(_npy(each)) for each in arrays)
            if not is_url(path):
                refuse_pointer_at(Path(path))
            content = read_range(path, 0, size)
            if hashlib.sha256(content).hexdigest() != shard.index_sha256:
                raise UserError(f"{path} does not match its checksum in the manifest. Copy it again.")
            file = io.BytesIO(content)
            rows = np.load(file)
            if shard.page_bytes:
                self._checksums[number] = np.load(file)
            self._indexes[number] = _Index(*rows.tolist())
        return self._indexes[number]


def is_prepared(location: str) -> bool:
    return size_of(f"{location}/{MANIFEST}") is not None
