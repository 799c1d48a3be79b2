"""Differentiable collectives for use inside a block. If the group is None, each returns its input.

They are PyTorch's functional collectives, which stay inside a compiled graph. megatron-core's would break the graph.
All of them gather and scatter along the first dimension.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from shardwright.parallel.groups import Group

c10d = torch.ops._c10d_functional

_Operation = Literal["identity", "split", "all-reduce", "all-gather", "reduce-scatter", "all-to-all"]


def sum_gradients(x: Tensor, group: Group) -> Tensor:
    """Return `x`, and all-reduce its gradient. Use it where all ranks have `x` and compute different things from it."""
    return _collective(x, group, forward="identity", backward="all-reduce")


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Sum `x` over the ranks. They must all compute the same from the sum, since its gradient passes unchanged."""
    return _collective(x, group, forward="all-reduce", backward="identity")


def all_reduce_both_ways(x: Tensor, group: Group) -> Tensor:
    """All-reduce both `x` and its gradient. Use it where the ranks compute different things from the sum."""
    return _collective(x, group, forward="all-reduce", backward="all-reduce")


def all_gather(x: Tensor, group: Group) -> Tensor:
    """Concatenate the ranks' rows, and reduce-scatter the gradient. The ranks may compute different things from it."""
    return _collective(x, group, forward="all-gather", backward="reduce-scatter")


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    """Sum `x` over the ranks, and return this rank's rows of the sum."""
    return _collective(x, group, forward="reduce-scatter", backward="all-gather")


def split(x: Tensor, group: Group) -> Tensor:
    """Return this rank's share of rows that all ranks have, and all-gather the gradient."""
    return _collective(x, group, forward="split", backward="all-gather")


def unsplit(x: Tensor, group: Group) -> Tensor:
    """Undo `split`: all-gather the rows, and keep this rank's share of the gradient."""
    return _collective(x, group, forward="all-gather", backward="split")


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """Send the r-th equal share of the rows to rank r, and return the shares that arrive."""
    return _collective(x, group, forward="all-to-all", backward="all-to-all")


def all_gather_detached(x: Tensor, group: Group) -> Tensor:
    """Concatenate the ranks' rows, without a gradient."""
    return all_gather(x.detach(), group)


def scatter_heads_gather_sequence(x: Tensor, group: Group) -> Tensor:
    """Turn `[seq / ranks, batch, heads, size]` into `[seq, batch, heads / ranks, size]` with an all-to-all.

    Key-value heads that do not divide among the ranks are repeated until they do.
    """
    if group is None:
        return x
    ranks = group.size()
    if x.shape[2] % ranks:
        x = x.repeat_interleave(ranks // math.gcd(ranks, x.shape[2]), dim=2)
    return all_to_all(x.unflatten(2, (ranks, -1)).movedim(2, 0), group).flatten(0, 1)


def scatter_sequence_gather_heads(x: Tensor, group: Group) -> Tensor:
    """Turn `[seq, batch, heads / ranks, size]` back into `[seq / ranks, batch, heads, size]`."""
    if group is None:
        return x
    return all_to_all(x.unflatten(0, (group.size(), -1)), group).movedim(0, 2).flatten(2, 3)


def _collective(x: Tensor, group: Group, forward: _Operation, backward: _Operation) -> Tensor:
    if group is None:
        return x
    return _Collective.apply(x, forward, backward, group.group_name, group.size(), group.rank())


class _Collective(torch.autograd.Function):
    """Applies one operation to a tensor, and another to its gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: _Operation, backward: _Operation, group_name: str, ranks: int, rank: int
    ) -> Tensor:
        ctx.backward_arguments = backward, group_name, ranks, rank
        return _run(x, forward, group_name, ranks, rank)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _run(grad, *ctx.backward_arguments), None, None, None, None, None


def _run(x: Tensor, operation: _Operation, group_name: str, ranks: int, rank: int) -> Tensor:
    if operation == "identity":
        return x.view_as(x)
    if operation == "split":
        return x.chunk(ranks)[rank].clone()
    x = x.contiguous()
    if operation == "all-reduce":
        return c10d.wait_tensor(c10d.all_reduce(x, "sum", group_name))
    if operation == "all-gather":
        return c10d.wait_tensor(c10d.all_gather_into_tensor(x, ranks, group_name))
    if operation == "reduce-scatter":
        return c10d.wait_tensor(c10d.reduce_scatter_tensor(x, "sum", ranks, group_name))
    split_sizes = [len(x) // ranks] * ranks
    return c10d.wait_tensor(c10d.all_to_all_single(x, split_sizes, split_sizes, group_name))
