"""The header of a .safetensors file. This module does not import torch.

We read it ourselves, since the safetensors library opens only files on a disk.
"""

import json
import operator
from typing import NamedTuple

from shardwright.convert.binary_files import open_to_read
from shardwright.errors import UserError
from shardwright.store.url_path import AnyPath

_LENGTH_BYTES = 8
_LARGEST_HEADER = 10**8  # The format sets this limit.


class TensorEntry(NamedTuple):
    """A tensor's description. Its values are the file's bytes from `start` to `stop`."""

    start: int
    stop: int
    dtype_name: str
    shape: tuple[int, ...]


def read_header(path: AnyPath) -> dict[str, TensorEntry]:
    """Return the tensors in the order of their bytes, which must cover the rest of the file exactly."""
    with open_to_read(path) as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _LARGEST_HEADER:
            raise damaged(path, "its header is too large")
        text = file.read(length)
    end = _LENGTH_BYTES + length
    try:
        entries = {name: _entry(value, end) for name, value in json.loads(text).items() if name != "__metadata__"}
    except (ValueError, TypeError, LookupError, AttributeError):
        raise damaged(path, "its header is not valid") from None
    entries = dict(sorted(entries.items(), key=lambda item: item[1]))
    for name, entry in entries.items():
        if entry.start != end or min(entry.shape, default=0) < 0:
            raise damaged(path, f"the place or the shape of {name} is wrong")
        end = entry.stop
    if end != path.stat().st_size:
        raise damaged(path, f"it should have {end:,} bytes")
    return entries


def _entry(value: dict, data_start: int) -> TensorEntry:
    start, stop = (data_start + operator.index(offset) for offset in value["data_offsets"])
    return TensorEntry(start, stop, str(value["dtype"]), tuple(map(operator.index, value["shape"])))


def damaged(path: AnyPath, cause: str) -> UserError:
    return UserError(f"{path} is truncated or damaged ({cause}). Download or copy it again.")
