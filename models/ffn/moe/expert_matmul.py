"""The definition of the grouped matmul: each expert's rows times that expert's matrix.

These are operators because a compiled graph cannot hold a loop whose shapes depend on the rows' counts.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("shardwright::expert_matmul", mutates_args=())
def expert_matmul(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Multiply `[rows, inputs]`, sorted by expert with `counts` rows each, by `[experts, outputs, inputs]`."""
    y = x.new_empty(len(x), weights.shape[1])
    cuts = cuts_on_host(counts)
    for rows, matrix, out in zip(x.tensor_split(cuts), weights, y.tensor_split(cuts), strict=True):
        torch.mm(rows, matrix.T, out=out)
    return y


@torch.library.custom_op("shardwright::expert_weight_gradient", mutates_args=())
def _weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    """Return the gradient of `weights`. An expert without rows gets zeros, so the optimizer still updates it."""
    weights_grad = x.new_empty(len(counts), grad.shape[1], x.shape[1])
    cuts = cuts_on_host(counts)
    for grads, rows, out in zip(grad.tensor_split(cuts), x.tensor_split(cuts), weights_grad, strict=True):
        torch.mm(grads.T, rows, out=out)
    return weights_grad


def cuts_on_host(counts: Tensor) -> list[int]:
    """Return the first row of every expert but the first."""
    return counts.cumsum(0)[:-1].tolist()


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weights, counts = ctx.saved_tensors
    weights_grad = _weight_gradient(grad, x, counts) if ctx.needs_input_grad[1] else None
    return expert_matmul(grad, weights.mT, counts), weights_grad, None


expert_matmul.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
# `len(x)` would fix the number of rows in a compiled graph.
expert_matmul.register_fake(lambda x, weights, counts: x.new_empty(x.shape[0], weights.shape[1]))
_weight_gradient.register_fake(lambda grad, x, counts: x.new_empty(len(counts), grad.shape[1], x.shape[1]))
