"""The plain and the gated MLP, their width split over tensor ranks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import ModelConfig
from shardwright.parallel.layers import ColumnLinear, RowLinear
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import shares_masks, with_own_masks


class Activation(NamedTuple):
    function: Callable[..., Tensor]
    gated: bool


ACTIVATIONS = {
    "gelu": Activation(F.gelu, gated=False),
    "swiglu": Activation(F.silu, gated=True),
}


class MLP(nn.Module):
    """When gated, `fc1` has the value in its first half and the gate in its second."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, self.dropout = config, model.ffn_dropout
        self.activation, self.gated = ACTIVATIONS[model.activation]
        if model.openai_gelu:
            self.activation = partial(self.activation, approximate="tanh")
        parts = 2 if self.gated else 1
        self.fc1 = ColumnLinear(config, model.hidden_size, parts * model.ffn_hidden_size, model.bias, parts)
        self.fc2 = RowLinear(config, model.ffn_hidden_size, model.hidden_size, model.bias)

    def forward(self, x: Tensor) -> Tensor:
        """`[seq, batch, hidden]` to the same."""
        if self.gated:
            value, gate = self.fc1.each_part(x)
            wide = value * self.activation(gate)
        else:
            wide = self.activation(self.fc1(x))
        if self.training and self.dropout:
            drop = partial(F.dropout, wide, self.dropout)
            wide = with_own_masks(self.config, x.device, drop) if shares_masks(self.config) else drop()
        return self.fc2(wide)
