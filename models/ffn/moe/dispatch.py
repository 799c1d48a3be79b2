"""Dispatching tokens to their experts and combining the results, within one rank or through an all-to-all.

megatron-core's dispatcher selects rows by boolean masks, and the host would wait for the device at each of those.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.dropout import fork
from shardwright.parallel.collectives import all_to_all
from shardwright.parallel.groups import Group
from shardwright.parallel.mcore import tensor_parallel

# This takes rows sorted by expert, the number of rows of each local expert, and the rows' dropout seeds if any.
RunExperts = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def dispatch_and_combine(
    x: Tensor, chosen: Tensor, weights: Tensor, top_k: int, experts: RunExperts, group: Group, seeds: Tensor | None
) -> Tensor:
    """Return, for each token of `[tokens, hidden]`, the weighted sum of its chosen experts' outputs.

    `chosen` and `weights` are `[tokens, experts]`. The ranks of `group` hold the experts in their order. A token with
    fewer choices than `top_k` gets rows of weight zero, so that within one rank no shape depends on the choices.
    """
    expert_count = chosen.shape[1]
    expert_ids = chosen.to(weights.dtype).topk(top_k).indices
    top_weights = (weights * chosen).gather(1, expert_ids)
    if group is not None:  # Rows of weight zero are sorted last, and are not sent.
        expert_ids = expert_ids.where(chosen.gather(1, expert_ids), expert_count)
    order, inverse_order = _sort_order(expert_ids.flatten())
    rows_per_expert = (expert_ids.view(-1, 1) == torch.arange(expert_count, device=x.device)).sum(0)

    rows = _Permute.apply(x, order // top_k, inverse_order)
    if seeds is not None:
        seeds = fork(seeds[:, None], expert_ids).flatten()[order]
    if group is None:
        outputs = experts(rows, rows_per_expert, seeds)
    else:
        outputs = _run_on_expert_ranks(rows, rows_per_expert, seeds, experts, group)
    outputs = _Permute.apply(outputs, inverse_order, order).unflatten(0, top_weights.shape)
    return (outputs * top_weights[..., None]).sum(1).to(x.dtype)


@torch.compiler.disable  # Its shapes depend on the choices.
def _run_on_expert_ranks(
    rows: Tensor, rows_per_expert: Tensor, seeds: Tensor | None, experts: RunExperts, group: dist.ProcessGroup
) -> Tensor:
    """Send the rows to the ranks that hold their experts, run the experts there, and fetch the outputs."""
    arriving = all_to_all(rows_per_expert, group).view(group.size(), -1)  # The shape is `[ranks, local experts]`.
    sent, received = sizes_on_host(rows_per_expert.view_as(arriving), arriving, len(rows))
    unsent = len(rows) - sum(sent)
    rows = tensor_parallel.all_to_all(group, rows[: sum(sent)] if unsent else rows, received, sent)
    if seeds is not None:
        seeds = tensor_parallel.all_to_all(group, seeds[: sum(sent)], received, sent)

    local_experts = arriving.shape[1]
    if local_experts == 1:
        outputs = experts(rows, arriving.sum(0), seeds)
    else:  # The rows have arrived rank by rank, and must be sorted by expert again.
        expert_ids = torch.arange(arriving.numel(), device=rows.device) % local_experts
        order, inverse_order = _sort_order(expert_ids.repeat_interleave(arriving.flatten(), output_size=len(rows)))
        rows = _Permute.apply(rows, order, inverse_order)
        outputs = experts(rows, arriving.sum(0), None if seeds is None else seeds[order])
        outputs = _Permute.apply(outputs, inverse_order, order)

    outputs = tensor_parallel.all_to_all(group, outputs, sent, received)
    return F.pad(outputs, (0, 0, 0, unsent)) if unsent else outputs


def sizes_on_host(leaving: Tensor, arriving: Tensor, most: int) -> tuple[list[int], list[int]]:
    """Return how many of at `most` rows go to each rank, and come from each. This is a dispatch's one host sync."""
    sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
    assert sum(sent) <= most
    return sent, received


def _sort_order(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the permutation that sorts `values`, and its inverse."""
    order = values.argsort(stable=True)
    return order, torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=values.device))


class _Permute(torch.autograd.Function):
    """Compute `x[rows]`, where `destinations` says where the copies of each row of `x` went.

    The gradient is then a gather in a fixed order. Autograd's own would be a scatter, which on a GPU adds rows in any
    order, and in 16 bits rounds after each.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, destinations: Tensor) -> Tensor:
        ctx.save_for_backward(destinations)
        ctx.copies = len(rows) // len(x) if len(x) else 1
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (destinations,) = ctx.saved_tensors
        grad = grad.index_select(0, destinations)
        if ctx.copies > 1:
            grad = grad.unflatten(0, (-1, ctx.copies)).sum(1)
        return grad, None, None
