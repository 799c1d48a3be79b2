"""The plain and the gated MLP, their width split over tensor ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import round_up
from shardwright.errors import UserError
from shardwright.models.compiling import fused_if
from shardwright.models.init import fill_like_linear
from shardwright.models.norms import Norm
from shardwright.parallel.groups import (
    Group,
    config_for_group,
    context_group,
    rank_in,
    size_of,
    tensor_group,
    tensor_rank,
)
from shardwright.parallel.layers import ColumnLinear, RowLinear, split_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import Dropout, Keys
from shardwright.registry import ACTIVATIONS


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    parts: int
    is_fused: bool = True
    on_value: Callable[[Tensor], Tensor] | None = None

    def apply(self, x: Tensor) -> Tensor:
        """Of the first layer's output. With two parts, its halves are the value and then the gate."""
        if self.parts == 1:
            return self.function(x)
        value, gate = x.chunk(2, -1)
        return (value if self.on_value is None else self.on_value(value)) * self.function(gate)


def activation_of(model: ModelConfig) -> Activation:
    kind = ACTIVATIONS.of(model)
    return Activation(kind.build(model), kind.parts, model.bias_activation_fusion, kind.value)


class FeedForward(nn.Module):
    """When gated, `fc1` has the value in its first half and the gate in its second."""

    def __init__(
        self,
        config: ModelParallelConfig,
        sizes: tuple[int, int, int],
        biases: tuple[bool, bool],
        activation: Activation,
        dropout: float = 0.0,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.config, self.activate = config, fused_if(activation.is_fused, activation.apply)
        self.dropout = Dropout(dropout, rank_in(context_group(config)), tensor_rank(config))
        inputs, width, outputs = sizes
        self.fc1 = ColumnLinear(config, inputs, activation.parts * width, biases[0], activation.parts)
        self.norm = norm or nn.Identity()
        self.fc2 = RowLinear(config, width, outputs, biases[1])

    def forward(self, x: Tensor, keys: Keys = None) -> Tensor:
        """`[seq, ..., inputs]` to `[seq, ..., outputs]`."""
        return self.fc2(self.norm(self.dropout(self.activate(self.fc1(x)), keys)))


def build_mlp(config: ModelParallelConfig, model: ModelConfig, width: int, dropout: float) -> FeedForward:
    """The decoder's."""
    is_normformer = model.transformer_block_type == "normformer"
    norm = Norm(config, model, width, split_rows, tensor_group(config)) if is_normformer else None
    sizes = model.hidden_size, width, model.hidden_size
    return FeedForward(config, sizes, (model.bias, model.bias), activation_of(model), dropout, norm)


class Mlp(FeedForward):
    """The same module for use alone, with flash-attention's arguments and state dict.

    With a `process_group` its width is split over those ranks. They need nothing else: all gradients are whole.
    """

    gated = False

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] | None = None,
        *,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int | None = None,
        return_residual: bool = False,
        process_group: Group = None,
        sequence_parallel: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        multiple = multiple_of or (128 if self.gated else 1)
        width = hidden_features or (8 * in_features // 3 if self.gated else 4 * in_features)
        width = round_up(width, multiple)
        if width % size_of(process_group):
            raise UserError(f"{size_of(process_group)} ranks cannot split a hidden width of {width} evenly")
        config = config_for_group(process_group, sequence_parallel, dtype or torch.get_default_dtype())
        function = activation or (torch.sigmoid if self.gated else F.gelu)
        sizes = in_features, width, out_features or in_features
        with torch.device(device or torch.get_default_device()):
            super().__init__(config, sizes, (bias1, bias2), Activation(function, 1 + self.gated))
        if isinstance(function, nn.Module):
            self.activation_module = function  # it may have parameters, or act differently in evaluation
        self.return_residual = return_residual
        fill_like_linear(self.fc1, self.fc2)

    def forward(self, x: Tensor) -> Any:  # type: ignore[override]
        y = super().forward(x)
        return (y, x) if self.return_residual else y


class GatedMlp(Mlp):
    gated = True


ParallelMLP, ParallelGatedMlp = Mlp, GatedMlp  # flash-attention's names for the two with a process group
