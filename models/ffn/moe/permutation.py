"""Copying tokens into rows that are sorted by destination, and summing each token's rows again.

A destination is an expert, or a rank that holds experts. Both directions are gathers, and each is the other's backward
pass. Autograd's own would be a scatter, which on a GPU adds rows in any order, and in 16 bits rounds after each.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_NO_ROW = -1


class Permutation(NamedTuple):
    """Which row holds which token. The rows of one destination keep the order of their tokens.

    There may be more rows than copies of tokens. The spare rows come last, and count as the last destination's.
    """

    token_of_row: Tensor
    destination_of_row: Tensor
    is_spare: Tensor
    rows_per_destination: Tensor
    row_of_pair: Tensor
    """The `[tokens, destinations]` row of each copy, or -1 where the token does not go."""
    rows_of_token: Tensor
    """The same without most of the -1s, as `[tokens, the most copies of one token]`."""

    def permute(self, x: Tensor) -> Tensor:
        """Copy `[tokens, hidden]` to `[rows, hidden]`. The gradients of the spare rows are ignored."""
        return _Gather.apply(x, self.token_of_row, self.rows_of_token)

    def permute_pairs(self, values: Tensor) -> Tensor:
        """Give each row its own of `[tokens, destinations, size]`. The spare rows get zeros."""
        pair_of_row = self.token_of_row * values.shape[1] + self.destination_of_row
        rows = _Gather.apply(values.flatten(0, 1), pair_of_row, self.row_of_pair.reshape(-1, 1))
        return rows.masked_fill(self.is_spare[:, None], 0)

    def combine(self, rows: Tensor) -> Tensor:
        """Sum `[rows, hidden]` to `[tokens, hidden]`, without the spare rows."""
        return _SumRows.apply(rows, self.token_of_row, self.rows_of_token)


def permutation_of(goes_to: Tensor, most_copies: int, row_numbers: Tensor) -> Permutation:
    """Lay out the rows for a `[tokens, destinations]` mask in which no token has more than `most_copies`.

    `row_numbers` is an `arange` over the rows. It is a tensor so that a compiled graph can take any number of them.
    """
    tokens, destinations = goes_to.shape
    # Go through all pairs of a destination and a token. A pair's row is the number of copies before it.
    copies_before = F.pad(goes_to.T.flatten().long(), (1, 0)).cumsum(0)
    row_of_pair = copies_before[:-1].view(destinations, tokens).T.where(goes_to, _NO_ROW)
    pair_of_row = torch.searchsorted(copies_before, row_numbers, right=True) - 1
    is_spare = pair_of_row == goes_to.numel()
    pair_of_row = pair_of_row.clamp(max=goes_to.numel() - 1)

    first_rows = copies_before[torch.arange(destinations, device=goes_to.device) * tokens]
    return Permutation(
        token_of_row=pair_of_row % tokens,
        destination_of_row=pair_of_row // tokens,
        is_spare=is_spare,
        rows_per_destination=first_rows.diff(append=first_rows.new_full((1,), len(row_numbers))),
        row_of_pair=row_of_pair,
        rows_of_token=row_of_pair.sort(1, descending=True).values[:, :most_copies],
    )


def _sum_rows(rows: Tensor, rows_of_token: Tensor) -> Tensor:
    """Add up each token's rows in a fixed order, in at least fp32. The compiler makes one kernel of the loop."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros(len(rows_of_token), rows.shape[1], dtype=dtype)
    for row, exists in zip(rows_of_token.clamp(min=0).T, rows_of_token.T != _NO_ROW, strict=True):
        total = total + rows.index_select(0, row).where(exists[:, None], 0)
    # Under torch 2.11's compiler, an autograd function gets no gradient if its last operator returns its own input.
    return total.to(rows.dtype, copy=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_token)
        return x.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad, *ctx.saved_tensors), None, None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return _sum_rows(rows, rows_of_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
