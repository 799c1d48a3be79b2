"""PyTorch's fused kernels, each with the arguments of the definition that it stands in for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Apply LayerNorm, or RMSNorm if there is no bias."""
    if bias is None:
        return F.rms_norm(x, gain.shape, gain, epsilon)
    return F.layer_norm(x, gain.shape, gain, bias, epsilon)


def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float, dropout: None, sinks: None = None
) -> Tensor:
    """Attend with SDPA, causally or without a mask. The tensors are `[batch, heads, seq, size]`."""
    assert not dropout and sinks is None
    if query.dtype == torch.float32:  # A GPU's only fused kernel for fp32 has no GQA.
        key = repeat_kv(key, query)
        value = repeat_kv(value, query)
    is_grouped = key.shape[1] < query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, None, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, dropout: None, sinks: Tensor | None = None
) -> Tensor:
    """Attend with SDPA and a dense mask, which `bias` adds to the scores.

    cuDNN's kernel is excluded: with a mask and 64, 192, 320... keys, it can give NaN gradients (PyTorch issue 196678).
    """
    assert not dropout
    # The fused kernel that is left has no GQA.
    key = repeat_kv(key, query)
    value = repeat_kv(value, query)
    if sinks is not None:
        # A sink is one more key and value of zeros, with the sink's logit as its bias.
        key = F.pad(key, (0, 0, 0, 1))
        value = F.pad(value, (0, 0, 0, 1))
        shape = (len(bias), *query.shape[1:3])
        bias = torch.cat([bias.expand(*shape, -1), sinks.to(bias.dtype)[:, None, None].expand(*shape, 1)], -1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)


def repeat_kv(heads: Tensor, query: Tensor) -> Tensor:
    """Repeat the key or value heads `[batch, groups, seq, size]` for the query heads of their group."""
    copies = query.shape[1] // heads.shape[1]
    return heads if copies == 1 else heads.repeat_interleave(copies, dim=1)


def grouped_matmul(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Multiply `[rows, inputs]` by `[experts, outputs, inputs]`, with `counts` consecutive rows for each expert."""
    return _GroupedMatmul.apply(x, weights, counts.cumsum(0, dtype=torch.int32))


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights, ends)
        return F.grouped_mm(x, weights.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weights, ends = ctx.saved_tensors
        grad = grad.contiguous()
        weights_grad = grouped_weight_gradient(grad, x, ends) if ctx.needs_input_grad[1] else None
        return F.grouped_mm(grad, weights, offs=ends), weights_grad, None


@torch.library.custom_op("shardwright::grouped_weight_gradient", mutates_args=())
def grouped_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Compute `grad.T @ x` over the rows of each expert, which end at `ends`.

    This is an operator so that both tensors stay row by row in memory. The compiler might store `grad` transposed, and
    Hopper's kernel would then fail unless every expert had a multiple of 8 rows.
    """
    return F.grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends)


grouped_weight_gradient.register_fake(lambda grad, x, ends: x.new_empty(ends.shape[0], grad.shape[1], x.shape[1]))


def masked_grouped_matmul(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Compute `grouped_matmul`, and set the weight gradient of every expert without rows to zero.

    On a B200 the kernel leaves that gradient unwritten (PyTorch issue 172439).
    Hopper's kernel is known to write zeros, and is spared this pass over the gradient.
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


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T` from 16-bit operands into fp32. The backward pass is that of a 16-bit linear layer."""
    return _WideLinear.apply(x, weight.to(x.dtype))


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x


def add_matmul(buffer: Tensor, a: Tensor, b: Tensor, overwrites: bool = False) -> None:
    """Compute `buffer += a @ b` in one cuBLAS call, from 16-bit operands into an fp32 buffer."""
    torch.addmm(buffer, a, b, out_dtype=buffer.dtype, beta=0 if overwrites else 1, out=buffer)
