"""Pieces of tensors in PyTorch's distributed checkpoint format. Each rank writes and reads only its own."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwright.errors import UserError, shared_error
from shardwright.files import refuse_pointer_at
from shardwright.parallel.placement import Piece
from shardwright.parallel.world import on_all_ranks
from shardwright.stored.tensor_index import read_index

State = Mapping[str, Sequence[Piece]]  # by kind; a tensor is stored as "KIND/NAME"


def save(folder: Path, state: State, group: dist.ProcessGroup | None = None) -> None:
    """Called by all ranks. A failure on one is a `UserError` on all."""
    writer = _Writer(folder, per_thread_copy_ahead=0)  # copying ahead would wait for the GPU, in the background too
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(state), process_group=group)
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise shared_error(f"{error} (on rank {rank})", error) from None


def load(folder: Path, state: State) -> None:
    """Fill the pieces in place, whatever pieces they were saved as. Called by all ranks."""
    on_all_ranks(lambda: _read_own_pieces(folder, state))


def _read_own_pieces(folder: Path, state: State) -> None:
    """Not `dcp.load`, which sends every rank's plan through the leader, and back unchanged."""
    index = read_index(folder)
    planner, reader = _LoadPlanner(state), _Reader(folder)
    planner.set_up_planner({}, index)
    reader.set_up_storage_reader(index, is_coordinator=False)
    reader.read_data(planner.create_local_plan(), planner).wait()


def _chunk(piece: Piece) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, state: State) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = {
            MetadataIndex(f"{kind}/{piece.name}", piece.offsets): piece
            for kind, pieces in state.items()
            for piece in pieces
            if not piece.is_copy
        }

    def create_local_plan(self) -> dcp.SavePlan:
        def describe(piece: Piece) -> TensorWriteData:
            return TensorWriteData(_chunk(piece), TensorProperties(torch.float32), torch.Size(piece.shape))

        items = self._pieces.items()
        return dcp.SavePlan([dcp.WriteItem(i, WriteItemType.SHARD, tensor_data=describe(p)) for i, p in items])

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        values = self._pieces[write_item.index].values.float()  # a frozen weight has no fp32 master
        # The writer clones, and keeps, any view of a larger buffer. This is the same memory without one.
        return torch.from_numpy(values.numpy()) if values.is_cpu else values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, state: State) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for kind, pieces in state.items():
            for piece in pieces:
                self._pieces[f"{kind}/{piece.name}"].append(piece)

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for name, pieces in self._pieces.items():
            stored = self.metadata.state_dict_metadata.get(name)
            if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != pieces[0].shape:
                raise UserError(f"it has no tensor {name} of shape {pieces[0].shape}")
            found = create_read_items_for_chunk_list(name, stored, [_chunk(piece) for piece in pieces])
            if sum(item.lengths.numel() for item in found) != sum(piece.values.numel() for piece in pieces):
                raise UserError(f"it holds only a part of {name}")
            items += found
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        assert index.index is not None
        return self._pieces[index.fqn][index.index].values


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """The default is a pickled path, whose class depends on the Python version."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # `torch.save` hides a full disk behind a failure of its own clean-up.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class _Reader(dcp.FileSystemReader):
    def _slice_file(self, file: Any, sinfo: Any) -> io.BytesIO:
        """A piece is a zip file, whose checksums `torch.save` writes and `torch.load` never looks at."""
        file.seek(sinfo.offset)
        piece = io.BytesIO(file.read(sinfo.length))
        if not zipfile.is_zipfile(piece) or zipfile.ZipFile(piece).testzip():
            refuse_pointer_at(Path(self.path, sinfo.relative_path))
            raise UserError(f"{sinfo.relative_path} is damaged between bytes {sinfo.offset:,} and {file.tell():,}")
        piece.seek(0)
        return piece
