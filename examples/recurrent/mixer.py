"""A minimal GRU: state[t] = keep[t] × state[t - 1] + (1 - keep[t]) × value[t], where both come from token t alone."""

import torch
from torch import Tensor, nn

from shardwright.models.context import LayerContext
from shardwright.parallel.layers import ColumnLinear, RowLinear
from shardwright.parallel.mcore import ModelParallelConfig


class MinGru(nn.Module):
    def __init__(self, config: ModelParallelConfig, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_and_value = ColumnLinear(config, hidden, 2 * width, bias=True, parts=2)
        self.proj = RowLinear(config, width, hidden, bias=False)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        gate, value = self.gate_and_value(x).float().chunk(2, -1)  # Each is [seq, batch, this rank's width].
        states = (1 - gate.sigmoid()) * value
        keep = gate.sigmoid() * ~context.document_starts()[..., None]  # A new document forgets the state.

        # A parallel scan: after each round, a token's state covers twice as many tokens as before.
        span = 1
        while span < len(states):
            states = torch.cat([states[:span], states[span:] + keep[span:] * states[:-span]])
            keep = torch.cat([keep[:span], keep[span:] * keep[:-span]])
            span *= 2

        if context.cache is not None:  # In generation it holds only the last state, however long the text.
            if context.cache.state:
                states = states + keep * context.cache.state[0]
            context.cache.state = (states[-1],)
        return self.proj(states.to(x.dtype))
