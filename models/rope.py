"""Rotary position embedding (RoPE), its scalings for a longer context, and its variant xPos."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig

_XPOS_DISTANCE = 2048  # Over this distance, a pair of features fades by its decay factor.


class Rope(NamedTuple):
    """The rotation for some positions. RoPE pairs feature i with feature i + size/2, and xPos pairs neighbours."""

    cos: Tensor
    """The shape is `[seq, 1, 1, 1, size]`."""
    signed_sin: Tensor
    """The shape is the same. The sign is negative for the first feature of a pair."""
    decay: Tensor | None = None
    """Only xPos has it."""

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


def layer_rope(model: ModelConfig, size: int, positions: Tensor, xpos_centre: int) -> Rope | None:
    """Return the rotation of `size` features at `positions`, in a layer with the keys `model`, if it has one.

    xPos scales features by their distance from `xpos_centre`, which cancels in a logit and only keeps them in range.
    """
    if model.position_embedding_type == "xpos":
        return _xpos(positions, rotary_frequencies(size, model.rotary_base, positions.device), xpos_centre)
    if model.position_embedding_type != "rope":
        return None
    if model.local_rotary_base:
        return rope_at(positions, rotary_frequencies(size, model.local_rotary_base, positions.device))
    frequencies = rotary_frequencies(size, model.rotary_base, positions.device)
    return rope_at(positions, scaled_frequencies(frequencies, model), yarn_attention_factor(model))


def rotary_frequencies(size: int, base: float, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)


def rope_at(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Rope:
    angles = positions.view(-1, 1, 1, 1, 1) * frequencies
    cos = magnitude * angles.cos()
    sin = magnitude * angles.sin()
    return Rope(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def scaled_frequencies(frequencies: Tensor, model: ModelConfig) -> Tensor:
    """Apply RoPE scaling, which divides the low frequencies by the scaling factor and keeps the high ones."""
    if model.rotary_scaling_factor is None:
        return frequencies
    if model.rotary_scaling_type == "llama3":
        cycles = frequencies * model.rotary_original_max_positions / (2 * math.pi)
        ramp_width = model.rotary_high_freq_factor - model.rotary_low_freq_factor
        kept_share = (cycles - model.rotary_low_freq_factor) / ramp_width
    elif model.rotary_scaling_type == "yarn":
        kept_share = _yarn_kept_share(len(frequencies), model, frequencies.device)
    else:
        kept_share = torch.zeros_like(frequencies)
    return torch.lerp(frequencies / model.rotary_scaling_factor, frequencies, kept_share.clamp(0, 1))


def _yarn_kept_share(pairs: int, model: ModelConfig, device: torch.device) -> Tensor:
    """Return YaRN's ramp, which is linear in the number of a pair of features."""
    most_cycles = model.rotary_original_max_positions / (2 * math.pi)
    last_kept = pairs * math.log(most_cycles / model.rotary_beta_fast, model.rotary_base)
    first_scaled = pairs * math.log(most_cycles / model.rotary_beta_slow, model.rotary_base)
    if model.rotary_truncate:
        last_kept = math.floor(last_kept)
        first_scaled = math.ceil(first_scaled)
    last_kept = max(last_kept, 0)
    first_scaled = min(first_scaled, 2 * pairs - 1)
    return 1 - (torch.arange(pairs, device=device) - last_kept) / (first_scaled - last_kept or 1e-3)


def yarn_attention_factor(model: ModelConfig) -> float:
    """Return the factor by which YaRN lengthens the rotated features of both queries and keys."""
    if model.rotary_scaling_factor is None:
        return 1.0
    if model.rotary_attention_factor:
        return model.rotary_attention_factor
    if model.rotary_mscale and model.rotary_mscale_all_dim:
        return model.yarn_magnitude(model.rotary_mscale) / model.yarn_magnitude(model.rotary_mscale_all_dim)
    return model.yarn_magnitude()


def _xpos(positions: Tensor, frequencies: Tensor, centre: int) -> Rope:
    size = 2 * len(frequencies)
    positions = positions.view(-1, 1, 1, 1, 1)
    features = torch.arange(size, device=positions.device)
    angles = positions * frequencies.repeat_interleave(2)
    decay_factors = (features // 2 * 2 + 0.4 * size) / (1.4 * size)
    decay = decay_factors ** ((positions - centre) / _XPOS_DISTANCE)
    return Rope(angles.cos(), angles.sin() * (features % 2 * 2 - 1), decay)
