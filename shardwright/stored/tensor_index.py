"""The index of a checkpoint's tensors, and writing one of its chunks."""

import io
import pickle
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp

from shardwright.errors import UserError
from shardwright.files import read_bytes
from shardwright.store.url_path import AnyPath

INDEX = ".metadata"
_ALLOWED_GLOBALS = {
    "torch": {"Size", "float64", "float32", "float16", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _IndexUnpickler(pickle.Unpickler):
    """An unpickler that allows only the index's own classes, so that a downloaded index cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not part of a checkpoint")
        return super().find_class(module, name)


def read_index(folder: AnyPath) -> dcp.Metadata:
    """Read the index alone. Every rank calls this, so it must not look at the files of all the others."""
    try:
        return _IndexUnpickler(io.BytesIO(read_bytes(folder / INDEX))).load()
    except (EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{INDEX} is refused: {error}") from None


def torch_save(value: object, file: IO[bytes]) -> None:
    """Call `torch.save`, and raise the OSError of a full disk, which it hides behind a failure of its own clean-up."""
    try:
        torch.save(value, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
