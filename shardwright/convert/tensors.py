"""Tensors that are loaded only when written, and the way from one to its bytes."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from shardwright.errors import UserError
from shardwright.progress import Progress

# A cast of this many values stays in the processor's cache, and needs no second copy of the tensor.
VALUES_AT_ONCE = 1 << 18

ReadRows = Callable[[int, int], Iterable[torch.Tensor]]


def own_pages(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor whose memory goes back to the system with it. malloc keeps freed blocks of up to 32 MiB."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=dtype).view(shape)


@dataclass(frozen=True)
class Lazy:
    """What `load` will return. That may be a view of a mapped file: do not change it, and drop it after use."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]
    read_rows: ReadRows | None = None  # where a part costs less than the whole
    is_exact: bool = False  # it is never cast

    @classmethod
    def of_rows(cls, shape: tuple[int, ...], dtype: torch.dtype, read_rows: ReadRows) -> "Lazy":
        def load() -> torch.Tensor:
            whole, done = own_pages(shape, dtype), 0
            for block in read_rows(0, shape[0]):
                whole[done : done + len(block)] = block
                done += len(block)
            return whole

        return cls(shape, dtype, load, read_rows)

    def rows(self, start: int, stop: int) -> Iterable[torch.Tensor]:
        """Those rows, in blocks."""
        return self.read_rows(start, stop) if self.read_rows else [self.load()[start:stop]]

    def part(self, start: int, stop: int) -> "Lazy":
        """Those rows."""
        return Lazy.of_rows((stop - start, *self.shape[1:]), self.dtype, lambda a, b: self.rows(start + a, start + b))

    def transposed(self) -> "Lazy":
        return Lazy(self.shape[::-1], self.dtype, lambda: self.load().T)

    def written_as(self, dtype: torch.dtype | None) -> torch.dtype:
        """Only floating-point tensors are cast, and None casts nothing."""
        return dtype if dtype is not None and self.dtype.is_floating_point and not self.is_exact else self.dtype

    def size(self, dtype: torch.dtype | None = None) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.written_as(dtype).itemsize


def joined_rows(parts: Sequence[Lazy]) -> Lazy:
    def read_rows(start: int, stop: int) -> Iterator[torch.Tensor]:
        for part, first in zip(parts, firsts, strict=False):
            if start < first + part.shape[0] and first < stop:
                yield from part.rows(max(start - first, 0), min(stop - first, part.shape[0]))

    firsts = [0, *accumulate(part.shape[0] for part in parts)]
    return Lazy.of_rows((firsts[-1], *parts[0].shape[1:]), parts[0].dtype, read_rows)


def joined_columns(parts: Sequence[Lazy]) -> Lazy:
    if len(parts) == 1:
        return parts[0]

    def load() -> torch.Tensor:
        return torch.cat([part.load() for part in parts], 1, out=own_pages(shape, parts[0].dtype))

    shape = parts[0].shape[0], sum(part.shape[1] for part in parts)
    return Lazy(shape, parts[0].dtype, load)


def cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)` between floating-point types, unless a finite value would become infinite."""
    # PyTorch goes between the 16-bit types four times as fast by way of float32, which changes no value.
    detour = {tensor.dtype, dtype} == {torch.float16, torch.bfloat16} and tensor.numel() <= VALUES_AT_ONCE
    result = (tensor.float() if detour else tensor).to(dtype)
    if tensor.dtype == dtype or not tensor.numel() or torch.finfo(dtype).max > torch.finfo(tensor.dtype).max:
        return result
    if not all(map(math.isfinite, torch.aminmax(result))):
        lost = tensor[result.isinf() & tensor.isfinite()]
        if lost.numel():
            kind, own = (str(each).removeprefix("torch.") for each in (dtype, tensor.dtype))
            raise UserError(
                f"{name} holds {lost[0].item():g}, which overflows {kind} (at most {torch.finfo(dtype).max:g}). "
                f"Choose a dtype with a wider range, such as {own}."
            )
    return result


def byte_chunks(name: str, lazy: Lazy, dtype: torch.dtype | None) -> Iterator[memoryview]:
    """Load a tensor, and give its row-major bytes in `dtype`, a few at a time."""
    for block in lazy.read_rows(0, lazy.shape[0]) if lazy.read_rows else [_loaded(name, lazy)]:
        if block.numel():
            for values in block.contiguous().as_strided([block.numel()], [1]).split(VALUES_AT_ONCE):
                yield cast(name, values, lazy.written_as(dtype)).view(torch.uint8).numpy().data


def _loaded(name: str, lazy: Lazy) -> torch.Tensor:
    tensor = lazy.load().detach()
    # Its header is in the file already, so a difference would corrupt the output.
    if (tensor.shape, tensor.dtype) != (lazy.shape, lazy.dtype):
        raise RuntimeError(f"{name} was declared {lazy.dtype} {lazy.shape}, and is {tensor.dtype} {tensor.shape}")
    return tensor


@contextmanager
def with_progress(tensors: Mapping[str, Lazy]) -> Iterator[dict[str, Lazy]]:
    """The same tensors, which show progress as they are loaded."""
    total, done = sum(lazy.size() for lazy in tensors.values()), 0

    def announce(name: str, read: Callable[..., Any], *rows: int) -> Any:
        nonlocal done
        progress.update(done, f"{done / max(total, 1):.0%}  {name}")
        done += tensors[name].size()
        return read(*rows)

    def shown(name: str, lazy: Lazy) -> Lazy:
        read_rows = partial(announce, name, lazy.read_rows) if lazy.read_rows else None
        return replace(lazy, load=partial(announce, name, lazy.load), read_rows=read_rows)

    with Progress(total) as progress:
        yield {name: shown(name, lazy) for name, lazy in tensors.items()}


def first_few(problems: list[str]) -> list[str]:
    """The wrong model has a problem for each of its hundreds of tensors."""
    return problems if len(problems) <= 10 else [*problems[:8], f"and {len(problems) - 8} more"]
