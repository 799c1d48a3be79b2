"""Tensors that are loaded only when they are needed, and turning them into the bytes to write."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from shardwright.convert.pickles import SavedTensor
from shardwright.errors import UserError, refuse
from shardwright.progress import Progress

# A cast of this many values stays in the processor's cache, and needs no second copy of the tensor.
VALUES_AT_ONCE = 1 << 18

Shape = tuple[int, ...]
# Such a function takes the first row and the end of a range of rows, and gives those rows in consecutive blocks.
ReadRows = Callable[[int, int], Iterable[torch.Tensor]]


def empty_mapped(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a tensor in an anonymous mapping, so that freeing it returns its memory to the system.

    malloc would keep freed blocks of up to 32 MiB.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=dtype).view(shape)


def map_saved_tensor(saved: SavedTensor, dtype: torch.dtype) -> torch.Tensor:
    """Map a tensor of a `torch.save` file into memory. The mapping is its own, so its pages are freed with it."""
    if 0 in saved.shape:
        return torch.empty(saved.shape, dtype=dtype)
    try:
        values = torch.frombuffer(saved.storage.memory_map(), dtype=dtype)
        return values[saved.offset :].as_strided(saved.shape, saved.stride)
    except (RuntimeError, ValueError):  # The tensor reaches beyond its storage.
        raise saved.storage.damaged() from None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape and dtype are known, and whose values are read on demand.

    What `load` returns may be a view of a mapped file, so do not change it, and drop it after use.
    """

    shape: Shape
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]
    read_rows: ReadRows | None = None  # This is set if reading some rows costs less than loading the whole tensor.
    keeps_dtype: bool = False  # If this is true, an export never casts the tensor.

    @classmethod
    def of_rows(cls, shape: Shape, dtype: torch.dtype, read_rows: ReadRows) -> "LazyTensor":
        """Build a lazy tensor from a function that reads a range of its rows."""

        def load() -> torch.Tensor:
            whole = empty_mapped(shape, dtype)
            row = 0
            for block in read_rows(0, shape[0]):
                whole[row : row + len(block)] = block
                row += len(block)
            return whole

        return cls(shape, dtype, load, read_rows)

    def rows(self, start: int, stop: int) -> Iterable[torch.Tensor]:
        """Read the rows from `start` to `stop`, in consecutive blocks."""
        return self.read_rows(start, stop) if self.read_rows else [self.load()[start:stop]]

    def row_slice(self, start: int, stop: int) -> "LazyTensor":
        """Return the rows from `start` to `stop` as a lazy tensor."""
        shape = (stop - start, *self.shape[1:])
        return LazyTensor.of_rows(shape, self.dtype, lambda first, end: self.rows(start + first, start + end))

    def row_chunks(self, count: int) -> list["LazyTensor"]:
        """Cut the rows into `count` equal parts, such as one for each expert."""
        rows = self.shape[0] // count
        return [self.row_slice(number * rows, (number + 1) * rows) for number in range(count)]

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], self.dtype, lambda: self.load().T)

    def reshaped(self, shape: Shape) -> "LazyTensor":
        return LazyTensor(shape, self.dtype, lambda: self.load().reshape(shape))

    def written_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        """Return its dtype in an export to `dtype`. Only floating-point tensors are cast, and None casts nothing."""
        if dtype is None or self.keeps_dtype or not self.dtype.is_floating_point:
            return self.dtype
        return dtype

    def nbytes(self, dtype: torch.dtype | None = None) -> int:
        """Return its size in bytes, as it is or in an export to `dtype`."""
        return math.prod(self.shape) * self.written_dtype(dtype).itemsize


def concat_rows(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Concatenate lazy tensors along their first dimension."""
    *first_rows, total_rows = [0, *accumulate(part.shape[0] for part in parts)]

    def read_rows(start: int, stop: int) -> Iterator[torch.Tensor]:
        for part, first_row in zip(parts, first_rows, strict=True):
            if start < first_row + part.shape[0] and first_row < stop:
                yield from part.rows(max(start - first_row, 0), min(stop - first_row, part.shape[0]))

    return LazyTensor.of_rows((total_rows, *parts[0].shape[1:]), parts[0].dtype, read_rows)


def concat_columns(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Concatenate lazy matrices along their second dimension. A single part may have any shape."""
    if len(parts) == 1:
        return parts[0]
    shape = (parts[0].shape[0], sum(part.shape[1] for part in parts))
    dtype = parts[0].dtype

    def load() -> torch.Tensor:
        return torch.cat([part.load() for part in parts], 1, out=empty_mapped(shape, dtype))

    return LazyTensor(shape, dtype, load)


def cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a floating-point tensor to `dtype`, and refuse if a finite value would become infinite."""
    if {tensor.dtype, dtype} == {torch.float16, torch.bfloat16} and tensor.numel() <= VALUES_AT_ONCE:
        # PyTorch converts between the 16-bit types four times as fast by way of float32, which changes no value.
        result = tensor.float().to(dtype)
    else:
        result = tensor.to(dtype)
    if tensor.dtype == dtype or not tensor.numel() or torch.finfo(dtype).max > torch.finfo(tensor.dtype).max:
        return result
    if not all(map(math.isfinite, torch.aminmax(result))):
        overflowed = tensor[result.isinf() & tensor.isfinite()]
        if overflowed.numel():
            raise UserError(
                f"{name} holds {overflowed[0].item():g}, which overflows {dtype_name(dtype)} (at most "
                f"{torch.finfo(dtype).max:g}). Choose a dtype with a wider range, such as {dtype_name(tensor.dtype)}."
            )
    return result


def byte_chunks(name: str, lazy: LazyTensor, dtype: torch.dtype | None) -> Iterator[memoryview]:
    """Load a tensor, and yield its row-major bytes in `dtype`, a small chunk at a time."""
    for block in lazy.read_rows(0, lazy.shape[0]) if lazy.read_rows else [_load_checked(name, lazy)]:
        if block.numel():
            # Unlike `view(-1)`, this also gives a single element the stride 1, which a view as bytes needs.
            flat = block.contiguous().as_strided([block.numel()], [1])
            for values in flat.split(VALUES_AT_ONCE):
                yield cast(name, values, lazy.written_dtype(dtype)).view(torch.uint8).numpy().data


def _load_checked(name: str, lazy: LazyTensor) -> torch.Tensor:
    """Load a tensor, and check its shape and dtype. They are in the output's header already, and must be true."""
    tensor = lazy.load().detach()
    if (tensor.shape, tensor.dtype) != (lazy.shape, lazy.dtype):
        raise RuntimeError(f"{name} was declared {lazy.dtype} {lazy.shape}, and is {tensor.dtype} {tensor.shape}")
    return tensor


@contextmanager
def with_progress(tensors: Mapping[str, LazyTensor]) -> Iterator[dict[str, LazyTensor]]:
    """Wrap lazy tensors so that loading them advances a progress display."""
    total_bytes = sum(lazy.nbytes() for lazy in tensors.values())
    done_bytes = 0

    def report_and_read(name: str, read: Callable[..., Any], *row_range: int) -> Any:
        nonlocal done_bytes
        progress.update(done_bytes, f"{done_bytes / max(total_bytes, 1):.0%}  {name}")
        done_bytes += tensors[name].nbytes()
        return read(*row_range)

    def wrap(name: str, lazy: LazyTensor) -> LazyTensor:
        read_rows = partial(report_and_read, name, lazy.read_rows) if lazy.read_rows else None
        return replace(lazy, load=partial(report_and_read, name, lazy.load), read_rows=read_rows)

    with Progress(total_bytes) as progress:
        yield {name: wrap(name, lazy) for name, lazy in tensors.items()}


def first_few(problems: list[str]) -> list[str]:
    """Shorten a list of problems for a message. The wrong model has one for each of its hundreds of tensors."""
    if len(problems) <= 10:
        return problems
    return [*problems[:8], f"and {len(problems) - 8} more"]


def check_tensors(tensors: Mapping[str, LazyTensor], shapes: Mapping[str, Sequence[object]], heading: str) -> None:
    """Refuse `tensors`, under `heading`, unless they are floating-point and have exactly these names and shapes."""
    missing = [f"{name} is missing" for name in shapes if name not in tensors]
    unknown = []
    mismatches = []
    for name, lazy in tensors.items():
        if name not in shapes:
            unknown.append(f"{name} is unknown")
        elif list(lazy.shape) != list(shapes[name]):
            mismatches.append(f"{name} has shape {list(lazy.shape)}, not {list(shapes[name])}")
        elif not lazy.dtype.is_floating_point:
            mismatches.append(f"{name} is {lazy.dtype}, not floating-point")
    refuse(heading, first_few(missing) + first_few(unknown) + first_few(mismatches))
