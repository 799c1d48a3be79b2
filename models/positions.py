"""Positions inside attention: by RoPE, or by a bias. Learned ones are in `embedding.py`."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.parallel.groups import context_group, own_part, tensor_group
from shardwright.parallel.layers import split_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.registry import ATTENTIONS

_BUCKETS, _EXACT_BUCKETS, _LAST_BUCKET_DISTANCE = 32, 16, 128  # T5's
_XPOS_DISTANCE = 2048  # over which a pair of features fades by its factor


class Rope(NamedTuple):
    """RoPE pairs feature i with feature i + size/2. xPos has a `decay`, and pairs neighbours."""

    cos: Tensor  # [seq, 1, 1, 1, size]
    signed_sin: Tensor  # the same shape, negative for the first of a pair
    decay: Tensor | None = None

    def apply(self, x: Tensor, is_key: bool) -> Tensor:
        """Rotate the first `size` features of `[seq, batch, groups, heads, features]`, in fp32."""
        size = self.cos.shape[-1]
        if size < x.shape[-1]:
            return torch.cat([self.apply(x[..., :size], is_key), x[..., size:]], -1)
        partners = x.roll(size // 2, -1) if self.decay is None else x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        rotated = torch.addcmul(x * self.cos, partners, self.signed_sin)
        if self.decay is not None:
            rotated = rotated / self.decay if is_key else rotated * self.decay
        return rotated.to(x.dtype)


def rotary_frequencies(size: int, base: float, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)


def rope(places: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Rope:
    angles = places.view(-1, 1, 1, 1, 1) * frequencies
    cos, sin = magnitude * angles.cos(), magnitude * angles.sin()
    return Rope(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def scaled(frequencies: Tensor, model: ModelConfig) -> Tensor:
    """For a longer context: pairs that turn few times in the original one are slowed, and quick ones are kept."""
    if model.rotary_scaling_factor is None:
        return frequencies
    turns = frequencies * model.rotary_original_max_positions / (2 * math.pi)
    kept = torch.zeros_like(frequencies)
    if model.rotary_scaling_type == "llama3":  # blends by the turns
        kept = (turns - model.rotary_low_freq_factor) / (model.rotary_high_freq_factor - model.rotary_low_freq_factor)
    elif model.rotary_scaling_type == "yarn":  # blends by the pair's number
        count, most_turns = len(frequencies), model.rotary_original_max_positions / (2 * math.pi)
        quick, slow = (
            count * math.log(most_turns / beta, model.rotary_base)
            for beta in (model.rotary_beta_fast, model.rotary_beta_slow)
        )
        quick, slow = (math.floor(quick), math.ceil(slow)) if model.rotary_truncate else (quick, slow)
        quick, slow = max(quick, 0), min(slow, 2 * count - 1)
        kept = 1 - (torch.arange(count, device=kept.device) - quick) / (slow - quick or 1e-3)
    return torch.lerp(frequencies / model.rotary_scaling_factor, frequencies, kept.clamp(0, 1))


def _magnitude(model: ModelConfig) -> float:
    """By which YaRN lengthens the rotated features of both queries and keys."""
    if model.rotary_scaling_factor is None:
        return 1.0
    own, of_all = model.rotary_mscale, model.rotary_mscale_all_dim
    usual = model.yarn_magnitude(own) / model.yarn_magnitude(of_all) if own and of_all else model.yarn_magnitude()
    return model.rotary_attention_factor or usual


def alibi_slopes(heads: int, device: torch.device | None = None) -> Tensor:
    power = 1 << (heads.bit_length() - 1)
    places = torch.arange(1, heads + 1, device=device)
    return 2 ** (-8 * places.where(places <= power, places - power - 0.5) / power)


class Positions(nn.Module):
    """One for the whole stack. Every pipeline stage has its parameters, if it has any."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, self.model, self.kind = config, model, model.position_embedding_type
        heads, self.rotary_size = model.num_attention_heads, ATTENTIONS.of(model).rotary_size(model)
        if self.kind == "relative":
            self.table = split_rows(config, heads, _BUCKETS, matrices=None)
        elif self.kind == "kerple":
            self.slope = split_rows(config, heads, init=partial(alibi_slopes, heads))
            self.stretch, self.power = (split_rows(config, heads, init=1) for _ in range(2))

    def rope(self, places: Tensor, middle: int, model: ModelConfig) -> Rope | None:
        """For the tokens at `places`, in the layers that `model` is for.

        xPos scales them by their distance from `middle`, which cancels in a score.
        """
        if model.position_embedding_type not in ("rope", "xpos"):
            return None
        size = self.rotary_size
        frequencies = rotary_frequencies(size, model.rotary_base, places.device)
        if self.kind == "rope":
            return rope(places, scaled(frequencies, model), _magnitude(model))
        places, features = places.view(-1, 1, 1, 1, 1), torch.arange(size, device=places.device)
        angles = places * frequencies.repeat_interleave(2)
        factors = (features // 2 * 2 + 0.4 * size) / (1.4 * size)
        decay = factors ** ((places - middle) / _XPOS_DISTANCE)
        return Rope(angles.cos(), angles.sin() * (features % 2 * 2 - 1), decay)

    def bias(self, length: int, device: torch.device) -> Tensor | None:
        """`[heads, distances below length]` in fp32, for the heads that this rank attends with."""
        if self.kind not in _BIASES:
            return None
        return _BIASES[self.kind](self, torch.arange(length, device=device))

    def _own(self, parameter: Tensor) -> Tensor:
        return own_part(parameter, context_group(self.config)).float()

    def _heads(self, device: torch.device) -> Tensor:
        heads = torch.arange(self.model.num_attention_heads, device=device)
        return own_part(own_part(heads, tensor_group(self.config)), context_group(self.config))

    def _alibi(self, distance: Tensor) -> Tensor:
        return (
            -alibi_slopes(self.model.num_attention_heads, distance.device)[self._heads(distance.device), None]
            * distance
        )

    def _relative(self, distance: Tensor) -> Tensor:
        far = (distance.clamp(min=1) / _EXACT_BUCKETS).log() / math.log(_LAST_BUCKET_DISTANCE / _EXACT_BUCKETS)
        far = (_EXACT_BUCKETS + (far * (_BUCKETS - _EXACT_BUCKETS)).long()).clamp(max=_BUCKETS - 1)
        return self._own(self.table)[:, distance.where(distance < _EXACT_BUCKETS, far)]

    def _kerple(self, distance: Tensor) -> Tensor:
        # At or below zero, either would make the bias infinite or undefined.
        stretch, power = (self._own(each).clamp(min=1e-6)[:, None] for each in (self.stretch, self.power))
        return -self._own(self.slope)[:, None] * (stretch * distance.float() ** power).log1p()

    def _sandwich(self, distance: Tensor) -> Tensor:
        size, heads = self.model.head_size, self.model.num_attention_heads
        wavelengths = 10000 ** (torch.arange(2, size + 1, 2, device=distance.device) / size)
        overlap = (distance[:, None] / wavelengths).cos().sum(1) - size / 2
        return overlap / (8 * (self._heads(distance.device)[:, None] + 1) / heads)


_BIASES = {
    "alibi": Positions._alibi,
    "relative": Positions._relative,
    "kerple": Positions._kerple,
    "sandwich": Positions._sandwich,
}
