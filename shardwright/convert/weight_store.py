"""Reading and writing a `torch.distributed.checkpoint` folder in one process, a piece at a time.

The ranks of a run use `training/tensor_store.py` on the same files.
"""

import io
import math
import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import IO

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from shardwright.convert.binary_files import open_to_read
from shardwright.convert.pickles import SavedTensor, parse_torch_save
from shardwright.convert.tensors import LazyTensor, cast
from shardwright.errors import UserError
from shardwright.files import map_range, open_to_write
from shardwright.parallel.placement import PIECE_ELEMENTS
from shardwright.store.folders import in_order, transfers_for
from shardwright.store.url_path import AnyPath
from shardwright.stored.tensor_index import INDEX, read_index, torch_save

_WEIGHT_PREFIX = "weight/"
_DATA_FILE = "__0_0.distcp"


@dataclass
class _StoredPiece:
    """A rectangle of a tensor, which `torch.save` has written to a range of bytes in `path`."""

    path: AnyPath
    location: _StorageInfo
    chunk: dcp.ChunkStorageMetadata
    dtype: torch.dtype
    _verified: slice | None = None  # From their first use on, this is where its values lie in those bytes.

    @property
    def rows(self) -> range:
        """The rows of the whole tensor that the piece covers."""
        return range(self.chunk.offsets[0], self.chunk.offsets[0] + self.chunk.sizes[0])

    def load_rows(self, start: int, stop: int) -> torch.Tensor:
        """Load the piece's part of the rows from `start` to `stop` of the whole tensor."""
        content = map_range(self.path, self.location.offset, self.location.length)
        self._verified = self._verified or self._verify(content)
        values = torch.frombuffer(content[self._verified], dtype=self.dtype).view(self.chunk.sizes)
        return values[start - self.rows.start : stop - self.rows.start]

    def _verify(self, content: memoryview) -> slice:
        """Find the piece's values in its bytes, and check their size and checksum."""
        saved = parse_torch_save(self.path, content)
        if isinstance(saved, SavedTensor) and saved.storage.size == self.chunk.sizes.numel() * self.dtype.itemsize:
            values = slice(saved.storage.start, saved.storage.start + saved.storage.size)
            if zlib.crc32(content[values]) == saved.storage.checksum:
                return values
        raise UserError(f"{self.path} is damaged after byte {self.location.offset:,}. Copy it again.")


def read_store(folder: AnyPath) -> dict[str, LazyTensor]:
    """Return the weights of one of our checkpoints. All their pieces must be there, and no data is loaded."""
    try:
        index = read_index(folder)
    except (UserError, OSError) as error:
        raise UserError(f"could not load {folder}: {error}. Copy it again.") from None
    file_size = cache(_file_size)  # A file holds many pieces.
    tensors = {}
    for key, metadata in index.state_dict_metadata.items():
        if not key.startswith(_WEIGHT_PREFIX) or not isinstance(metadata, dcp.TensorStorageMetadata):
            continue
        name = key.removeprefix(_WEIGHT_PREFIX)
        dtype = metadata.properties.dtype
        pieces = []
        for chunk in metadata.chunks:
            location = index.storage_data[MetadataIndex(key, chunk.offsets)]
            path = folder / location.relative_path
            if file_size(path) < location.offset + location.length:
                raise UserError(f"{path} is missing or truncated, and holds a part of {name}. Copy it again.")
            pieces.append(_StoredPiece(path, location, chunk, dtype))
        if sum(chunk.sizes.numel() for chunk in metadata.chunks) != metadata.size.numel():
            raise UserError(f"{folder} holds only a part of {name}. Copy it again.")
        tensors[name] = LazyTensor.of_rows(tuple(metadata.size), dtype, partial(_read_rows, pieces))
    return tensors


def _file_size(path: AnyPath) -> int:
    """Return the size of a data file in bytes, or 0 if it is missing."""
    if not path.is_file():
        return 0
    with open_to_read(path) as file:
        return file.seek(0, io.SEEK_END)


def _read_rows(pieces: list[_StoredPiece], start: int, stop: int) -> Iterator[torch.Tensor]:
    """Yield a tensor's rows from `start` to `stop`, in blocks within which no piece begins or ends."""
    pieces = [piece for piece in pieces if piece.rows.start < stop and start < piece.rows.stop]
    pieces.sort(key=lambda piece: piece.chunk.offsets[1:])
    boundaries = {start, stop, *(piece.rows.start for piece in pieces if piece.rows.start > start)}

    def read_block(rows: tuple[int, int]) -> torch.Tensor:
        column_blocks = [piece.load_rows(*rows) for piece in pieces if rows[0] in piece.rows]
        return column_blocks[0] if len(column_blocks) == 1 else torch.cat(column_blocks, 1)

    return in_order(read_block, pairwise(sorted(boundaries)), transfers_for(pieces[0].path) if pieces else 1)


class StoreWriter:
    """Writes a distributed checkpoint piece by piece. PyTorch's writer would keep a piece of every tensor in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._index = dcp.Metadata({}, storage_data={})

    @classmethod
    @contextmanager
    def into(cls, folder: AnyPath) -> Iterator["StoreWriter"]:
        """Yield a writer for a checkpoint in `folder`, and write the index when the block ends."""
        with open_to_write(folder / _DATA_FILE) as file:
            writer = cls(file)
            yield writer
        with open_to_write(folder / INDEX) as file:
            file.write(pickle.dumps(writer._index))

    def add_tensor(
        self,
        key: str,
        lazy: LazyTensor,
        dtype: torch.dtype | None,
        stack_index: tuple[int, ...] = (),
        stack_shape: tuple[int, ...] = (),
    ) -> None:
        """Write a tensor in `dtype`.

        With `stack_shape`, `key` names a stack of shape `[*stack_shape, *lazy.shape]`, and `lazy` is its element at
        `stack_index`.
        """
        written_dtype = lazy.written_dtype(dtype)
        shape = torch.Size([*stack_shape, *lazy.shape])
        metadata = self._index.state_dict_metadata.setdefault(
            key, dcp.TensorStorageMetadata(TensorProperties(written_dtype), shape, chunks=[])
        )
        assert isinstance(metadata, dcp.TensorStorageMetadata)
        rows_per_piece = max(PIECE_ELEMENTS // math.prod(lazy.shape[1:]), 1)
        row = 0
        for block in lazy.rows(0, lazy.shape[0]):
            for values in block.split(rows_per_piece):
                offsets = torch.Size([*stack_index, row] if values.ndim == 1 else [*stack_index, row, 0])
                piece = cast(key.removeprefix(_WEIGHT_PREFIX), values, written_dtype)[(None,) * len(stack_index)]
                self._index.storage_data[MetadataIndex(key, offsets)] = self._append(_without_base(piece))
                metadata.chunks.append(dcp.ChunkStorageMetadata(offsets, piece.shape))
                row += len(values)

    def add_object(self, key: str, value: object) -> None:
        """Write a value that is not a tensor."""
        self._index.state_dict_metadata[key] = dcp.BytesStorageMetadata()
        self._index.storage_data[MetadataIndex(key)] = self._append(value)

    def _append(self, value: object) -> _StorageInfo:
        """Save a value at the end of the data file, and return its location."""
        start = self._file.tell()
        torch_save(value, self._file)
        return _StorageInfo(_DATA_FILE, start, self._file.tell() - start)


def write_store(folder: AnyPath, tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None = None) -> None:
    """Write tensors as the weights of one of our checkpoints."""
    with StoreWriter.into(folder) as store:
        for name, lazy in tensors.items():
            store.add_tensor(_WEIGHT_PREFIX + name, lazy, dtype)


def _without_base(view: torch.Tensor) -> torch.Tensor:
    """Return the same memory as a tensor with a storage of its own, since `torch.save` writes a view's whole base."""
    memory = view.contiguous().view(-1).view(torch.uint8).numpy().data
    return torch.frombuffer(memory, dtype=view.dtype).view(view.shape)
