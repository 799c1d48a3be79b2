"""Positions that act inside attention. Learned ones are in `embedding.py`."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Rotary positions, which pair feature i of a head with feature i + size/2."""

    cos: Tensor  # [seq, 1, 1, 1, size]
    signed_sin: Tensor  # the same shape, negative in the first half

    def apply(self, x: Tensor) -> Tensor:
        """Rotate `[seq, batch, groups, heads, size]`, in fp32."""
        partners = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * self.cos, partners, self.signed_sin).to(x.dtype)


@lru_cache(maxsize=4)
@torch.inference_mode(False)  # a table cached during inference must still serve training
def rotation(length: int, size: int, base: float, device: torch.device) -> Rotation:
    frequencies = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)
    angles = torch.arange(length, dtype=torch.float32, device=device).view(-1, 1, 1, 1, 1) * frequencies
    cos, sin = angles.cos(), angles.sin()
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))
