"""Pieces of tensors in PyTorch's distributed checkpoint format. Each rank writes and reads only its own."""

import io
import itertools
import math
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardwright.errors import UserError, shared_error
from shardwright.files import open_to_write, read_range, refuse_pointer_at, sync, write_whole
from shardwright.parallel.placement import Normal, Piece
from shardwright.progress import heartbeat
from shardwright.store.folders import in_order
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import checkpoint_store
from shardwright.stored.tensor_index import INDEX, read_index, torch_save

# A rank's pieces by their kind, such as "weight". A tensor is stored as "KIND/NAME".
State = Mapping[str, Sequence[Piece]]

# A rank reads a stored chunk whole, to verify its checksum. So where reads are dear, pieces are saved as small tiles.
SMALLEST_TILE = 1 << 17
_TILES_IN_ALL = 1 << 15  # Tiles grow with the model, since every rank reads the whole index.
_STRIPS = 8  # This is the largest tensor-parallel size whose ranks read only their own columns.
_READ_BYTES = 1 << 23  # Neighbouring chunks are read together, up to this size.
_FP32_BYTES = 4


def save(
    folder: AnyPath,
    state: State,
    group: dist.ProcessGroup | None = None,
    before_index: Callable[[], None] = lambda: None,
) -> None:
    """Write this rank's pieces. All ranks call this together, and a failure on one raises a `UserError` on all.

    The leader calls `before_index` once all pieces are written.
    """
    # Of a replicated piece, only the original is written.
    state = {kind: [piece for piece in pieces if not piece.is_copy] for kind, pieces in state.items()}
    if checkpoint_store(folder.parent).bills_reads:
        state = _in_tiles(state)
    try:
        dcp.save({}, storage_writer=_Writer(folder, before_index), planner=_SavePlanner(state), process_group=group)
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise shared_error(f"{error} (on rank {rank})", error) from None


def load(folder: AnyPath, state: State) -> None:
    """Fill this rank's pieces in place, whatever pieces they were saved as.

    It needs no other rank. `dcp.load` would send every rank's plan through the leader, and back unchanged.
    """
    spans = _joined(_chunks_to_read(read_index(folder), state))

    def fetch(span: list[_ChunkToRead]) -> bytes:
        return read_range(folder / span[0].file, span[0].start, span[-1].stop)

    for span, content in zip(spans, in_order(fetch, spans, checkpoint_store(folder.parent).transfers), strict=True):
        for chunk in span:
            stored = _verified(content[chunk.start - span[0].start : chunk.stop - span[0].start], chunk, folder)
            for item, piece in chunk.uses:
                part = stored[_slices(item.storage_offsets, item.lengths)]
                piece.values.detach()[_slices(item.dest_offsets, item.lengths)] = part
        heartbeat.set()


def _in_tiles(state: State) -> State:
    elements = sum(piece.values.numel() for pieces in state.values() for piece in pieces) * dist.get_world_size()
    size = max(elements // _TILES_IN_ALL, SMALLEST_TILE)
    return {kind: [tile for piece in pieces for tile in _tiles(piece, size)] for kind, pieces in state.items()}


def _tiles(piece: Piece, size: int) -> Iterator[Piece]:
    """Cut a piece into tiles of at most about `size` elements, or of one row."""
    if piece.values.ndim != 2 or piece.values.numel() <= size:
        yield piece
        return
    first_row, first_column = piece.offsets
    rows, columns = piece.values.shape
    width = columns
    if piece.declared and piece.declared.init == Normal(is_projection=True):  # Tensor ranks split its columns.
        width = min(math.ceil(piece.shape[1] / _STRIPS), columns)
        size //= 2
    height = max(size // width, 1)
    for column, row in itertools.product(range(0, columns, width), range(0, rows, height)):
        values = piece.values[row : row + height, column : column + width]
        yield replace(piece, offsets=(first_row + row, first_column + column), values=values)


def _chunk(piece: Piece) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    """Plans one fp32 chunk for each piece."""

    def __init__(self, state: State) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = {
            MetadataIndex(f"{kind}/{piece.name}", piece.offsets): piece
            for kind, pieces in state.items()
            for piece in pieces
        }

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, piece in self._pieces.items():
            tensor_data = TensorWriteData(_chunk(piece), TensorProperties(torch.float32), torch.Size(piece.shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=tensor_data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        values = self._pieces[write_item.index].values.detach().float()  # A frozen weight has no fp32 master.
        # `torch.save` writes the whole buffer that a view lies in. This is the same memory without one.
        return torch.from_numpy(values.contiguous().cpu().numpy())


class _Writer(dcp.StorageWriter):
    """Streams a rank's chunks into files of its own. The leader then writes the index."""

    def __init__(self, folder: AnyPath, before_index: Callable[[], None]) -> None:
        self._folder = folder
        self._before_index = before_index
        self._store = checkpoint_store(folder.parent)

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        self._folder.mkdir(parents=True, exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return [replace(plan, storage_data=rank) for rank, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        suffix = self._store.file_suffix()

        def write_file(numbered: tuple[int, list[dcp.WriteItem]]) -> list[WriteResult]:
            number, items = numbered
            path = self._folder / f"__{plan.storage_data}_{number}{suffix}.distcp"
            results = []
            with open_to_write(path) as file:
                for item in items:
                    start = file.tell()
                    torch_save(planner.resolve_data(item), file)
                    length = file.tell() - start
                    results.append(WriteResult(item.index, length, _StorageInfo(path.name, start, length)))
            sync(path)
            heartbeat.set()
            return results

        by_file = in_order(write_file, enumerate(self._by_file(plan.items)), self._store.transfers)
        done: Future[list[WriteResult]] = Future()
        done.set_result([result for results in by_file for result in results])
        return done

    def _by_file(self, items: Sequence[dcp.WriteItem]) -> list[list[dcp.WriteItem]]:
        files: list[list[dcp.WriteItem]] = [[]]
        size = 0
        for item in items:
            assert item.tensor_data is not None
            if size >= self._store.file_bytes:
                files.append([])
                size = 0
            files[-1].append(item)
            size += _FP32_BYTES * item.tensor_data.chunk.sizes.numel()
        return files

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for of_rank in results for result in of_rank}
        self._before_index()
        write_whole(self._folder / INDEX, pickle.dumps(metadata))


class _ChunkToRead(NamedTuple):
    """The bytes of a stored chunk, and the parts of this rank's pieces that come from it."""

    file: str
    start: int
    stop: int
    uses: list[tuple[dcp.ReadItem, Piece]]


def _chunks_to_read(index: dcp.Metadata, state: State) -> list[_ChunkToRead]:
    """Find the stored chunks that overlap the pieces, and refuse a checkpoint that does not cover those."""
    pieces_by_name: dict[str, list[Piece]] = defaultdict(list)
    for kind, pieces_of_kind in state.items():
        for piece in pieces_of_kind:
            pieces_by_name[f"{kind}/{piece.name}"].append(piece)
    uses = defaultdict(list)
    for name, pieces in pieces_by_name.items():
        stored = index.state_dict_metadata.get(name)
        if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != pieces[0].shape:
            raise UserError(f"it has no tensor {name} of shape {pieces[0].shape}")
        items = create_read_items_for_chunk_list(name, stored, [_chunk(piece) for piece in pieces])
        if sum(item.lengths.numel() for item in items) != sum(piece.values.numel() for piece in pieces):
            raise UserError(f"it holds only a part of {name}")
        for item in items:
            assert item.dest_index.index is not None
            place = index.storage_data[item.storage_index]
            piece = pieces[item.dest_index.index]
            uses[place.relative_path, place.offset, place.offset + place.length].append((item, piece))
    return [_ChunkToRead(*place, uses[place]) for place in sorted(uses)]


def _joined(chunks: Sequence[_ChunkToRead]) -> list[list[_ChunkToRead]]:
    """Group chunks that follow one another in a file, so that one request reads them."""
    spans: list[list[_ChunkToRead]] = []
    for chunk in chunks:
        follows = bool(spans) and (spans[-1][-1].file, spans[-1][-1].stop) == (chunk.file, chunk.start)
        if follows and chunk.stop - spans[-1][0].start <= _READ_BYTES:
            spans[-1].append(chunk)
        else:
            spans.append([chunk])
    return spans


def _verified(content: bytes, chunk: _ChunkToRead, folder: AnyPath) -> torch.Tensor:
    """Parse a stored chunk, which is a zip file, and verify the checksums that `torch.load` never looks at."""
    file = io.BytesIO(content)
    if not zipfile.is_zipfile(file) or zipfile.ZipFile(file).testzip():
        # Git LFS may hold only the large data files, and then the index and the description opened without error.
        refuse_pointer_at(folder / chunk.file)
        raise UserError(f"{chunk.file} is damaged between bytes {chunk.start:,} and {chunk.stop:,}")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def _slices(offsets: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True))
