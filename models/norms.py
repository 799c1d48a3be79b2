"""Normalisation of the residual stream."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import ModelConfig
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig


class LayerNorm(nn.Module):
    def __init__(self, config: ModelParallelConfig, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.bias, self.epsilon = replicated(config, size), replicated(config, size), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelParallelConfig, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = replicated(config, size), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


NORMS: dict[str, Callable[[ModelParallelConfig, int, float], nn.Module]] = {
    "layernorm": LayerNorm,
    "rmsnorm": RMSNorm,
}


def build_norm(config: ModelParallelConfig, model: ModelConfig) -> nn.Module:
    return NORMS[model.normalization](config, model.hidden_size, model.layernorm_epsilon)
