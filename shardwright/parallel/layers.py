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
from shardwright.parallel.buffered_linear import buffered_linear
from shardwright.parallel.collectives import all_gather, all_reduce, all_reduce_both_ways, reduce_scatter, sum_gradients
from shardwright.parallel.config import adapters_for, inside_adapter
from shardwright.parallel.fp8_weights import MatmulLayer
from shardwright.parallel.gradients import buffer_of, buffered
from shardwright.parallel.groups import Group, expert_group, is_standalone, rank_in, size_of, tensor_group
from shardwright.parallel.mcore import ModelParallelConfig, mark, tensor_parallel
from shardwright.parallel.placement import Init, Matrices, Normal, Placement, Span, declare, info_of, place_as_copy


def replicated(config: ModelParallelConfig, *shape: int, partial_use: bool = False, **declared: Any) -> nn.Parameter:
    """Create a parameter that every tensor rank holds whole, and applies to the residual stream.

    With `partial_use`, each rank applies it to different values, such as its heads, so their gradients are summed.
    Here and below, `declared` may have the `init`, `decay` and `matrices` of a `Declaration`.
    """
    parameter = _row_split_parameter(config, None, shape, **declared)
    group = tensor_group(config)
    if rank_in(group):
        place_as_copy(parameter)
    if config.sequence_parallel and not is_standalone(config):
        mark(parameter, sequence_parallel=True)  # megatron-core then sums the ranks' gradients, once a step.
    elif group and (config.sequence_parallel or partial_use):
        # The hook's input is the gradient, so it is the forward all-reduce that sums it.
        parameter.register_hook(partial(all_reduce_both_ways, group=group))
    elif group:
        info_of(parameter).is_computed_alike = True
    return parameter


def split_rows(config: ModelParallelConfig, *shape: int, **declared: Any) -> nn.Parameter:
    """Create a parameter whose rows, one for each head or each feature of the MLP, are split over the tensor ranks."""
    return _row_split_parameter(config, tensor_group(config), shape, **declared)


def expert_rows(config: ModelParallelConfig, *shape: int, **declared: Any) -> nn.Parameter:
    """Create a parameter with the rows of all experts, one after another, which are split over the expert ranks."""
    parameter = _row_split_parameter(config, expert_group(config), shape, **declared)
    # megatron-core then sums its gradient over the ranks with the same experts, tensor ranks among them.
    mark(parameter, allreduce=False)
    return parameter


def is_expert(parameter: Tensor) -> bool:
    """Tell whether a parameter comes from `expert_rows`."""
    return not getattr(parameter, "allreduce", True)


def is_shared_by_stages(parameter: Tensor) -> bool:
    """Tell whether other pipeline stages hold this parameter too, as with a tied embedding."""
    return getattr(parameter, "shared_embedding", False)


def _row_split_parameter(
    config: ModelParallelConfig, group: Group, shape: tuple[int, ...], **declared: Any
) -> nn.Parameter:
    """Create this rank's part of a parameter whose first dimension is split evenly over `group`."""
    if not shape or min(shape) < 1:
        raise UserError(f"a parameter needs one or more sizes above 0, and not {shape}. For a scalar, give 1.")
    rows, left_over = divmod(shape[0], size_of(group))
    if left_over:
        raise UserError(f"a parameter's {shape[0]} rows do not divide among {size_of(group)} ranks.")
    parameter = nn.Parameter(torch.zeros(rows, *shape[1:], dtype=config.params_dtype))
    # Initialization and checkpoints know only vectors and matrices, so all dimensions after the first count as one.
    columns = math.prod(shape[1:])
    whole_shape = (shape[0], columns) if len(shape) > 1 else shape
    declare(parameter, Placement(whole_shape, (Span(0, rank_in(group) * rows, rows),), columns), **declared)
    return parameter


class ReplicatedLinear(nn.Module):
    """A linear layer without a bias that every tensor rank holds whole, and applies to the residual stream."""

    def __init__(self, config: ModelParallelConfig, inputs: int, outputs: int, **declared: Any) -> None:
        super().__init__()
        self.weight = replicated(config, outputs, inputs, **declared)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, buffered(self.weight))


class Adapter(nn.Module):
    """LoRA's low-rank addition to a linear layer: `b` times `a`, which are split over ranks as that layer is."""

    def __init__(self, a: nn.Module, b: nn.Module, scale: float) -> None:
        super().__init__()
        self.a = a
        self.b = b
        self.scale = scale

    def forward(self, x: Tensor, *arguments: Tensor) -> Tensor:
        return self.b(self.a(x, *arguments) * self.scale, *arguments)


def first_adapter_weights(rows: int, inputs: int) -> Init:
    """Return the initial values of an adapter's `a`: those of `nn.Linear`, as in PEFT. Its `b` starts at 0."""
    return lambda: torch.empty(rows, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)


class _SplitLinear(MatmulLayer):
    """The weight and the matmul that column-parallel and row-parallel layers have in common."""

    bias: Tensor | None

    def __init__(self, config: ModelParallelConfig, outputs: int, inputs: int, split_dim: int) -> None:
        """Create this rank's `[outputs, inputs]` part of a weight that is split along `split_dim`."""
        super().__init__()
        self.group = tensor_group(config)
        self.sequence_parallel = config.sequence_parallel
        self.kernel_options = kernel_options_of(config)
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, dtype=config.params_dtype))
        # megatron-core's own optimizers read these attributes.
        tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, split_dim, 1)

    def _declare_weight(self, placement: Placement, init: Init | None = None, **declared: Any) -> None:
        declare(self.weight, placement, init, **declared)
        info_of(self.weight).has_matmul_gradient = not self.kernel_options.fp8

    def fp8_matrices(self) -> Tensor | None:
        return self.weight if self.kernel_options.fp8 else None

    def _matmul(self, x: Tensor, bias: Tensor | None, group: Group = None) -> Tensor:
        """Multiply by this rank's weight. Each rank of `group` has all of `x`, or with sequence parallelism a slice."""
        kernel = choose("linear", target(self.kernel_options, x.device, x.dtype))
        buffer = buffer_of(self.weight, can_overwrite=True)
        bias = None if bias is None else buffered(bias)
        if kernel is None and buffer is not None:
            return buffered_linear(x, self.weight, bias, buffer, group, self.sequence_parallel, self.kernel_options)
        x = all_gather(x, group) if self.sequence_parallel else sum_gradients(x, group)
        if kernel is None:
            return F.linear(x, self.weight, bias)
        y = self.with_fp8_cast(kernel.function)(x, buffered(self.weight))
        return y if bias is None else y + bias


class ColumnLinear(_SplitLinear):
    """A column-parallel linear layer: its outputs are split over the tensor ranks.

    With several `parts` the whole output is that many equal blocks, and a rank has the same slice of each.
    """

    def __init__(
        self, config: ModelParallelConfig, inputs: int, outputs: int, bias: bool, parts: int = 1, **declared: Any
    ):
        super().__init__(config, _features_per_rank(config, outputs), inputs, split_dim=0)
        length = len(self.weight) // parts  # of this rank's slice of one part
        first = rank_in(self.group) * length
        rows = tuple(Span(part * length, part * outputs // parts + first, length) for part in range(parts))
        declared = {"matrices": Matrices((outputs // parts,) * parts)} | declared
        self._declare_weight(Placement((outputs, inputs), rows, inputs), **declared)
        self.bias = nn.Parameter(self.weight.new_zeros(len(self.weight))) if bias else None
        if self.bias is not None:
            declare(self.bias, Placement((outputs,), rows, 1), init=0)
            tensor_parallel.set_tensor_model_parallel_attributes(self.bias, True, 0, 1)
        self.lora: Adapter | None = None
        if adapters := adapters_for(config, "column"):
            inner = inside_adapter(config)
            a = ReplicatedLinear(inner, inputs, adapters.rank, init=first_adapter_weights(adapters.rank, inputs))
            b = ColumnLinear(inner, adapters.rank, outputs, False, parts, init=0, matrices=declared["matrices"])
            self.lora = Adapter(a, b, adapters.scale)

    def forward(self, x: Tensor) -> Tensor:
        y = self._matmul(x, self.bias, self.group)
        return y if self.lora is None else y + self.lora(x)


class RowLinear(_SplitLinear):
    """A row-parallel linear layer: its inputs are split over the tensor ranks. The bias is added after their sum."""

    def __init__(self, config: ModelParallelConfig, inputs: int, outputs: int, bias: bool, **declared: Any):
        columns = _features_per_rank(config, inputs)
        super().__init__(config, outputs, columns, split_dim=1)
        placement = Placement((outputs, inputs), (Span(0, 0, outputs),), columns, rank_in(self.group) * columns)
        self._declare_weight(placement, declared.pop("init", Normal(is_projection=True)), **declared)
        self.bias = replicated(config, outputs, init=0) if bias else None
        self.lora: Adapter | None = None
        if adapters := adapters_for(config, "row"):
            inner = inside_adapter(config)
            a = RowLinear(inner, inputs, adapters.rank, False, init=first_adapter_weights(adapters.rank, inputs))
            b = ReplicatedLinear(inner, adapters.rank, outputs, init=0)
            self.lora = Adapter(a, b, adapters.scale)

    def forward(self, x: Tensor) -> Tensor:
        y = self._sum_over_ranks(x)
        return y if self.lora is None else y + self.lora(x)

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.group is None:
            return self._matmul(x, self.bias)
        y = self._matmul(x, None)
        y = reduce_scatter(y, self.group) if self.sequence_parallel else all_reduce(y, self.group)
        return y if self.bias is None else y + buffered(self.bias)


def _features_per_rank(config: ModelParallelConfig, features: int) -> int:
    share, left_over = divmod(features, config.tensor_model_parallel_size)
    if left_over:
        raise UserError(f"{config.tensor_model_parallel_size} tensor ranks cannot split {features} features evenly")
    return share
