"""Reading and writing one .safetensors file. The library's writer would need all tensors in memory."""

import json
import math
from collections.abc import Mapping
from functools import partial

import torch

from shardwright.convert.safetensors_header import TensorEntry, damaged, read_header
from shardwright.convert.tensors import LazyTensor, byte_chunks
from shardwright.errors import UserError
from shardwright.files import map_range, open_to_write
from shardwright.store.url_path import AnyPath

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


def read_safetensors(path: AnyPath) -> dict[str, LazyTensor]:
    """Return the tensors of a file, of which only the header is read."""
    tensors = {}
    for name, entry in read_header(path).items():
        if entry.dtype_name not in DTYPES:
            raise UserError(f"{name} in {path} is of type {entry.dtype_name}. Use unquantized weights.")
        read_rows = partial(_read_rows, path, entry) if entry.shape else None
        tensors[name] = LazyTensor(
            entry.shape, DTYPES[entry.dtype_name], partial(_load, path, entry, entry.start, entry.shape), read_rows
        )
        if tensors[name].nbytes() != entry.stop - entry.start:
            raise damaged(path, f"{name} has another size than its shape")
    return tensors


def _read_rows(path: AnyPath, entry: TensorEntry, start: int, stop: int) -> list[torch.Tensor]:
    row_bytes = math.prod(entry.shape[1:]) * DTYPES[entry.dtype_name].itemsize
    return [_load(path, entry, entry.start + start * row_bytes, (stop - start, *entry.shape[1:]))]


def _load(path: AnyPath, entry: TensorEntry, start: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Load values from the byte `start` on. They get a mapping of their own, so their pages leave memory with them."""
    dtype = DTYPES[entry.dtype_name]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    content = map_range(path, start, math.prod(shape) * dtype.itemsize)
    is_aligned = start % dtype.itemsize == 0  # Early writers did not pad the header.
    return torch.frombuffer(content if is_aligned else bytearray(content), dtype=dtype).view(shape)


def write_safetensors(path: AnyPath, tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None = None) -> None:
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
