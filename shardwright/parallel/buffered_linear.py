"""The tensor-parallel matmul whose backward pass adds the weight's gradient straight to its gradient buffer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.table import KernelOptions, choose, function_named, target
from shardwright.parallel import gradients
from shardwright.parallel.collectives import c10d
from shardwright.parallel.exact_sums import addend
from shardwright.parallel.groups import Group, size_of
from shardwright.parallel.placement import info_of


def buffered_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    buffer: Tensor,
    group: Group,
    sequence_parallel: bool,
    kernel_options: KernelOptions,
) -> Tensor:
    """Compute `F.linear(x, weight, bias)`, and in the backward pass add the weight's gradient to `buffer`.

    The ranks of `group` compute different outputs from the same input, so its gradient is summed over them. With
    `sequence_parallel`, `x` is a rank's slice of that input, and only the slice is saved for the backward pass.
    """
    kernel = choose("weight gradient", target(kernel_options, x.device, x.dtype))
    kernel_name = None if kernel is None else kernel.name
    group_name = None if group is None else group.group_name
    slices = size_of(group) if sequence_parallel else 1
    is_unwritten = info_of(weight).is_unwritten
    rows = x.reshape(-1, x.shape[-1])
    y = _BufferedLinear.apply(rows, weight, bias, buffer, is_unwritten, slices, group_name, kernel_name)
    return y.unflatten(0, (-1, *x.shape[1:-1]))


class _BufferedLinear(torch.autograd.Function):
    """`x` is `[tokens, inputs]`, and is one of `slices` equal parts of the whole input."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        buffer: Tensor,
        is_unwritten: Tensor | None,
        slices: int,
        group_name: str | None,
        kernel_name: str | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.buffer = buffer
        ctx.is_unwritten = is_unwritten
        ctx.settings = slices, group_name, kernel_name
        ctx.has_bias = bias is not None
        if slices > 1:
            x = c10d.wait_tensor(c10d.all_gather_into_tensor(x.contiguous(), slices, group_name))
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = _linear_backward(grad.contiguous(), x, weight, ctx.buffer, ctx.is_unwritten, *ctx.settings)
        bias_grad = grad.sum(0) if ctx.has_bias else None
        return x_grad, None, bias_grad, None, None, None, None, None


@torch.library.custom_op("shardwright::linear_backward", mutates_args=("buffer", "is_unwritten"))
def _linear_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    buffer: Tensor,
    is_unwritten: Tensor | None,
    slices: int,
    group_name: str | None,
    kernel_name: str | None,
) -> Tensor:
    """Return the gradient of `x`, and add that of `weight` to `buffer`. Each matmul overlaps one of the collectives.

    This is one operator because the compiler would merge its all-gather with the forward pass's, and keep the result.
    """
    whole_x = c10d.all_gather_into_tensor(x.contiguous(), slices, group_name) if slices > 1 else x
    x_grad = grad @ weight
    if slices > 1:
        c10d.wait_tensor(whole_x)
        x_grad = c10d.reduce_scatter_tensor(x_grad, "sum", slices, group_name)
    elif group_name is not None:
        c10d.all_reduce_(x_grad, "sum", group_name)
    add_matmul = function_named(kernel_name, gradients.add_matmul)
    overwrites = is_unwritten is not None and bool(is_unwritten)
    if buffer.dtype == torch.float64:
        weight_grad = torch.zeros_like(buffer, dtype=torch.float32)
        add_matmul(weight_grad, grad.T, whole_x)
        (buffer.copy_ if overwrites else buffer.add_)(addend(buffer, weight_grad))
    else:
        add_matmul(buffer, grad.T, whole_x, overwrites)
    if is_unwritten is not None:
        is_unwritten.fill_(False)
    return x_grad if group_name is None else c10d.wait_tensor(x_grad)


_linear_backward.register_fake(lambda grad, x, *_: x.new_empty(x.shape))
