"""Layer norm and RMSNorm."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of, stand_in, target
from shardwright.models.kinds import LayerNorm
from shardwright.parallel.collectives import sum_over
from shardwright.parallel.gradients import buffered
from shardwright.parallel.groups import Group
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.registry import NORMS

NewParameter = Callable[..., nn.Parameter]  # such as `replicated`


def build_norm(config: ModelParallelConfig, model: ModelConfig, size: int, new: NewParameter = replicated) -> nn.Module:
    return NORMS.of(model).build(config, model, size, new)


class Norm(nn.Module):
    """Over the last dimension, of `size` features. That is all of them, also where `group` splits them.

    The result has the input's dtype, which may be wider than ours.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        model: ModelConfig,
        size: int,
        new: NewParameter = replicated,
        group: Group = None,
    ) -> None:
        super().__init__()
        self.kind, self.epsilon = cast(LayerNorm, NORMS.of(model)), model.layernorm_epsilon
        self.weight = new(config, size, init=1 - self.kind.gain_offset)
        self.bias = new(config, size, init=0) if self.kind.is_centred else None
        at = target(kernel_options_of(config), self.weight.device, self.weight.dtype)
        self.normalize = partial(normalize, group=group) if group else stand_in(normalize, "norm", at, model, size)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype if self.kind.is_low_precision else x.dtype
        return self.normalize(x.to(dtype), *self._affine(dtype), self.epsilon).to(x.dtype)

    def by_expert(self, x: Tensor, for_each_row: Callable[[Tensor], Tensor]) -> Tensor:
        """Where the parameters are those of several experts, and `for_each_row` picks a row's own."""
        gain, bias = self._affine(x.dtype)
        return normalize(x, for_each_row(gain), None if bias is None else for_each_row(bias), self.epsilon)

    def _affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        gain = buffered(self.weight).to(dtype)
        bias = None if self.bias is None else buffered(self.bias).to(dtype)
        return gain + self.kind.gain_offset if self.kind.gain_offset else gain, bias


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, group: Group = None) -> Tensor:
    """Layer norm, or without a `bias` RMSNorm."""

    def mean(values: Tensor) -> Tensor:
        own = values.mean(-1, keepdim=True)
        return sum_over(own, group) / group.size() if group else own

    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if bias is not None:
        y = y - mean(y)
    y = y * (mean(y * y) + epsilon).rsqrt() * gain
    return (y if bias is None else y + bias).to(x.dtype)
