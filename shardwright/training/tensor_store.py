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
from shardwright.stored.tensor_index import read_index

# A rank's pieces by their kind, such as "weight". A tensor is stored as "KIND/NAME".
State = Mapping[str, Sequence[Piece]]


def save(folder: Path, state: State, group: dist.ProcessGroup | None = None) -> None:
    """Write this rank's pieces. All ranks call this together, and a failure on one raises a `UserError` on all."""
    # Copying ahead would synchronize with the GPU, also during a background save.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(state), process_group=group)
    except dcp.CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise shared_error(f"{error} (on rank {rank})", error) from None


def load(folder: Path, state: State) -> None:
    """Fill this rank's pieces in place, whatever pieces they were saved as.

    It needs no other rank. `dcp.load` would send every rank's plan through the leader, and back unchanged.
    """
    index = read_index(folder)
    planner = _LoadPlanner(state)
    reader = _Reader(folder)
    planner.set_up_planner({}, index)
    reader.set_up_storage_reader(index, is_coordinator=False)
    reader.read_data(planner.create_local_plan(), planner).wait()


def _chunk(piece: Piece) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    """Plans one fp32 chunk for each piece. Of a replicated piece, only the original is written."""

    def __init__(self, state: State) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = {
            MetadataIndex(f"{kind}/{piece.name}", piece.offsets): piece
            for kind, pieces in state.items()
            for piece in pieces
            if not piece.is_copy
        }

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, piece in self._pieces.items():
            tensor_data = TensorWriteData(_chunk(piece), TensorProperties(torch.float32), torch.Size(piece.shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=tensor_data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        values = self._pieces[write_item.index].values.float()  # A frozen weight has no fp32 master.
        # The writer clones, and keeps, any view of a larger buffer. This is the same memory without one.
        return torch.from_numpy(values.numpy()) if values.is_cpu else values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Plans reads of the stored chunks that overlap each piece, and refuses a checkpoint that does not cover it."""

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
            reads = create_read_items_for_chunk_list(name, stored, [_chunk(piece) for piece in pieces])
            if sum(read.lengths.numel() for read in reads) != sum(piece.values.numel() for piece in pieces):
                raise UserError(f"it holds only a part of {name}")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        assert index.index is not None
        return self._pieces[index.fqn][index.index].values


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Store no metadata. The default is a pickled path, whose class depends on the Python version."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Write the pieces, and report a full disk as the `OSError` that it is."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # `torch.save` hides a full disk behind a failure of its own clean-up.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class _Reader(dcp.FileSystemReader):
    def _slice_file(self, file: Any, sinfo: Any) -> io.BytesIO:
        """Read a stored chunk, which is a zip file, and verify the checksums that `torch.load` never looks at."""
        file.seek(sinfo.offset)
        piece = io.BytesIO(file.read(sinfo.length))
        if not zipfile.is_zipfile(piece) or zipfile.ZipFile(piece).testzip():
            # Git LFS may hold only the large data files, and then the index and the description opened without error.
            refuse_pointer_at(Path(self.path, sinfo.relative_path))
            raise UserError(f"{sinfo.relative_path} is damaged between bytes {sinfo.offset:,} and {file.tell():,}")
        piece.seek(0)
        return piece
