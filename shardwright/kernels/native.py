"""PyTorch's fused kernels, each with the arguments of the definition that it stands in for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    if bias is None:
        return F.rms_norm(x, gain.shape, gain, epsilon)
    return F.layer_norm(x, gain.shape, gain, bias, epsilon)


def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float, dropout: None, sinks: None = None
) -> Tensor:
    assert not dropout and sinks is None
    if query.dtype == torch.float32:  # a GPU's only fused kernel for fp32 has no GQA
        key, value = for_each_query(key, query), for_each_query(value, query)
    is_grouped = key.shape[1] < query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, None, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, dropout: None, sinks: Tensor | None = None
) -> Tensor:
    """Never cuDNN's: with a mask and 64, 192, 320... keys, it can give NaN gradients (PyTorch issue 196678)."""
    assert not dropout
    key, value = for_each_query(key, query), for_each_query(value, query)  # the kernel that is left has no GQA
    if sinks is not None:  # one more key and value of zeros, whose bias is the sink
        key, value, shape = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1)), (len(bias), *query.shape[1:3])
        bias = torch.cat([bias.expand(*shape, -1), sinks.to(bias.dtype)[:, None, None].expand(*shape, 1)], -1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)


def for_each_query(heads: Tensor, query: Tensor) -> Tensor:
    """Key or value heads `[batch, groups, seq, size]`, repeated for the query heads of their group."""
    copies = query.shape[1] // heads.shape[1]
    return heads if copies == 1 else heads.repeat_interleave(copies, dim=1)


def grouped_matmul(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return F.grouped_mm(x, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))


def masked_grouped_matmul(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """On a B200 the kernel leaves the gradient of an expert without rows unwritten (PyTorch issue 172439).

    Hopper's is known to write zeros, and is spared this pass over the gradient.
    """
    return grouped_matmul(x, _IdleExpertsGetZeros.apply(weights, counts), counts)


class _IdleExpertsGetZeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.where(ctx.saved_tensors[0][:, None, None] > 0, 0), None


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
