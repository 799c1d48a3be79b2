"""Reading and writing MindSpore's .ckpt files.

A file is a sequence of protobuf entries, which a checksum may follow. These are the messages and their fields:

    file    1: entry, repeated
    entry   1: name   2: tensor
    tensor  1: dimension, repeated   2: dtype   3: data

A large tensor takes several adjacent entries, each with the whole shape and a slice of the data.
"""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import IO, BinaryIO, NamedTuple

import torch

from shardwright.convert.binary_files import crc32_of, open_to_read
from shardwright.convert.tensors import LazyTensor, Shape, byte_chunks, empty_mapped
from shardwright.errors import UserError
from shardwright.files import open_to_write
from shardwright.store.url_path import AnyPath

SLICE_BYTES = 512 << 20
DTYPES = {
    "Float16": torch.float16,
    "Float32": torch.float32,
    "Float64": torch.float64,
    "BFloat16": torch.bfloat16,
    "Int8": torch.int8,
    "Int16": torch.int16,
    "Int32": torch.int32,
    "Int64": torch.int64,
    "UInt8": torch.uint8,
    "UInt16": torch.uint16,
    "UInt32": torch.uint32,
    "UInt64": torch.uint64,
    "Bool": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# A protobuf tag is the field's number times 8, plus 2 if a length follows.
_ENTRY_TAG = b"\x0a"
_NAME_TAG = b"\x0a"
_TENSOR_TAG = b"\x12"
_DIMENSION_TAG = b"\x08"
_DTYPE_TAG = b"\x12"
_DATA_TAG = b"\x1a"
_CRC_MARK = b"crc_num"
_CRC_BYTES = 10


def write_ckpt(path: AnyPath, tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None = None) -> None:
    """Write the tensors in `dtype`, loading one at a time."""
    with open_to_write(path) as file:
        for name, lazy in tensors.items():
            _write_tensor(file, name, lazy, dtype)


def _write_tensor(file: IO[bytes], name: str, lazy: LazyTensor, dtype: torch.dtype | None) -> None:
    """Write a tensor as entries with at most `SLICE_BYTES` of data."""
    header = partial(_entry_header, name, lazy.shape, _DTYPE_NAMES[lazy.written_dtype(dtype)])
    left_in_tensor = lazy.nbytes(dtype)
    left_in_entry = min(left_in_tensor, SLICE_BYTES)
    file.write(header(left_in_entry))
    for chunk in byte_chunks(name, lazy, dtype):
        while chunk:
            if not left_in_entry:
                left_in_entry = min(left_in_tensor, SLICE_BYTES)
                file.write(header(left_in_entry))
            written = file.write(chunk[:left_in_entry])
            chunk = chunk[written:]
            left_in_entry -= written
            left_in_tensor -= written


def _entry_header(name: str, shape: Shape, dtype: str, data_size: int) -> bytes:
    """Encode all of an entry that comes before its `data_size` bytes of data."""

    def field(tag: bytes, content: bytes, bytes_to_follow: int = 0) -> bytes:
        return tag + _encode_varint(len(content) + bytes_to_follow) + content

    dimensions = b"".join(_DIMENSION_TAG + _encode_varint(dimension) for dimension in shape)
    tensor = dimensions + field(_DTYPE_TAG, dtype.encode()) + field(_DATA_TAG, b"", data_size)
    entry = field(_NAME_TAG, name.encode()) + field(_TENSOR_TAG, tensor, data_size)
    return field(_ENTRY_TAG, entry, data_size)


def _encode_varint(value: int) -> bytes:
    """Encode an integer in groups of 7 bits, the lowest first. All bytes but the last have their top bit set."""
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


class _CkptEntry(NamedTuple):
    """One entry of a file, which holds a tensor's data or a slice of it."""

    name: str
    shape: Shape
    dtype: str
    data_start: int
    data_size: int


def read_ckpt(path: AnyPath) -> dict[str, LazyTensor]:
    """Return the tensors of a file. Only the headers are read, unless there is a checksum to verify."""
    tensors: dict[str, LazyTensor] = {}
    with open_to_read(path) as file:
        by_tensor = groupby(_read_entries(file, path), lambda entry: (entry.name, entry.shape, entry.dtype))
        for (name, shape, dtype), group in by_tensor:
            entries = list(group)
            data_size = sum(entry.data_size for entry in entries)
            if name in tensors:
                raise UserError(f"{path} holds {name} twice. Save it again with one tensor for each name.")
            if dtype not in DTYPES:
                raise UserError(f"{name} in {path} is of type {dtype}. Save the unquantized weights alone.")
            if shape == (0,) and data_size:
                shape = ()  # MindSpore may write a scalar this way.
            lazy = LazyTensor(shape, DTYPES[dtype], partial(_load, path, entries, shape))
            if data_size != lazy.nbytes():
                raise _damaged(path, f"{name} has {data_size} of its {lazy.nbytes()} bytes")
            tensors[name] = lazy
    if not tensors:
        raise _damaged(path, "it has no tensors")
    return tensors


def _damaged(path: AnyPath, cause: object) -> UserError:
    return UserError(f"{path} is truncated, damaged or not a MindSpore checkpoint: {cause}. Copy or save it again.")


def _read_entries(file: BinaryIO, path: AnyPath) -> Iterator[_CkptEntry]:
    """Yield the entries of a file, and then verify its checksum if it has one."""
    file_size = path.stat().st_size
    while (start := file.tell()) < file_size:
        only_checksum_fits = file_size - start == len(_CRC_MARK) + _CRC_BYTES
        if only_checksum_fits and os.pread(file.fileno(), len(_CRC_MARK), start) == _CRC_MARK:
            checksum = crc32_of(file, 0, start)
            if file.read() != _CRC_MARK + checksum.to_bytes(_CRC_BYTES, "big"):
                raise _damaged(path, "its checksum does not match")
            return
        try:
            yield _read_entry(file, file_size)
        except ValueError as error:
            raise _damaged(path, f"in the entry at byte {start}, {error}") from None


def _read_entry(file: BinaryIO, file_size: int) -> _CkptEntry:
    """Read the header of the entry at the file's position, and skip its data. Damage raises a ValueError."""
    entry_size = _read_field_length(file, _ENTRY_TAG, "the content", file_size)
    end = file.tell() + entry_size
    name = file.read(_read_field_length(file, _NAME_TAG, "the name", end)).decode()
    _read_field_length(file, _TENSOR_TAG, f"the tensor of {name}", end)
    shape = []
    while file.read(1) == _DIMENSION_TAG:
        shape.append(_read_varint(file))
    file.seek(-1, os.SEEK_CUR)
    dtype = file.read(_read_field_length(file, _DTYPE_TAG, f"the dtype of {name}", end)).decode()
    data_size = _read_field_length(file, _DATA_TAG, f"the data of {name}", end)
    entry = _CkptEntry(name, tuple(shape), dtype, file.tell(), data_size)
    file.seek(end)
    return entry


def _read_field_length(file: BinaryIO, tag: bytes, description: str, end: int) -> int:
    """Read the tag and the length of a field, whose content must lie before the position `end`."""
    if file.read(1) != tag:
        raise ValueError(f"{description} is missing")
    length = _read_varint(file)
    if length > end - file.tell():
        raise ValueError(f"{description} ends early")
    return length


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        byte = file.read(1)
        if not byte:
            raise ValueError("the file ends early")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number is too long")


def _load(path: AnyPath, entries: list[_CkptEntry], shape: Shape) -> torch.Tensor:
    """Read the data of a tensor's entries into one tensor."""
    tensor = empty_mapped(shape, DTYPES[entries[0].dtype])
    unfilled = tensor.view(-1).view(torch.uint8).numpy().data
    with path.open("rb") as file:
        for entry in entries:
            file.seek(entry.data_start)
            if file.readinto(unfilled[: entry.data_size]) != entry.data_size:
                raise _damaged(path, f"{entry.name} ends early")
            unfilled = unfilled[entry.data_size :]
    return tensor
