"""The embedding lookup whose backward pass adds the rows of its gradient straight to the table's gradient buffer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.parallel.exact_sums import addend
from shardwright.parallel.gradients import buffer_of


def buffered_embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.embedding(tokens, weight)`, without ever building a dense gradient if the weight has a buffer.

    A GPU adds the gradient's rows in any order, so ranks whose gradients must stay equal cannot use this.
    """
    buffer = buffer_of(weight)
    return F.embedding(tokens, weight) if buffer is None else _BufferedEmbedding.apply(tokens, weight, buffer)


class _BufferedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.buffer = buffer
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        (tokens,) = ctx.saved_tensors
        rows = addend(ctx.buffer, grad.reshape(-1, grad.shape[-1])).to(ctx.buffer.dtype)
        ctx.buffer.index_add_(0, tokens.flatten(), rows)
        return None, None, None
