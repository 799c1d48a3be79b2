"""Parameters and tensor-parallel linear layers that know their place in the whole tensor.

They start as zeros; `models.init` or a checkpoint fills them. At tensor size 1 they need no process group. The layers
split and communicate as megatron-core's do, in a form that the compiler can trace.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.errors import UserError
from shardwright.kernels.table import choose, kernel_options_of, target
from shardwright.parallel.collectives import all_gather, all_reduce, reduce_scatter, sum_gradients, sum_over
from shardwright.parallel.gradients import buffer_of, buffered, buffered_linear
from shardwright.parallel.groups import Group, expert_group, rank_in, size_of, stands_alone, tensor_group
from shardwright.parallel.mcore import ModelParallelConfig, mark, tensor_parallel
from shardwright.parallel.placement import Matrices, Normal, Placement, Span, declare, place_as_copy


def replicated(config: ModelParallelConfig, *shape: int, partial_use: bool = False, **declared: Any) -> nn.Parameter:
    """A parameter that every tensor rank holds whole, and applies to the residual stream.

    With `partial_use`, each applies it to values of its own, such as its heads, so their gradients are summed.
    Here and below, `declared` may have the `init`, `decay` and `matrices` of a `Declaration`.
    """
    parameter, group = _rows(config, None, shape, **declared), tensor_group(config)
    if rank_in(group):
        place_as_copy(parameter)
    if config.sequence_parallel and not stands_alone(config):
        mark(parameter, sequence_parallel=True)  # megatron-core then sums the ranks' gradients, once a step
    elif group and (config.sequence_parallel or partial_use):
        parameter.register_hook(partial(sum_over, group=group))
    elif group:
        mark(parameter, computed_alike=True)
    return parameter


def split_rows(config: ModelParallelConfig, *shape: int, **declared: Any) -> nn.Parameter:
    """A parameter with a row for each head or each feature of the MLP, of which a tensor rank has its own."""
    return _rows(config, tensor_group(config), shape, **declared)


def expert_rows(config: ModelParallelConfig, *shape: int, **declared: Any) -> nn.Parameter:
    """The rows of all experts, one expert after another, of which an expert rank has its own."""
    parameter = _rows(config, expert_group(config), shape, **declared)
    # megatron-core then sums its gradient over the ranks with the same experts, tensor ranks among them.
    mark(parameter, allreduce=False)
    return parameter


def is_expert(parameter: Tensor) -> bool:
    return not getattr(parameter, "allreduce", True)


def _rows(config: ModelParallelConfig, group: Group, shape: tuple[int, ...], **declared: Any) -> nn.Parameter:
    if not shape or min(shape) < 1:
        raise UserError(f"a parameter needs one or more sizes above 0, and not {shape}. For a scalar, give 1.")
    rows, left_over = divmod(shape[0], size_of(group))
    if left_over:
        raise UserError(f"a parameter's {shape[0]} rows do not divide among {size_of(group)} ranks.")
    parameter, columns = nn.Parameter(torch.zeros(rows, *shape[1:], dtype=config.params_dtype)), math.prod(shape[1:])
    # First weights and checkpoints know only vectors and matrices, so all sizes after the first count as one.
    whole = (shape[0], columns)[: len(shape)]
    declare(parameter, Placement(whole, (Span(0, rank_in(group) * rows, rows),), columns), **declared)
    return parameter


class ReplicatedLinear(nn.Module):
    """A linear layer without a bias that every tensor rank holds whole, and applies to the residual stream."""

    def __init__(self, config: ModelParallelConfig, inputs: int, outputs: int, **declared: Any) -> None:
        super().__init__()
        self.weight = replicated(config, outputs, inputs, **declared)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, buffered(self.weight))


class _SplitLinear(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, config: ModelParallelConfig, outputs: int, inputs: int, split: int) -> None:
        """`outputs` and `inputs` are those of this rank's weight, which is split along the dimension `split`."""
        super().__init__()
        self.group, self.sequence_parallel = tensor_group(config), config.sequence_parallel
        self.kernel_options = kernel_options_of(config)
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, dtype=config.params_dtype))
        tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, split, 1)  # for its own optimizers

    def _matmul(self, x: Tensor, bias: Tensor | None, group: Group = None) -> Tensor:
        """The ranks of `group` share `x`: each has all of it, or with sequence parallelism a slice."""
        kernel, total = choose("linear", target(self.kernel_options, x.device, x.dtype)), buffer_of(self.weight)
        bias = None if bias is None else buffered(bias)
        if kernel is None and total is not None:
            return buffered_linear(x, self.weight, bias, total, group, self.sequence_parallel, self.kernel_options)
        x = (all_gather if self.sequence_parallel else sum_gradients)(x, group)
        if kernel is None:
            return F.linear(x, self.weight, bias)
        y = kernel.function(x, buffered(self.weight))
        return y if bias is None else y + bias


class ColumnLinear(_SplitLinear):
    """A linear layer with its outputs split over ranks.

    With several `parts` the whole output is that many equal blocks, and a rank has the same slice of each.
    """

    def __init__(
        self, config: ModelParallelConfig, inputs: int, outputs: int, bias: bool, parts: int = 1, **declared: Any
    ):
        super().__init__(config, _share(config, outputs), inputs, split=0)
        length = len(self.weight) // parts
        first = rank_in(self.group) * length
        rows = tuple(Span(part * length, part * outputs // parts + first, length) for part in range(parts))
        declared = {"matrices": Matrices((outputs // parts,) * parts)} | declared
        declare(self.weight, Placement((outputs, inputs), rows, inputs), **declared)
        self.bias = nn.Parameter(self.weight.new_zeros(len(self.weight))) if bias else None
        if self.bias is not None:
            declare(self.bias, Placement((outputs,), rows, 1), init=0)
            tensor_parallel.set_tensor_model_parallel_attributes(self.bias, True, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self._matmul(x, self.bias, self.group)


class RowLinear(_SplitLinear):
    """A linear layer with its inputs split over ranks. The bias is added once, after the sum."""

    def __init__(self, config: ModelParallelConfig, inputs: int, outputs: int, bias: bool, **declared: Any):
        super().__init__(config, outputs, columns := _share(config, inputs), split=1)
        placement = Placement((outputs, inputs), (Span(0, 0, outputs),), columns, rank_in(self.group) * columns)
        declare(self.weight, placement, declared.pop("init", Normal(is_projection=True)), **declared)
        self.bias = replicated(config, outputs, init=0) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return self._matmul(x, self.bias)
        y = (reduce_scatter if self.sequence_parallel else all_reduce)(self._matmul(x, None), self.group)
        return y if self.bias is None else y + buffered(self.bias)


def _share(config: ModelParallelConfig, features: int) -> int:
    share, left_over = divmod(features, config.tensor_model_parallel_size)
    if left_over:
        raise UserError(f"{config.tensor_model_parallel_size} tensor ranks cannot split {features} features evenly")
    return share
