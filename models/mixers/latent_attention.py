"""Multi-head latent attention (MLA). Keys and values are expanded from one small latent vector for each token."""

from dataclasses import replace

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.attention import Attention, rows_by_head
from shardwright.models.context import LayerContext
from shardwright.models.norms import build_norm
from shardwright.models.rope import Rope
from shardwright.parallel.collectives import (
    all_gather,
    scatter_heads_gather_sequence,
    scatter_sequence_gather_heads,
    sum_gradients,
)
from shardwright.parallel.groups import context_group, tensor_group
from shardwright.parallel.layers import ColumnLinear, ReplicatedLinear
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices

LATENT_NORM_EPSILON = 1e-6  # DeepSeek's code has this, whatever the other norms have.


class LatentAttention(Attention):
    """Every tensor rank has the whole down-projections to the latents, and the up-projections of its own heads.

    The cache holds only the latent vector and the RoPE part of the key, which all heads share.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        model: ModelConfig,
        number: int,
        *,
        query_rank: int | None,
        kv_rank: int,
        nope_size: int,
        rope_size: int,
        value_size: int,
        is_rope_interleaved: bool,
    ) -> None:
        scale = model.yarn_magnitude(model.rotary_mscale_all_dim or 0) ** 2 / (nope_size + rope_size) ** 0.5
        super().__init__(config, model, number, value_size, scale)
        self.query_rank = query_rank
        self.kv_rank = kv_rank
        self.nope_size = nope_size
        self.rope_size = rope_size
        self.value_size = value_size
        self.is_rope_interleaved = is_rope_interleaved
        self.tensor_group = tensor_group(config)
        self.context_group = context_group(config)
        hidden = model.hidden_size
        heads = model.num_attention_heads
        norm_keys = replace(model, layernorm_epsilon=LATENT_NORM_EPSILON)

        def up_projection(inputs: int, *per_head: int) -> ColumnLinear:
            return ColumnLinear(config, inputs, heads * sum(per_head), bias=False, matrices=Matrices(per_head, heads))

        if query_rank:
            self.query_down = ReplicatedLinear(config, hidden, query_rank)
            self.query_latent_norm = build_norm(config, norm_keys, query_rank)
            self.query_up = up_projection(query_rank, nope_size, rope_size)
        else:
            self.query = up_projection(hidden, nope_size, rope_size)
        self.kv_down = ReplicatedLinear(config, hidden, kv_rank + rope_size, matrices=Matrices((kv_rank, rope_size)))
        self.kv_latent_norm = build_norm(config, norm_keys, kv_rank)
        self.kv_up = up_projection(kv_rank, nope_size, value_size)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        """Map `[seq, batch, hidden]` to the same shape."""
        query = self.query_up(self.query_latent_norm(self.query_down(x))) if self.query_rank else self.query(x)
        query = query.unflatten(-1, (-1, self.nope_size + self.rope_size))
        query = torch.cat([query[..., : self.nope_size], self._rotate(query[..., self.nope_size :], context.rope)], -1)

        latent, shared_key = self.kv_down(x).split([self.kv_rank, self.rope_size], -1)
        # All heads read the shared key, so each tensor rank has only a share of its gradient.
        if self.config.sequence_parallel:
            shared_key = all_gather(shared_key, self.tensor_group)
        else:
            shared_key = sum_gradients(shared_key, self.tensor_group)
        latent = self.kv_latent_norm(latent)
        shared_key = self._rotate(shared_key[:, :, None], context.rope)
        if context.cache is not None:
            latent, shared_key = context.cache.extend(latent, shared_key)
        kv = self.kv_up(latent).unflatten(-1, (-1, self.nope_size + self.value_size))
        key, value = kv.tensor_split([self.nope_size], -1)
        key = torch.cat([key, shared_key.expand(-1, -1, key.shape[2], -1)], -1)

        query = scatter_heads_gather_sequence(query, self.context_group)
        key = scatter_heads_gather_sequence(key, self.context_group)
        value = scatter_heads_gather_sequence(value, self.context_group)
        return self.output(scatter_sequence_gather_heads(self.attend(query, key, value, context), self.context_group))

    def factors_on_rows(self, by_head: Tensor) -> dict[str, Tensor]:
        # All heads share the key's RoPE part, so the query's takes the whole factor.
        root = by_head.sqrt()
        query_rows = rows_by_head((root, self.nope_size), (by_head, self.rope_size))
        kv_rows = rows_by_head((root, self.nope_size), (torch.ones_like(root), self.value_size))
        return {"query_up" if self.query_rank else "query": query_rows.flatten(), "kv_up": kv_rows.flatten()}

    def _rotate(self, x: Tensor, rope: Rope | None) -> Tensor:
        """Apply RoPE to `[seq, batch, heads, size]`. Queries and keys are reordered alike, which changes no logit."""
        if self.is_rope_interleaved:
            x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return x if rope is None else rope.apply(x[:, :, None], is_key=False)[:, :, 0]
