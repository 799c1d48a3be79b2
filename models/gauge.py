"""What a forward pass of one sample shows of each layer: the size of its output, and its largest attention logit."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.native import for_each_query

_QUERIES = 256  # at once


class Gauge(NamedTuple):
    """A rank notes its own layers, heads and tokens. Blocks that get one run uncompiled."""

    squares: Tensor  # `[layers, 2]`: the sum of the residual stream's squares after a layer, and their number
    logits: Tensor  # `[layers]`
    documents: Tensor | None = None  # `[seq, 1]`, where they do not see each other

    def note_output(self, layer: int, x: Tensor) -> None:
        self.squares[layer, 0] += x.float().norm(dim=-1).double().square().sum()
        self.squares[layer, 1] += x.numel()

    def note_attention(self, layer: int, model: ModelConfig, query: Tensor, key: Tensor, scale: float) -> None:
        """Both are `[1, heads, seq, size]`. Only the keys that a query sees count, and a position bias does not."""
        key, places = for_each_query(key, query), torch.arange(query.shape[2], device=query.device)
        window = (None if model.is_global(layer) else model.sliding_window) or len(places)
        for first in range(0, len(places), _QUERIES):
            rows, columns = slice(first, first + _QUERIES), slice(max(first - window, 0), first + _QUERIES)
            distances = places[rows, None] - places[columns]
            is_visible = (distances >= 0) & (distances < window)
            if self.documents is not None:
                is_visible &= (self.documents[rows] == self.documents[columns].T) & (self.documents[rows] >= 0)
            logits = ((query[0, :, rows] * scale) @ key[0, :, columns].mT).amax(0).where(is_visible, -torch.inf)
            self.logits[layer] = self.logits[layer].maximum(logits.max())


def new_gauge(layers: int, device: torch.device) -> Gauge:
    squares = torch.zeros(layers, 2, dtype=torch.float64, device=device)
    return Gauge(squares, squares.new_full((layers,), -torch.inf))
