"""Self- and cross-attention with grouped queries, their heads split over tensor ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.dropout import DropoutMask, dropout_mask, fork
from shardwright.kernels.native import for_each_query
from shardwright.models.attention_mask import AttentionMask
from shardwright.models.compiling import fused_if
from shardwright.models.norms import Norm, build_norm
from shardwright.parallel.collectives import heads_for_sequence, sequence_for_heads
from shardwright.parallel.groups import changed, context_group, own_part, rank_in, tensor_group
from shardwright.parallel.layers import ColumnLinear, RowLinear, replicated, split_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices
from shardwright.parallel.randomness import Keys, keys_of_rows, part_in


class Attention(nn.Module):
    """From queries, keys and values to the output. A subclass makes those three."""

    shares_out_heads = True  # among context ranks, which otherwise have slices of the queries
    layer_scaling: Tensor

    def __init__(
        self,
        config: ModelParallelConfig,
        model: ModelConfig,
        number: int,
        value_size: int | None = None,
        scale: float | None = None,
    ) -> None:
        """The size of a head's values, and the factor on its scores, are by default those of `model`."""
        super().__init__()
        self.config, self.model, self.number, self.head_size = config, model, number, model.head_size
        tensor, context = tensor_group(config), context_group(config)
        self.parts = (0, part_in(tensor, context)) if self.shares_out_heads else (rank_in(context), rank_in(tensor))
        self.queries_per_group = model.num_attention_heads // model.query_groups
        usual = (model.query_pre_attn_scalar or self.head_size) ** -0.5 if model.normalize_attention_scores else 1.0
        self.scale = scale or usual
        # A tensor, since a number would have each layer compile a graph of its own.
        layer_scaling = number + 1 + model.layer_number_offset if model.apply_query_key_layer_scaling else 1
        self.register_buffer("layer_scaling", torch.tensor(layer_scaling), persistent=False)
        self.softmax = fused_if(model.masked_softmax_fusion, _softmax)
        self.query_norm, self.key_norm = map(self._heads_norm, (model.num_attention_heads, model.query_groups))
        self.head_scale = split_rows(config, model.num_attention_heads, init=1) if model.headscale else None
        width = model.num_attention_heads * (value_size or self.head_size)
        self.proj = RowLinear(config, width, model.hidden_size, model.bias)

    def _heads_norm(self, heads: int) -> nn.Module:
        config, model = self.config, self.model
        if model.qk_layernorm_across_heads:
            return Norm(config, model, heads * self.head_size, split_rows, tensor_group(config))
        shared = partial(replicated, partial_use=True)
        return build_norm(config, model, self.head_size, shared) if model.qk_layernorm else nn.Identity()

    def normalised(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Both are `[seq, batch, ..., size]`."""
        if not self.model.qk_layernorm_across_heads:
            return self.query_norm(query), self.key_norm(key)
        return self.query_norm(query.flatten(2)).view(query.shape), self.key_norm(key.flatten(2)).view(key.shape)

    def heads_linear(self, config: ModelParallelConfig, *per_group: int) -> ColumnLinear:
        """A linear layer whose rows go group by group, each with that many heads of each kind."""
        model = self.model
        matrices = Matrices(tuple(heads * self.head_size for heads in per_group), model.query_groups)
        rows = matrices.groups * sum(matrices.parts)
        layer = ColumnLinear(config, model.hidden_size, rows, model.has_qkv_bias, matrices=matrices)
        if model.megatron_legacy:
            layer.register_load_state_dict_pre_hook(partial(_regroup_legacy_rows, matrices.parts))
        return layer

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: AttentionMask, sinks: Tensor | None = None
    ) -> Tensor:
        """All are `[seq, batch, heads, size]`, as is the result."""
        kernel = attention_mask.kernel or partial(explicit_attention, factor=self.layer_scaling, softmax=self.softmax)
        dropout = self._dropout_mask(query, len(key), attention_mask.keys)

        def core(*heads: Tensor) -> Tensor:
            return kernel(*heads, attention_mask.mask, self.scale, dropout, sinks)

        is_recomputed = self.model.activations_checkpoint_granularity == "selective" and torch.is_grad_enabled()
        heads = [part.permute(1, 2, 0, 3) for part in (query, key, value)]
        if attention_mask.gauge is not None:
            attention_mask.gauge.note_attention(self.number, self.model, heads[0], heads[1], self.scale)
        mixed = checkpoint(core, *heads, use_reentrant=False) if is_recomputed else core(*heads)
        return (mixed if attention_mask.sees_any is None else mixed * attention_mask.sees_any).permute(2, 0, 1, 3)

    def _dropout_mask(self, query: Tensor, length: int, keys: Keys) -> DropoutMask | None:
        if not (self.training and self.model.attention_dropout):
            return None
        (sequence_part, head_part), count = self.parts, query.shape[2]
        heads = torch.arange(head_part * count, (head_part + 1) * count, device=query.device)
        rows = fork(keys_of_rows(keys, query[:, :, 0], sequence_part).T[:, None], heads[:, None])
        return dropout_mask(self.model.attention_dropout, rows.contiguous(), length)

    def output(self, mixed: Tensor) -> Tensor:
        return self.proj((mixed if self.head_scale is None else mixed * self.head_scale[:, None]).flatten(2))


def _softmax(scores: Tensor, factor: Tensor | int, bias: Tensor | None, sinks: Tensor | None) -> Tensor:
    exact = scores.to(torch.promote_types(scores.dtype, torch.float32)) * factor
    exact = exact if bias is None else exact + bias
    if sinks is not None:
        exact = torch.cat([exact, sinks.to(exact.dtype)[:, None, None].expand(*exact.shape[:3], 1)], -1)
    return exact.softmax(-1)[..., : scores.shape[-1]].to(scores.dtype)


def explicit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    dropout: DropoutMask | None,
    sinks: Tensor | None = None,
    factor: Tensor | int = 1,
    softmax: Callable[..., Tensor] = _softmax,
) -> Tensor:
    """Attention's definition. The first three and the result are `[batch, heads, seq, size]`.

    `bias` is added to the scores, and hides a key with -inf. `sinks` has a further score for each head, which takes
    part in the softmax and has no value. Against overflow, scores are `factor` times too small until they are in fp32.
    """
    scores = (query * (scale / factor)) @ for_each_query(key, query).transpose(2, 3)
    weights = softmax(scores, factor, bias, sinks)
    return (dropout.apply(weights) if dropout else weights) @ for_each_query(value, query)


def _regroup_legacy_rows(sizes: tuple[int, ...], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    """From all queries, then all keys, then all values, to one group after another."""
    for key in {f"{prefix}weight", f"{prefix}bias"} & state.keys():
        groups = len(state[key]) // sum(sizes)
        parts = state[key].split([groups * size for size in sizes])
        state[key] = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


class SelfAttention(Attention):
    """The rows of `qkv` go group by group: its query heads, its key, its value. A rank has whole groups."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, number: int) -> None:
        super().__init__(config, model, number)
        self.qkv, self.context_group = self.heads_linear(config, self.queries_per_group, 1, 1), context_group(config)
        self.sinks = split_rows(config, model.num_attention_heads, init=0) if model.attention_sinks else None

    def forward(self, x: Tensor, attention_mask: AttentionMask) -> Tensor:
        """`[seq, batch, hidden]` to the same."""
        return self.output(self.mix(x, attention_mask))

    def mix(self, x: Tensor, attention_mask: AttentionMask) -> Tensor:
        """What this tensor rank's heads read, `[seq, batch, heads, size]`."""
        fused = self.qkv(x).unflatten(-1, (-1, self.queries_per_group + 2, self.head_size))
        query, key, value = fused.split([self.queries_per_group, 1, 1], dim=3)
        query, key = self.normalised(query, key)
        if attention_mask.rope is not None:
            query, key = attention_mask.rope.apply(query, is_key=False), attention_mask.rope.apply(key, is_key=True)
        # Context ranks trade their slice of the sequence for a share of the heads, and back.
        query, key, value = (heads_for_sequence(part.flatten(2, 3), self.context_group) for part in (query, key, value))
        if attention_mask.cache is not None:
            key, value = attention_mask.cache.extend(self, key, value)
        sinks = None if self.sinks is None else own_part(self.sinks, self.context_group)
        return sequence_for_heads(self.attend(query, key, value, attention_mask, sinks), self.context_group)


class CrossAttention(Attention):
    """Keys and values come from a context that every rank has whole. The rows of `kv` go group by group."""

    shares_out_heads = False
    splits_context = False  # with sequence parallelism, as it does the input

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, number: int) -> None:
        super().__init__(config, model, number)
        self.query = self.heads_linear(config, self.queries_per_group)
        self.kv = self.heads_linear(config if self.splits_context else changed(config, sequence_parallel=False), 1, 1)

    def forward(self, x: Tensor, context: Tensor, attention_mask: AttentionMask) -> Tensor:
        """`[seq, batch, hidden]` and `[context, batch, hidden]` to the shape of the first."""
        return self.output(self.attend(*self.heads(x, context), attention_mask))

    def heads(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values of whole sequences, each `[length, batch, heads, size]`."""
        query = self.query(x).unflatten(-1, (-1, self.head_size))
        key, value = self.kv(context).unflatten(-1, (-1, 2, self.head_size)).unbind(3)
        return *self.normalised(query, key), value
