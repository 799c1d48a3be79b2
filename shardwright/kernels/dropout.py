"""Dropout without a generator: whether an element is kept is a hash of its row's key and its column.

A key is a 32-bit number in an int64 tensor, where no product overflows. The multipliers are from Chris Wellons's
hash-prospector. All of this is pointwise, so the compiler fuses it, also into flex attention.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW_32_BITS = (1 << 32) - 1


def _scrambled(x: Tensor) -> Tensor:
    x = (x * 0x21F0AAAD) & _LOW_32_BITS
    return ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32_BITS


def fork(keys: Tensor | int, number: Tensor | int) -> Tensor:
    """Derive independent keys for each `number`, which broadcasts against `keys`. One of the two must be a tensor."""
    # The inner mask keeps Inductor from folding a multiple of `arange` into an index, which Triton computes in int32.
    x: Tensor = (keys + (((number + 1) & _LOW_32_BITS) * 0x9E3779B9 & _LOW_32_BITS)) & _LOW_32_BITS  # type: ignore[assignment]
    x = _scrambled(x ^ (x >> 16))
    return x ^ (x >> 15)


def is_kept(row_key: Tensor, column_key: Tensor, probability: float) -> Tensor:
    """Tell which elements survive a dropout with this probability, from the keys of their rows and columns."""
    return _scrambled(row_key ^ column_key) >= int(probability * (_LOW_32_BITS + 1))


class DropoutMask(NamedTuple):
    """A dropout mask that is never stored: it is computed from its keys wherever it is applied."""

    probability: float
    rows: Tensor  # a key for each row, in the shape of all dimensions but the last
    columns: Tensor  # a key for each index of the last dimension

    def apply(self, x: Tensor) -> Tensor:
        kept = is_kept(self.rows[..., None], self.columns, self.probability)
        return x.where(kept, 0) * (1 / (1 - self.probability))


def dropout_mask(probability: float, rows: Tensor, columns: int, first_column: int = 0) -> DropoutMask:
    """Build the mask for the row keys `rows`, and for `columns` columns of the whole tensor from `first_column` on."""
    numbers = torch.arange(first_column, first_column + columns, device=rows.device)
    return DropoutMask(probability, rows, fork(0, numbers))
