"""A checkpoint's weights in one process, a piece at a time. Ranks use `training/tensor_store.py` on the same files."""

import io
import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from shardwright.convert.pickles import SavedTensor, Storage, read_saved
from shardwright.convert.tensors import Lazy, cast
from shardwright.data.storage import size_of
from shardwright.errors import UserError
from shardwright.files import refuse_pointer_at
from shardwright.parallel.placement import PIECE_ELEMENTS
from shardwright.stored.tensor_index import INDEX, read_index

_KIND, _FILE = "weight/", "__0_0.distcp"


@dataclass
class _StoredPiece:
    """A zip file from `torch.save`, within `path`."""

    path: Path
    place: _StorageInfo
    chunk: dcp.ChunkStorageMetadata
    dtype: torch.dtype

    @property
    def rows(self) -> range:
        return range(self.chunk.offsets[0], self.chunk.offsets[0] + self.chunk.sizes[0])

    def load(self) -> torch.Tensor:
        return torch.frombuffer(self._storage.mapped(), dtype=self.dtype).view(self.chunk.sizes)

    @cached_property
    def _storage(self) -> Storage:
        saved = read_saved(self.path, self.place.offset, self.place.length)
        if not isinstance(saved, SavedTensor) or saved.storage.size != self.chunk.sizes.numel() * self.dtype.itemsize:
            raise UserError(f"{self.path} is damaged after byte {self.place.offset:,}. Copy it again.")
        saved.storage.check()
        return saved.storage


def read_store(folder: Path) -> dict[str, Lazy]:
    """Check that all is there, and load no data."""
    try:
        index = read_index(folder)
    except (UserError, OSError) as error:
        raise UserError(f"could not load {folder}: {error}. Copy it again.") from None
    tensors, size_of_file = {}, cache(size_of)  # a file holds many pieces
    for key, stored in index.state_dict_metadata.items():
        if key.startswith(_KIND) and isinstance(stored, dcp.TensorStorageMetadata):
            name, shape, dtype, pieces = key.removeprefix(_KIND), tuple(stored.size), stored.properties.dtype, []
            for chunk in stored.chunks:
                place = index.storage_data[MetadataIndex(key, chunk.offsets)]
                path = folder / place.relative_path
                if (size_of_file(str(path)) or 0) < place.offset + place.length:
                    refuse_pointer_at(path)
                    raise UserError(f"{path} is missing or truncated, and holds a part of {name}. Copy it again.")
                pieces.append(_StoredPiece(path, place, chunk, dtype))
            if sum(chunk.sizes.numel() for chunk in stored.chunks) != stored.size.numel():
                raise UserError(f"{folder} holds only a part of {name}. Copy it again.")
            tensors[name] = Lazy.of_rows(shape, dtype, partial(_rows, pieces))
    return tensors


def _rows(pieces: list[_StoredPiece], start: int, stop: int) -> Iterator[torch.Tensor]:
    """In bands within which no piece begins or ends."""
    pieces = [piece for piece in pieces if piece.rows.start < stop and start < piece.rows.stop]
    pieces.sort(key=lambda piece: piece.chunk.offsets[1:])
    edges = {start, stop, *(piece.rows.start for piece in pieces if piece.rows.start > start)}
    for top, bottom in pairwise(sorted(edges)):
        parts = [each.load()[top - each.rows.start : bottom - each.rows.start] for each in pieces if top in each.rows]
        yield parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class StoreWriter:
    """PyTorch's own writer would keep a piece of every tensor in memory."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file, self._index = file, dcp.Metadata({}, storage_data={})

    @classmethod
    @contextmanager
    def into(cls, folder: Path) -> Iterator["StoreWriter"]:
        with (folder / _FILE).open("wb") as file:
            yield (writer := cls(file))
        (folder / INDEX).write_bytes(pickle.dumps(writer._index))

    def add(
        self, key: str, lazy: Lazy, dtype: torch.dtype | None, place: tuple[int, ...] = (), counts: tuple[int, ...] = ()
    ) -> None:
        """With `place`, it lies there along the first axes, of lengths `counts`, of the tensor `key`."""
        written, row = lazy.written_as(dtype), 0
        empty = dcp.TensorStorageMetadata(TensorProperties(written), torch.Size([*counts, *lazy.shape]), [])
        chunks = self._index.state_dict_metadata.setdefault(key, empty).chunks  # type: ignore[union-attr]
        for block in lazy.rows(0, lazy.shape[0]):
            for values in block.split(max(PIECE_ELEMENTS // math.prod(lazy.shape[1:]), 1)):
                offsets, start = torch.Size([*place, *[row, 0][: values.ndim]]), self._file.tell()
                piece = cast(key.removeprefix(_KIND), values, written)[(None,) * len(place)]
                _save(piece, self._file)
                chunks.append(dcp.ChunkStorageMetadata(offsets, piece.shape))
                self._index.storage_data[MetadataIndex(key, offsets)] = self._since(start)
                row += len(values)

    def add_object(self, key: str, value: object) -> None:
        start = self._file.tell()
        torch.save(value, self._file)
        self._index.state_dict_metadata[key] = dcp.BytesStorageMetadata()
        self._index.storage_data[MetadataIndex(key)] = self._since(start)

    def _since(self, start: int) -> _StorageInfo:
        return _StorageInfo(_FILE, start, self._file.tell() - start)


def write_store(folder: Path, tensors: Mapping[str, Lazy], dtype: torch.dtype | None = None) -> None:
    with StoreWriter.into(folder) as store:
        for name, lazy in tensors.items():
            store.add(_KIND + name, lazy, dtype)


def _save(values: torch.Tensor, file: io.BufferedWriter) -> None:
    # `torch.save` writes all that a view is a part of. This is the same memory without the rest.
    alone = torch.frombuffer(values.contiguous().view(-1).view(torch.uint8).numpy().data, dtype=values.dtype)
    try:
        torch.save(alone.view(values.shape), file)
    except RuntimeError as error:  # it hides a full disk behind a failure of its own clean-up
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
