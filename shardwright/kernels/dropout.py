"""Dropout without a generator: whether an element is kept is a hash of its row's key and its column.

A key is a 32-bit number in an int64 tensor, where no product overflows. The multipliers are from Chris Wellons's
hash-prospector. All of this is pointwise, so the compiler fuses it, also into flex attention.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW = (1 << 32) - 1


def _scrambled(x: Tensor) -> Tensor:
    x = (x * 0x21F0AAAD) & _LOW
    return ((x ^ (x >> 15)) * 0x735A2D97) & _LOW


def fork(keys: Tensor | int, number: Tensor | int) -> Tensor:
    """Other keys for each `number`, which broadcasts against them. One of the two is a tensor."""
    # The inner mask keeps Inductor from folding a multiple of `arange` into an index, which Triton computes in int32.
    x: Tensor = (keys + (((number + 1) & _LOW) * 0x9E3779B9 & _LOW)) & _LOW  # type: ignore[assignment]
    x = _scrambled(x ^ (x >> 16))
    return x ^ (x >> 15)


def is_kept(row: Tensor, column: Tensor, probability: float) -> Tensor:
    """From their keys."""
    return _scrambled(row ^ column) >= int(probability * (_LOW + 1))


class DropoutMask(NamedTuple):
    probability: float
    rows: Tensor  # a key for each
    columns: Tensor

    def apply(self, x: Tensor) -> Tensor:
        return x.where(is_kept(self.rows[..., None], self.columns, self.probability), 0) * (1 / (1 - self.probability))


def dropout_mask(probability: float, rows: Tensor, columns: int, first_column: int = 0) -> DropoutMask:
    numbers = torch.arange(first_column, first_column + columns, device=rows.device)
    return DropoutMask(probability, rows, fork(0, numbers))
