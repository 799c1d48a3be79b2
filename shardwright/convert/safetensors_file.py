"""One .safetensors file. The library reads it; we write it, since the library needs all tensors at once."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from shardwright.convert.tensors import Lazy, byte_chunks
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
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def read_safetensors(path: Path) -> dict[str, Lazy]:
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                entry = file.get_slice(name)
                if entry.get_dtype() not in DTYPES:
                    raise UserError(f"{name} in {path} is of type {entry.get_dtype()}. Use unquantized weights.")
                tensors[name] = Lazy(tuple(entry.get_shape()), DTYPES[entry.get_dtype()], partial(_load, path, name))
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from None
    return tensors


def _load(path: Path, name: str) -> torch.Tensor:
    # A mapping for each tensor, so that its pages leave memory with it.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def write_safetensors(path: Path, tensors: Mapping[str, Lazy], dtype: torch.dtype | None = None) -> None:
    # Wide types first, after a header of a multiple of 8 bytes, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].written_as(dtype).itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        lazy = tensors[name]
        start, end = end, end + lazy.size(dtype)
        header[name] = {"dtype": _NAMES[lazy.written_as(dtype)], "shape": lazy.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(byte_chunks(name, tensors[name], dtype))
