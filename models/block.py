"""One layer of the decoder."""

from torch import Tensor, nn

from shardwright.conf.schema import ModelConfig
from shardwright.models.attention import SelfAttention
from shardwright.models.mlp import MLP
from shardwright.models.norms import build_norm
from shardwright.models.positions import Rotation
from shardwright.parallel.mcore import ModelParallelConfig


class Block(nn.Module):
    """Attention, then an MLP. Each reads the normalised residual stream and adds to it."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config = config  # megatron-core's schedules look for it on every layer
        self.attention_norm = build_norm(config, model)
        self.attention = SelfAttention(config, model)
        self.mlp_norm = build_norm(config, model)
        self.mlp = MLP(config, model)
        self.dropout = nn.Dropout(model.hidden_dropout)

    def forward(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        """`[seq, batch, hidden]` to the same."""
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))
