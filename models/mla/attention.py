"""Attention whose keys and values are expanded from one small latent vector a token, which is all that it caches."""

from dataclasses import replace

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.attention import Attention
from shardwright.models.attention_mask import AttentionMask
from shardwright.models.mla.kind import Mla
from shardwright.models.norms import build_norm
from shardwright.models.positions import Rope
from shardwright.parallel.collectives import all_gather, heads_for_sequence, sequence_for_heads, sum_gradients
from shardwright.parallel.groups import context_group, tensor_group
from shardwright.parallel.layers import ColumnLinear, ReplicatedLinear
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices

_LATENT_EPSILON = 1e-6  # whatever the other norms have, as in DeepSeek's code


class LatentAttention(Attention):
    """Every tensor rank has the projections down to the latents, and its own heads of those back up."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, number: int, kind: Mla) -> None:
        plain, rotated, rank = kind.qk_nope_head_dim, kind.qk_rope_head_dim, kind.q_lora_rank
        scale = model.yarn_magnitude(model.rotary_mscale_all_dim or 0) ** 2 / (plain + rotated) ** 0.5
        super().__init__(config, model, number, kind.v_head_dim, scale)
        self.kind, self.tensor_group, self.context_group = kind, tensor_group(config), context_group(config)
        hidden, heads = model.hidden_size, model.num_attention_heads
        for_norms = replace(model, layernorm_epsilon=_LATENT_EPSILON)

        def up(inputs: int, *parts: int) -> ColumnLinear:
            return ColumnLinear(config, inputs, heads * sum(parts), bias=False, matrices=Matrices(parts, heads))

        if rank:
            self.query_down = ReplicatedLinear(config, hidden, rank)
            self.query_latent_norm, self.query_up = build_norm(config, for_norms, rank), up(rank, plain, rotated)
        else:
            self.query = up(hidden, plain, rotated)
        self.latent_parts = kind.kv_lora_rank, rotated
        self.kv_down = ReplicatedLinear(config, hidden, sum(self.latent_parts), matrices=Matrices(self.latent_parts))
        self.kv_latent_norm = build_norm(config, for_norms, kind.kv_lora_rank)
        self.kv_up = up(kind.kv_lora_rank, plain, kind.v_head_dim)

    def forward(self, x: Tensor, attention_mask: AttentionMask) -> Tensor:
        """`[seq, batch, hidden]` to the same."""
        kind, plain, rope = self.kind, self.kind.qk_nope_head_dim, attention_mask.rope
        query = self.query_up(self.query_latent_norm(self.query_down(x))) if kind.q_lora_rank else self.query(x)
        query = query.unflatten(-1, (-1, plain + kind.qk_rope_head_dim))
        query = torch.cat([query[..., :plain], self._rotated(query[..., plain:], rope)], -1)

        latent, shared_key = self.kv_down(x).split(self.latent_parts, -1)
        # All heads share the rotated part of the key, so each tensor rank has only a share of its gradient.
        shared_key = (all_gather if self.config.sequence_parallel else sum_gradients)(shared_key, self.tensor_group)
        latent, shared_key = self.kv_latent_norm(latent), self._rotated(shared_key[:, :, None], rope)
        if attention_mask.cache is not None:
            latent, shared_key = attention_mask.cache.extend(self, latent, shared_key)
        key, value = self.kv_up(latent).unflatten(-1, (-1, plain + kind.v_head_dim)).tensor_split([plain], -1)
        key = torch.cat([key, shared_key.expand(-1, -1, key.shape[2], -1)], -1)

        query, key, value = (heads_for_sequence(part, self.context_group) for part in (query, key, value))
        return self.output(sequence_for_heads(self.attend(query, key, value, attention_mask), self.context_group))

    def _rotated(self, heads: Tensor, rope: Rope | None) -> Tensor:
        """Of `[seq, batch, heads, size]`. Queries and keys are reordered alike, which no score notices."""
        if self.kind.rope_interleave:
            heads = heads.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return heads if rope is None else rope.apply(heads[:, :, None], is_key=False)[:, :, 0]
