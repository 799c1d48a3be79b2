"""Positions as a bias on the attention logits: ALiBi, T5's relative bias, KERPLE and Sandwich."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.parallel.groups import context_group, local_chunk, tensor_group
from shardwright.parallel.layers import split_rows
from shardwright.parallel.mcore import ModelParallelConfig

# These are T5's buckets.
_BUCKETS = 32
_EXACT_BUCKETS = 16
_LAST_BUCKET_DISTANCE = 128


def alibi_slopes(heads: int, device: torch.device | None = None) -> Tensor:
    power_of_two = 1 << (heads.bit_length() - 1)
    numbers = torch.arange(1, heads + 1, device=device)
    return 2 ** (-8 * numbers.where(numbers <= power_of_two, numbers - power_of_two - 0.5) / power_of_two)


class PositionBias(nn.Module):
    """The bias that all layers share. If it is learned, every pipeline stage has a copy of its parameters."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.model = model
        heads = model.num_attention_heads
        if model.position_embedding_type == "relative":
            self.table = split_rows(config, heads, _BUCKETS, matrices=None)
        elif model.position_embedding_type == "kerple":
            self.slope = split_rows(config, heads, init=partial(alibi_slopes, heads))
            self.stretch = split_rows(config, heads, init=1)
            self.power = split_rows(config, heads, init=1)

    def by_distance(self, length: int, device: torch.device) -> Tensor:
        """Return the fp32 bias `[heads, length]` for each distance, in the heads that this rank attends with."""
        biases = {"alibi": self._alibi, "relative": self._relative, "kerple": self._kerple, "sandwich": self._sandwich}
        return biases[self.model.position_embedding_type](torch.arange(length, device=device))

    def _local_rows(self, parameter: Tensor) -> Tensor:
        """Select the rows of this context rank's heads from those of its tensor rank."""
        return local_chunk(parameter, context_group(self.config)).float()

    def _local_heads(self, device: torch.device) -> Tensor:
        heads = torch.arange(self.model.num_attention_heads, device=device)
        return local_chunk(local_chunk(heads, tensor_group(self.config)), context_group(self.config))

    def _alibi(self, distance: Tensor) -> Tensor:
        slopes = alibi_slopes(self.model.num_attention_heads, distance.device)
        return -slopes[self._local_heads(distance.device), None] * distance

    def _relative(self, distance: Tensor) -> Tensor:
        share = (distance.clamp(min=1) / _EXACT_BUCKETS).log() / math.log(_LAST_BUCKET_DISTANCE / _EXACT_BUCKETS)
        far_bucket = (_EXACT_BUCKETS + (share * (_BUCKETS - _EXACT_BUCKETS)).long()).clamp(max=_BUCKETS - 1)
        return self._local_rows(self.table)[:, distance.where(distance < _EXACT_BUCKETS, far_bucket)]

    def _kerple(self, distance: Tensor) -> Tensor:
        # At or below zero, either of these would make the bias infinite or undefined.
        stretch = self._local_rows(self.stretch).clamp(min=1e-6)[:, None]
        power = self._local_rows(self.power).clamp(min=1e-6)[:, None]
        return -self._local_rows(self.slope)[:, None] * (stretch * distance.float() ** power).log1p()

    def _sandwich(self, distance: Tensor) -> Tensor:
        size = self.model.head_size
        wavelengths = 10000 ** (torch.arange(2, size + 1, 2, device=distance.device) / size)
        overlap = (distance[:, None] / wavelengths).cos().sum(1) - size / 2
        return overlap / (8 * (self._local_heads(distance.device)[:, None] + 1) / self.model.num_attention_heads)
