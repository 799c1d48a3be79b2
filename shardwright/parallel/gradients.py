"""Gradient buffers, to which the backward pass adds a weight's gradient as it computes it.

Autograd would store each gradient in a tensor of the weight's size and dtype, for a hook to add. Here autograd gets
None instead. The buffer is an input of the operation that writes it, so a compiled graph knows of the write and keeps
it. A weight without a buffer, as outside a `Pipeline`, gets its gradient in the usual way.

A buffer is fp32, or fp64 for the exact sums of `train.deterministic`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.parallel.exact_sums import addend
from shardwright.parallel.placement import find_info, info_of


def give_buffer(weight: Tensor, buffer: Tensor, is_unwritten: Tensor | None = None) -> None:
    """Have the next forward pass's backward pass add the gradient of `weight` to `buffer`.

    The layers cannot use `main_grad` for this, because megatron-core's own wrapper sets that too, and it needs the
    gradient from autograd. `is_unwritten` is the flag of a buffer that is not cleared before the backward pass.
    """
    if weight._backward_hooks:
        # A hook, such as the all-reduce over tensor ranks, must see the gradient.
        info_of(weight).gradient_buffer = None
    else:
        # A compiled graph may save its buffers, and would take another micro-batch's write for a mistake. `data` is
        # the same memory, with a version counter that belongs to this micro-batch alone.
        info_of(weight).gradient_buffer = buffer.data
        info_of(weight).is_unwritten = None if is_unwritten is None else is_unwritten.data


def remove_buffer(weight: Tensor) -> None:
    info_of(weight).gradient_buffer = None


def buffer_of(weight: Tensor, can_overwrite: bool = False) -> Tensor | None:
    """Return the buffer that this pass adds the gradient of `weight` to, or None to leave the gradient to autograd.

    Only a caller that `can_overwrite` gets a buffer that has not been cleared.
    """
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return None
    info = find_info(weight)
    if info is None or (info.is_unwritten is not None and not can_overwrite):
        return None
    return info.gradient_buffer


def add_matmul(buffer: Tensor, a: Tensor, b: Tensor, overwrites: bool = False) -> None:
    """Compute `buffer += a @ b`, or `buffer = a @ b`, where `buffer` is fp32 and the others may have 16 bits."""
    buffer.addmm_(a.to(buffer.dtype), b.to(buffer.dtype), beta=0 if overwrites else 1)


def buffered(parameter: Tensor) -> Tensor:
    """Return a view of `parameter` whose gradient goes to the parameter's buffer, whatever it is used for.

    In a compiled graph, the kernel that computes the gradient then also adds it.
    """
    buffer = buffer_of(parameter)
    return parameter if buffer is None else _AddGradientToBuffer.apply(parameter, buffer)


class _AddGradientToBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, buffer: Tensor) -> Tensor:
        ctx.buffer = buffer
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        add_to_buffer(ctx.buffer, grad)
        return None, None


def add_to_buffer(buffer: Tensor, *gradients: Tensor) -> None:
    """Add gradients to a buffer. Compiled, this makes one pass over the buffer for all of them."""
    for gradient in gradients:
        buffer.add_(addend(buffer, gradient))


def buffered_views(parameter: Tensor, count: int, add: Callable[..., None]) -> tuple[Tensor, ...]:
    """Do as `buffered` for several uses in separate graphs. `add` is `add_to_buffer`, and gets all their gradients."""
    buffer = buffer_of(parameter)
    return (parameter,) * count if buffer is None else _AddGradientsToBuffer.apply(parameter, buffer, count, add)


class _AddGradientsToBuffer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parameter: Tensor, buffer: Tensor, count: int, add: Callable[..., None]
    ) -> tuple[Tensor, ...]:
        ctx.buffer = buffer
        ctx.add = add
        return tuple(parameter.view_as(parameter) for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.add(ctx.buffer, *gradients)
        return None, None, None, None
