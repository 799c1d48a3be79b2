"""Gradients that the backward pass adds to fp32 buffers as it makes them.

Autograd would store each in a tensor of the weight's size and dtype, for a hook to add. Here it gets None instead. The
buffer is an input of the operation that writes it, so a compiled graph knows of the write and keeps it. A weight
without a buffer, as outside a `Pipeline`, gets its gradient in the usual way.

With `train.deterministic` the buffers are fp64, and each use of a weight adds whole numbers to them. Such sums are
exact below 2⁵³, so any order of micro-batches, and any all-reduce, gives the same bits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.table import KernelOptions, choose, named, target
from shardwright.parallel import mcore
from shardwright.parallel.collectives import c10d
from shardwright.parallel.groups import Group, size_of

_UNIT = 2.0**-16  # of an exact sum


def exact_scale(tokens: int) -> float:
    """For the summed loss of a step, so that the mean's gradient has a unit of at most 2⁻⁴⁴, and is exact up to 256."""
    return 2.0 ** (29 - tokens.bit_length())


def buffer_dtype(kernel_options: KernelOptions) -> torch.dtype:
    return torch.float64 if kernel_options.exact else torch.float32


def addend(total: Tensor, grad: Tensor) -> Tensor:
    """What to add to the buffer `total` for a gradient."""
    return (grad.float() / _UNIT).round_() if total.dtype == torch.float64 else grad


def narrowed(total: Tensor) -> Tensor:
    """Where the optimizer finds a flat buffer's gradient, in fp32. An exact sum lends its first half."""
    return total.view(torch.float32)[: len(total)]


def narrow(total: Tensor) -> None:
    """Of an exact sum that is complete."""
    narrowed(total).copy_(total.float().mul_(_UNIT))


def give_buffer(weight: Tensor, total: Tensor) -> None:
    """Under a name of ours, since megatron-core's own wrapper also sets `main_grad`, and needs autograd's result."""
    # A hook, such as the sum over tensor ranks, must see the gradient.
    # A compiled graph may save its buffers, and would take another micro-batch's write for a mistake. `data` is the
    # same memory, with a count of writes that is this micro-batch's own.
    mcore.mark(weight, gradient_buffer=None if weight._backward_hooks else total.data)


def buffer_of(weight: Tensor) -> Tensor | None:
    """Where this pass is to leave the gradient of a parameter, if not with autograd."""
    return getattr(weight, "gradient_buffer", None) if torch.is_grad_enabled() and weight.requires_grad else None


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, where `total` is fp32 and the others may have 16 bits."""
    total.addmm_(a.to(total.dtype), b.to(total.dtype))


def buffered(parameter: Tensor) -> Tensor:
    """`parameter`, for any use. In a compiled graph, the kernel that makes its gradient then also adds it."""
    total = buffer_of(parameter)
    return parameter if total is None else _Buffered.apply(parameter, total)


class _Buffered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, total: Tensor) -> Tensor:
        ctx.total = total
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.total.add_(addend(ctx.total, grad))
        return None, None


def buffered_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    total: Tensor,
    group: Group,
    gathers: bool,
    kernel_options: KernelOptions,
) -> Tensor:
    """`F.linear`, with the weight's gradient added to `total`.

    The ranks of `group` have other outputs of the same input, so its gradient is summed over them. If it `gathers`,
    each has only its slice of that input, and keeps no more for the backward pass.
    """
    kernel = choose("weight gradient", target(kernel_options, x.device, x.dtype))
    names = (None if group is None else group.group_name), (None if kernel is None else kernel.name)
    y = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, total, size_of(group) if gathers else 1, *names)
    return y.unflatten(0, (-1, *x.shape[1:-1]))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor, slices: int, group: str, kernel: str
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total, ctx.settings, ctx.has_bias = total, (slices, group, kernel), bias is not None
        if slices > 1:
            x = c10d.wait_tensor(c10d.all_gather_into_tensor(x.contiguous(), slices, group))
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = _linear_backward(grad.contiguous(), x, weight, ctx.total, *ctx.settings)
        return x_grad, None, grad.sum(0) if ctx.has_bias else None, None, None, None, None


@torch.library.custom_op("shardwright::linear_backward", mutates_args=("total",))
def _linear_backward(
    grad: Tensor, x: Tensor, weight: Tensor, total: Tensor, slices: int, group: str | None, kernel: str | None
) -> Tensor:
    """The gradient of `x`. That of `weight` is added to `total`. Each matmul hides one of the two collectives.

    It is one operator because the compiler would merge its all-gather with the forward pass's, and keep the result.
    """
    whole = c10d.all_gather_into_tensor(x.contiguous(), slices, group) if slices > 1 else x
    x_grad = grad @ weight
    if slices > 1:
        c10d.wait_tensor(whole)
        x_grad = c10d.reduce_scatter_tensor(x_grad, "sum", slices, group)
    elif group is not None:
        c10d.all_reduce_(x_grad, "sum", group)
    apart = torch.zeros_like(total, dtype=torch.float32) if total.dtype == torch.float64 else total
    named(kernel, add_matmul)(apart, grad.T, whole)
    if apart is not total:
        total.add_(addend(total, apart))
    return x_grad if group is None else c10d.wait_tensor(x_grad)


_linear_backward.register_fake(lambda grad, x, *_: x.new_empty(x.shape))


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """`F.embedding`. A GPU adds the gradient's rows in any order, so ranks that must stay equal cannot use it."""
    total = buffer_of(weight)
    return F.embedding(tokens, weight) if total is None else _Embedding.apply(tokens, weight, total)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.total = total
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        rows = addend(ctx.total, grad.reshape(-1, grad.shape[-1])).to(ctx.total.dtype)
        ctx.total.index_add_(0, ctx.saved_tensors[0].flatten(), rows)
        return None, None, None
