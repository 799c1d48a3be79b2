"""Causal self-attention with grouped queries, its heads split over tensor ranks."""

import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import ModelConfig
from shardwright.models.positions import Rotation
from shardwright.parallel.layers import ColumnLinear, RowLinear
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import shares_masks, with_own_masks


class SelfAttention(nn.Module):
    """The rows of `qkv` go group by group: its query heads, its key, its value. A rank has whole groups."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, self.dropout, self.head_size = config, model.attention_dropout, model.head_size
        heads, groups = model.num_attention_heads, model.query_groups
        self.queries_per_group = heads // groups
        self.qkv = ColumnLinear(config, model.hidden_size, (heads + 2 * groups) * self.head_size, model.bias)
        self.proj = RowLinear(config, heads * self.head_size, model.hidden_size, model.bias)

    def forward(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        """`[seq, batch, hidden]` to the same."""
        fused = self.qkv(x).unflatten(-1, (-1, self.queries_per_group + 2, self.head_size))
        query, key, value = fused.split([self.queries_per_group, 1, 1], dim=3)
        if rotation is not None:
            query, key = rotation.apply(query), rotation.apply(key)
        # The kernel takes [batch, heads, seq, size].
        query, key, value = (part.flatten(2, 3).permute(1, 2, 0, 3) for part in (query, key, value))
        if x.is_cpu:  # where the kernel gains more from contiguous heads than the copies cost
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        dropout = self.dropout if self.training else 0.0

        def attend() -> Tensor:
            return F.scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, is_causal=True, enable_gqa=self.queries_per_group > 1
            )

        mixed = with_own_masks(self.config, x.device, attend) if dropout and shares_masks(self.config) else attend()
        return self.proj(mixed.permute(2, 0, 1, 3).flatten(2))
