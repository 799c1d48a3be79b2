"""The prepared corpus: WebDataset shards of tokenized documents, under a manifest. See docs/data.md."""

import hashlib
import io
import json
import tarfile
from bisect import bisect_right
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwright.data.storage import expect_size, read_file, read_range, size_of
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import parse_versioned, sync, write_json, write_whole

FORMAT, VERSION, MANIFEST = "shardwright corpus", 1, "manifest.json"
BLOCK_TOKENS = 1 << 20
_END_TYPE = np.dtype("<i8")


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
        self._writer.write({"__key__": key, "tokens.npy": _npy(tokens), "ends.npy": _npy(ends)})
        self._arrays.append((len(tokens), tokens.nbytes, len(ends)))
        self._block, self._block_start = [], self.tokens

    def finish(self) -> Shard:
        if self._block:
            self._write_block()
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
        index = _npy(np.array(rows, _END_TYPE))
        write_whole(self._path.with_suffix(".index.npy"), index)
        with self._path.open("rb") as file:
            checksums = hashlib.file_digest(file, "sha256").hexdigest(), hashlib.sha256(index).hexdigest()
        size = self._path.stat().st_size
        return Shard(self._name, size, int(documents.sum()), self.tokens, len(tokens), *checksums)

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
            self.shards = [Shard(**entry) for entry in manifest["shards"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
        *self._first_tokens, self.tokens = accumulate((s.tokens for s in self.shards), initial=0)
        *self._first_documents, self.documents = accumulate((s.documents for s in self.shards), initial=0)
        self.identity = hashlib.sha256(json.dumps([shard.sha256 for shard in self.shards]).encode()).hexdigest()
        self._indexes: dict[int, _Index] = {}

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
            offset = index.token_offsets[block] + (at - index.first_tokens[block]) * width
            parts.append(read_range(self.tar(shard), offset, offset + count * width))
            start += count
        return np.frombuffer(b"".join(parts), self._dtype)

    def document_start(self, document: int) -> int:
        if document == self.documents:
            return self.tokens
        number = bisect_right(self._first_documents, document) - 1
        index, at = self.index(number), document - self._first_documents[number]
        block = bisect_right(index.first_documents, at) - 1
        start = self._first_tokens[number] + index.first_tokens[block]
        if before := at - index.first_documents[block]:
            offset = index.end_offsets[block] + before * _END_TYPE.itemsize
            end = read_range(self.tar(self.shards[number]), offset - _END_TYPE.itemsize, offset)
            start += int.from_bytes(end, "little")
        return start

    def tar(self, shard: Shard) -> str:
        return f"{self.location}/{shard.name}.tar"

    def index(self, number: int) -> _Index:
        if number not in self._indexes:
            shard = self.shards[number]
            path = f"{self.location}/{shard.name}.index.npy"
            # The size is known, so this is a range: one request, and retried like any other.
            content = read_range(path, 0, len(_npy(np.empty((len(_Index._fields), shard.blocks), _END_TYPE))))
            if hashlib.sha256(content).hexdigest() != shard.index_sha256:
                raise UserError(f"{path} does not match its checksum in the manifest. Copy it again.")
            expect_size(self.tar(shard), shard.size)
            self._indexes[number] = _Index(*np.load(io.BytesIO(content)).tolist())
        return self._indexes[number]


def is_prepared(location: str) -> bool:
    return size_of(f"{location}/{MANIFEST}") is not None
