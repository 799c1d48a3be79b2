"""Normalisation of the residual stream."""

from collections.abc import Callable
from typing import Any

import torch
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
        if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
            return _CpuRMSNorm.apply(x, self.weight, self.epsilon)
        return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class _CpuRMSNorm(torch.autograd.Function):
    """PyTorch fuses RMSNorm only on a GPU. On a CPU, this borrows the fused backward pass of layer norm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (x.norm(dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        # It has taken off the gradient's mean, for a centring that does not happen here.
        return x_grad.add_((grad @ weight)[..., None] * scale / len(weight)), weight_grad, None


NORMS: dict[str, Callable[[ModelParallelConfig, int, float], nn.Module]] = {
    "layernorm": LayerNorm,
    "rmsnorm": RMSNorm,
}


def build_norm(config: ModelParallelConfig, model: ModelConfig) -> nn.Module:
    return NORMS[model.normalization](config, model.hidden_size, model.layernorm_epsilon)
