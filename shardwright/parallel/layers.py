"""megatron-core's tensor-parallel layers, each of which knows its place in the whole tensor.

They start as zeros; `models.init` or a checkpoint fills them. At tensor size 1 they are plain PyTorch
calls, which need no process group and compile into one graph.
"""

import copy
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.parallel.mcore import ModelParallelConfig, parallel_state, tensor_parallel
from shardwright.parallel.placement import Placement, Span, place


def tensor_group(config: ModelParallelConfig) -> dist.ProcessGroup | None:
    """The ranks that share each layer, or None where this one holds it whole."""
    return parallel_state.get_tensor_model_parallel_group() if config.tensor_model_parallel_size > 1 else None


def tensor_rank(config: ModelParallelConfig) -> int:
    group = tensor_group(config)
    return group.rank() if group else 0


def pipeline_rank(config: ModelParallelConfig) -> int:
    return parallel_state.get_pipeline_model_parallel_rank() if config.pipeline_model_parallel_size > 1 else 0


def replicated(config: ModelParallelConfig, *shape: int) -> nn.Parameter:
    """A parameter that every tensor rank holds whole, and applies to the residual stream."""
    parameter = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))
    _place_replicated(config, parameter)
    return parameter


def _place_replicated(config: ModelParallelConfig, parameter: Tensor) -> None:
    rows = (Span(0, 0, len(parameter)),)
    columns = math.prod(parameter.shape[1:])
    place(parameter, Placement(tuple(parameter.shape), rows, columns, is_copy=tensor_rank(config) > 0))
    # Each rank then sees only its slice of the sequence, and this has megatron-core sum their gradients.
    vars(parameter)["sequence_parallel"] = config.sequence_parallel


def _allocation_only(config: ModelParallelConfig) -> ModelParallelConfig:
    """Have megatron-core allocate on the default device, and not draw its layout-dependent weights."""
    config = copy.copy(config)
    config.perform_initialization, config.use_cpu_initialization = False, True
    return config


def _zero(module: nn.Module) -> None:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    """A linear layer with its outputs split over ranks.

    With several `parts` the whole output is that many equal blocks, and a rank has the same slice of each.
    """

    def __init__(self, config: ModelParallelConfig, inputs: int, outputs: int, bias: bool, parts: int = 1):
        super().__init__(
            inputs,
            outputs,
            config=_allocation_only(config),
            init_method=None,
            bias=bias,
            tp_group=tensor_group(config),
        )
        _zero(self)
        self.is_split = config.tensor_model_parallel_size > 1
        self.parts, length = parts, len(self.weight) // parts
        first = tensor_rank(config) * length
        rows = tuple(Span(part * length, part * outputs // parts + first, length) for part in range(parts))
        place(self.weight, Placement((outputs, inputs), rows, inputs))
        if bias:
            place(self.bias, Placement((outputs,), rows, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self._communicating(x) if self.is_split else F.linear(x, self.weight, self.bias)

    def each_part(self, x: Tensor) -> Sequence[Tensor]:
        """The output, cut into its parts."""
        if self.is_split:
            return self._communicating(x).chunk(self.parts, dim=-1)
        # A product for each spares the backward pass a copy that joins their gradients.
        biases = [None] * self.parts if self.bias is None else self.bias.chunk(self.parts)
        return [F.linear(x, *part) for part in zip(self.weight.chunk(self.parts), biases, strict=True)]

    @torch.compiler.disable
    def _communicating(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class RowLinear(tensor_parallel.RowParallelLinear):
    """A linear layer with its inputs split over ranks. The bias is added once, after the sum."""

    def __init__(self, config: ModelParallelConfig, inputs: int, outputs: int, bias: bool):
        super().__init__(
            inputs,
            outputs,
            config=_allocation_only(config),
            init_method=None,
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            tp_group=tensor_group(config),
        )
        _zero(self)
        self.is_split = config.tensor_model_parallel_size > 1
        columns = self.weight.shape[1]
        rows = (Span(0, 0, outputs),)
        place(self.weight, Placement((outputs, inputs), rows, columns, tensor_rank(config) * columns))
        if bias:
            _place_replicated(config, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._communicating(x) if self.is_split else F.linear(x, self.weight, self.bias)

    @torch.compiler.disable
    def _communicating(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class VocabTable(tensor_parallel.VocabParallelEmbedding):
    """A row per token, split over ranks. Each rank's rows are padded to a multiple of `multiple`."""

    def __init__(self, config: ModelParallelConfig, vocab_size: int, hidden_size: int, multiple: int):
        unit = multiple * config.tensor_model_parallel_size
        super().__init__(
            math.ceil(vocab_size / unit) * unit,
            hidden_size,
            config=_allocation_only(config),
            init_method=None,
            reduce_scatter_embeddings=config.sequence_parallel,
            tp_group=tensor_group(config),
        )
        _zero(self)
        self.is_split = config.tensor_model_parallel_size > 1
        self.first_token: int = self.vocab_start_index
        self.real_rows = max(min(self.vocab_end_index, vocab_size) - self.first_token, 0)
        rows = (Span(0, self.first_token, self.real_rows),)
        place(self.weight, Placement((vocab_size, hidden_size), rows, hidden_size))

    def forward(self, tokens: Tensor) -> Tensor:
        """`[seq, batch]` to `[seq, batch, hidden]`, or to this rank's slice of a split sequence."""
        if not self.is_split:
            return F.embedding(tokens, self.weight)
        return super().forward(tokens.T if self.reduce_scatter_embeddings else tokens)


def enter_split_region(config: ModelParallelConfig, hidden: Tensor) -> Tensor:
    """The whole sequence on every tensor rank; going back, the ranks' partial gradients are summed."""
    group = tensor_group(config)
    if group is None:
        return hidden
    if config.sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)
    return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
