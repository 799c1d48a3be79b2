"""The sums that a run collects from its forward passes: those of every step, and those of the health metrics."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import UserError
from shardwright.kernels.native import repeat_kv

_QUERIES_AT_ONCE = 256


class StepStatistics:
    """Named fp64 sums over a step's micro-batches and ranks. They share one buffer, so one all-reduce serves them all.

    Every rank must declare the same `sizes`, also for the sums to which it adds nothing. `maxima` has the sizes of
    statistics that keep the largest value, or zero, in place of the sum. They take a second all-reduce.
    """

    def __init__(self, sizes: Mapping[str, int], device: torch.device, maxima: Mapping[str, int] = {}) -> None:
        self._buffer = torch.zeros(sum(sizes.values()), dtype=torch.float64, device=device)
        starts = accumulate(sizes.values(), initial=0)
        self._slices = {name: slice(start, start + sizes[name]) for name, start in zip(sizes, starts, strict=False)}
        self._sums = {name: self._buffer[where] for name, where in self._slices.items()}
        self._maxima_buffer = torch.zeros(sum(maxima.values()), dtype=torch.float64, device=device)
        self._maxima = dict(zip(maxima, self._maxima_buffer.split(list(maxima.values())), strict=True))

    def __getitem__(self, name: str) -> Tensor:
        return self._maxima[name] if name in self._maxima else self._sums[name]

    def clear(self) -> None:
        self._buffer.zero_()
        self._maxima_buffer.zero_()

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Add this rank's `values` to the sums of the same names."""
        for name in values.keys() & self._maxima.keys():
            self._maxima[name].clamp_(min=values[name])
        values = {name: value for name, value in values.items() if name not in self._maxima}
        if undeclared := values.keys() - self._sums.keys():
            raise UserError(f"the loss logs {', '.join(sorted(undeclared))}, which the recipe's `metrics` must list")
        if values:
            addends = [value.detach().double().view(-1) for value in values.values()]
            torch._foreach_add_([self._sums[name] for name in values], addends)

    def all_reduce(self) -> dict[str, list[float]]:
        """Sum over all ranks in place, and return a copy on the host. This is where the host waits for the device."""
        if self._maxima:
            dist.all_reduce(self._maxima_buffer, dist.ReduceOp.MAX)
        dist.all_reduce(self._buffer)
        on_host = self._buffer.tolist()
        return {name: on_host[where] for name, where in self._slices.items()}


class LayerActivations(NamedTuple):
    """One layer's activation statistics, over this rank's heads and tokens. All three are updated in place."""

    sum_of_squares: Tensor
    elements: Tensor
    largest_logit: Tensor

    def record_output(self, x: Tensor) -> None:
        """Record the size of the residual stream after the layer."""
        self.sum_of_squares.add_(x.float().norm(dim=-1).double().square().sum())
        self.elements.add_(x.numel())

    def record_attention(
        self, query: Tensor, key: Tensor, scale: float, window: int | None, documents: Tensor | None
    ) -> None:
        """Record the largest logit between a query and a key that it sees. A position bias does not count.

        `query` and `key` are `[1, heads, seq, size]`, and `documents` is `[seq, 1]`.
        """
        key = repeat_kv(key, query)
        positions = torch.arange(query.shape[2], device=query.device)
        window = window or len(positions)
        for first in range(0, len(positions), _QUERIES_AT_ONCE):
            rows = slice(first, first + _QUERIES_AT_ONCE)
            columns = slice(max(first - window, 0), first + _QUERIES_AT_ONCE)
            distances = positions[rows, None] - positions[columns]
            is_visible = (distances >= 0) & (distances < window)
            if documents is not None:
                is_visible &= (documents[rows] == documents[columns].T) & (documents[rows] >= 0)
            logits = ((query[0, :, rows] * scale) @ key[0, :, columns].mT).amax(0)
            self.largest_logit.clamp_(min=logits.where(is_visible, -torch.inf).max())


class ActivationStatistics:
    """The activation statistics of every layer, from the forward pass of one sample."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.sums_of_squares = torch.zeros(layers, dtype=torch.float64, device=device)
        self.elements = torch.zeros_like(self.sums_of_squares)
        self.largest_logits = torch.full_like(self.sums_of_squares, -torch.inf)

    def of_layer(self, number: int) -> LayerActivations:
        return LayerActivations(self.sums_of_squares[number], self.elements[number], self.largest_logits[number])
