"""Layer norm and RMSNorm."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of, stand_in, target
from shardwright.parallel.collectives import all_reduce_both_ways
from shardwright.parallel.gradients import buffered
from shardwright.parallel.groups import Group
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.registry import NORMS

# A function that makes a parameter with a certain sharding, such as `replicated`.
NewParameter = Callable[..., nn.Parameter]


def build_norm(config: ModelParallelConfig, model: ModelConfig, size: int, new: NewParameter = replicated) -> nn.Module:
    """Build the norm that `model.normalization` names, which may be a plugin's."""
    return NORMS.of(model).build(config, model, size, new)


class Norm(nn.Module):
    """One of the built-in norms, over a last dimension of `size` features that the ranks of `group` may split.

    The result has the input's dtype, which may be wider than the weights'.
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
        kind = NORMS.of(model)
        self.group = group
        self.epsilon = model.layernorm_epsilon
        self.gain_offset = kind.gain_offset
        self.is_low_precision = kind.is_low_precision
        self.weight = new(config, size, init=1 - kind.gain_offset)
        self.bias = new(config, size, init=0) if kind.is_centred else None
        at = target(kernel_options_of(config), self.weight.device, self.weight.dtype)
        self.normalize = partial(normalize, group=group) if group else stand_in(normalize, "norm", at, model, size)

    def forward(self, x: Tensor, dims: int = 1) -> Tensor:
        """Normalise the features in the last `dims` dimensions. Flattening those would copy a strided tensor."""
        dtype = self.weight.dtype if self.is_low_precision else x.dtype
        gain = self._gain(buffered(self.weight), dtype)
        bias = None if self.bias is None else buffered(self.bias).to(dtype)
        if dims == 1:
            return self.normalize(x.to(dtype), gain, bias, self.epsilon).to(x.dtype)
        gain = gain.view(x.shape[-dims:])
        bias = None if bias is None else bias.view_as(gain)
        return normalize(x.to(dtype), gain, bias, self.epsilon, self.group, dims).to(x.dtype)

    def by_expert(self, x: Tensor, for_each_row: Callable[[Tensor], Tensor]) -> Tensor:
        """Normalise rows that belong to several experts. `for_each_row` selects each row's part of a parameter."""
        gain = for_each_row(self._gain(self.weight, x.dtype))
        bias = None if self.bias is None else for_each_row(self.bias.to(x.dtype))
        return normalize(x, gain, bias, self.epsilon)

    def _gain(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype) + self.gain_offset if self.gain_offset else weight.to(dtype)


def normalize(
    x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, group: Group = None, dims: int = 1
) -> Tensor:
    """Compute layer norm over the last `dims` dimensions by its definition, or RMSNorm if there is no `bias`."""

    def mean(values: Tensor) -> Tensor:
        local_mean = values.mean(tuple(range(-dims, 0)), keepdim=True)
        return all_reduce_both_ways(local_mean, group) / group.size() if group else local_mean

    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if bias is not None:
        y = y - mean(y)
    y = y * (mean(y * y) + epsilon).rsqrt() * gain
    return (y if bias is None else y + bias).to(x.dtype)
