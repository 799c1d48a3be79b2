"""Reading and writing one .safetensors file.

The safetensors library does the reading. The writer is our own, because the library's needs all tensors in memory.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from shardwright.convert.binary_files import open_to_read, open_to_write
from shardwright.convert.tensors import LazyTensor, byte_chunks
from shardwright.errors import UserError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def read_safetensors(path: Path) -> dict[str, LazyTensor]:
    """Return the tensors of a file, of which only the header is read."""
    tensors = {}
    try:
        # The library opens the file by its name, and would call a Git LFS pointer a damaged header.
        with open_to_read(path), safe_open(path, "pt") as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                if header.get_dtype() not in DTYPES:
                    raise UserError(f"{name} in {path} is of type {header.get_dtype()}. Use unquantized weights.")
                tensors[name] = LazyTensor(
                    tuple(header.get_shape()), DTYPES[header.get_dtype()], partial(_load, path, name)
                )
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from None
    return tensors


def _load(path: Path, name: str) -> torch.Tensor:
    # Every tensor gets a mapping of its own, so that its pages leave memory with it.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def write_safetensors(path: Path, tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None = None) -> None:
    """Write the tensors in `dtype`, loading one at a time."""
    # Wide dtypes come first, after a header that is padded to a multiple of 8 bytes, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].written_dtype(dtype).itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        lazy = tensors[name]
        header[name] = {
            "dtype": _DTYPE_NAMES[lazy.written_dtype(dtype)],
            "shape": lazy.shape,
            "data_offsets": [offset, offset + lazy.nbytes(dtype)],
        }
        offset += lazy.nbytes(dtype)
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with open_to_write(path) as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for name in names:
            file.writelines(byte_chunks(name, tensors[name], dtype))
