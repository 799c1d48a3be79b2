"""Taking tokens to their experts and back: within one rank, or through an all-to-all.

megatron-core's dispatcher selects rows by boolean masks, and the host would wait for each of those.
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

# From rows sorted by expert, how many each of this rank's experts has, and any dropout keys, to their outputs.
Experts = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def mix(
    x: Tensor, chosen: Tensor, weights: Tensor, top_k: int, experts: Experts, group: Group, keys: Tensor | None
) -> Tensor:
    """For each token of `[tokens, hidden]`, the sum of its `chosen` experts' outputs by their `weights`.

    Those two are `[tokens, experts]`. The ranks of `group` hold the experts in their order. A token with fewer choices
    than `top_k` has rows of weight zero, so that within one rank no shape depends on the choices.
    """
    count = chosen.shape[1]
    expert = chosen.to(weights.dtype).topk(top_k).indices
    shares = (weights * chosen).gather(1, expert)
    if group is not None:  # rows of weight zero come last, and are not sent
        expert = expert.where(chosen.gather(1, expert), count)
    order, places = _sorting(expert.flatten())
    counts = (expert.view(-1, 1) == torch.arange(count, device=x.device)).sum(0)
    rows = _Rows.apply(x, order // top_k, places)
    keys = None if keys is None else fork(keys[:, None], expert).flatten()[order]
    outputs = experts(rows, counts, keys) if group is None else _across_ranks(rows, counts, keys, experts, group)
    return (_Rows.apply(outputs, places, order).unflatten(0, shares.shape) * shares[..., None]).sum(1).to(x.dtype)


@torch.compiler.disable  # its shapes depend on the choices
def _across_ranks(
    rows: Tensor, counts: Tensor, keys: Tensor | None, experts: Experts, group: dist.ProcessGroup
) -> Tensor:
    """`experts` of the rows, where `counts` has those of all ranks' experts."""
    arriving = all_to_all(counts, group).view(group.size(), -1)
    sent, received = sizes_on_host(counts.view_as(arriving), arriving, len(rows))
    left_out, own = len(rows) - sum(sent), arriving.shape[1]
    rows = tensor_parallel.all_to_all(group, rows[: sum(sent)] if left_out else rows, received, sent)
    keys = None if keys is None else tensor_parallel.all_to_all(group, keys[: sum(sent)], received, sent)
    if own == 1:
        outputs = experts(rows, arriving.sum(0), keys)
    else:  # they have come rank by rank
        expert = torch.arange(arriving.numel(), device=rows.device) % own
        order, places = _sorting(expert.repeat_interleave(arriving.flatten(), output_size=len(rows)))
        outputs = experts(_Rows.apply(rows, order, places), arriving.sum(0), None if keys is None else keys[order])
        outputs = _Rows.apply(outputs, places, order)
    outputs = tensor_parallel.all_to_all(group, outputs, sent, received)
    return F.pad(outputs, (0, 0, 0, left_out)) if left_out else outputs


def sizes_on_host(leaving: Tensor, arriving: Tensor, most: int) -> tuple[list[int], list[int]]:
    """How many of at `most` rows go to each rank, and come from each. This is the one wait of a dispatch."""
    sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
    assert sum(sent) <= most
    return sent, received


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts them, and each one's place in that order."""
    order = keys.argsort(stable=True)
    return order, torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=keys.device))


class _Rows(torch.autograd.Function):
    """`x[rows]`, where `places` says where each row went. So its gradient is gathered, in a fixed order.

    A GPU adds rows into one place in any order, and in 16 bits rounds after each.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = len(rows) // len(x) if len(x) else 1
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None
