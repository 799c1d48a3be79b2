"""The dense MLP, plain or gated. Tensor ranks split its width."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.compiling import fused_if
from shardwright.models.norms import Norm
from shardwright.parallel.groups import context_group, rank_in, tensor_group, tensor_rank
from shardwright.parallel.layers import ColumnLinear, RowLinear, split_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import Dropout, DropoutSeeds
from shardwright.registry import ACTIVATIONS


class Activation(NamedTuple):
    """What an MLP does between its two matmuls."""

    function: Callable[[Tensor], Tensor]
    parts: int
    """It is 2 if the MLP is gated, and otherwise 1."""
    is_fused: bool = True
    on_value: Callable[[Tensor], Tensor] | None = None

    def apply(self, x: Tensor) -> Tensor:
        """Activate the first matmul's output. In a gated MLP, its halves are the value and then the gate."""
        if self.parts == 1:
            return self.function(x)
        value, gate = x.chunk(2, -1)
        if self.on_value is not None:
            value = self.on_value(value)
        return value * self.function(gate)


def activation_of(model: ModelConfig) -> Activation:
    kind = ACTIVATIONS.of(model)
    return Activation(kind.build(model), kind.parts, model.bias_activation_fusion, kind.value)


class FeedForward(nn.Module):
    """A column-parallel matmul, an activation, and a row-parallel matmul. NormFormer has a `norm` before the last."""

    def __init__(
        self,
        config: ModelParallelConfig,
        inputs: int,
        width: int,
        outputs: int,
        activation: Activation,
        *,
        fc1_bias: bool,
        fc2_bias: bool,
        dropout: float = 0.0,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.activate = fused_if(activation.is_fused, activation.apply)
        self.dropout = Dropout(dropout, rank_in(context_group(config)), tensor_rank(config))
        self.fc1 = ColumnLinear(config, inputs, activation.parts * width, fc1_bias, activation.parts)
        self.norm = norm or nn.Identity()
        self.fc2 = RowLinear(config, width, outputs, fc2_bias)

    def forward(self, x: Tensor, dropout_seeds: DropoutSeeds = None) -> Tensor:
        """Map `[seq, ..., inputs]` to `[seq, ..., outputs]`."""
        x = self.activate(self.fc1(x))
        x = self.dropout(x, dropout_seeds)
        return self.fc2(self.norm(x))


def build_mlp(config: ModelParallelConfig, model: ModelConfig, width: int, dropout: float) -> FeedForward:
    """Build an MLP of a decoder layer, with the model's activation and biases."""
    is_normformer = model.transformer_block_type == "normformer"
    return FeedForward(
        config,
        model.hidden_size,
        width,
        model.hidden_size,
        activation_of(model),
        fc1_bias=model.bias,
        fc2_bias=model.bias,
        dropout=dropout,
        norm=Norm(config, model, width, split_rows, tensor_group(config)) if is_normformer else None,
    )
