"""Softmax attention with grouped queries (GQA). Tensor ranks split its heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels import flex
from shardwright.kernels.dropout import DropoutMask, dropout_mask, fork
from shardwright.kernels.native import repeat_kv
from shardwright.models.attention_mask import AttentionMask
from shardwright.models.compiling import fused_if
from shardwright.models.context import LayerContext
from shardwright.models.norms import Norm, build_norm
from shardwright.parallel.collectives import scatter_heads_gather_sequence, scatter_sequence_gather_heads
from shardwright.parallel.groups import context_group, local_chunk, tensor_group
from shardwright.parallel.layers import ColumnLinear, RowLinear, replicated, split_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices
from shardwright.parallel.randomness import ATTENTION, DropoutSeeds, fork_seeds, slice_number, token_seeds

LARGEST_LOGITS = "largest_logits"  # This names the step statistic that QK-clip reads.


class Attention(nn.Module):
    """The steps from queries, keys and values to the output projection. A subclass computes those three."""

    layer_scaling: Tensor

    def __init__(
        self,
        config: ModelParallelConfig,
        model: ModelConfig,
        number: int,
        value_size: int | None = None,
        scale: float | None = None,
    ) -> None:
        """`value_size` is the size of a head's value, and `scale` multiplies the logits. `model` has their defaults."""
        super().__init__()
        self.config = config
        self.model = model
        self.number = number
        self.head_size = model.head_size
        self.queries_per_group = model.num_attention_heads // model.query_groups
        self.sequence_slice, self.head_slice = self._slices_of_this_rank()
        self.scale = scale or _default_scale(model)
        # This is a tensor, since a number would make each layer compile a graph of its own.
        layer_scaling = number + 1 + model.layer_number_offset if model.apply_query_key_layer_scaling else 1
        self.register_buffer("layer_scaling", torch.tensor(layer_scaling), persistent=False)
        self.softmax = fused_if(model.masked_softmax_fusion, _softmax)

        self.query_norm = self._build_qk_norm(model.num_attention_heads)
        self.key_norm = self._build_qk_norm(model.query_groups)
        self.head_scale = split_rows(config, model.num_attention_heads, init=1) if model.headscale else None
        width = model.num_attention_heads * (value_size or self.head_size)
        self.proj = RowLinear(config, width, model.hidden_size, model.bias)

    def _slices_of_this_rank(self) -> tuple[int, int]:
        """Return which slice of the queries, and which of the heads, this rank attends with.

        In self-attention, context ranks have the whole sequence for a share of their tensor rank's heads.
        """
        return 0, slice_number(tensor_group(self.config), context_group(self.config))

    def _build_qk_norm(self, heads: int) -> nn.Module:
        if self.model.qk_layernorm_across_heads:
            return Norm(self.config, self.model, heads * self.head_size, split_rows, tensor_group(self.config))
        if self.model.qk_layernorm:
            return build_norm(self.config, self.model, self.head_size, partial(replicated, partial_use=True))
        return nn.Identity()

    def build_projection(self, config: ModelParallelConfig, *heads_per_group: int) -> ColumnLinear:
        """Build a fused projection whose rows go group by group. A group has these numbers of heads in turn."""
        model = self.model
        matrices = Matrices(tuple(heads * self.head_size for heads in heads_per_group), model.query_groups)
        rows = matrices.groups * sum(matrices.parts)
        projection = ColumnLinear(config, model.hidden_size, rows, model.has_qkv_bias, matrices=matrices)
        if model.megatron_legacy:
            projection.register_load_state_dict_pre_hook(partial(_regroup_legacy_rows, matrices.parts))
        return projection

    def apply_qk_norm(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Normalise queries and keys of the shape `[seq, batch, ..., size]`."""
        if not self.model.qk_layernorm_across_heads:
            return self.query_norm(query), self.key_norm(key)
        return self.query_norm(query, dims=query.ndim - 2), self.key_norm(key, dims=key.ndim - 2)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: LayerContext, sinks: Tensor | None = None
    ) -> Tensor:
        """Compute self-attention with the layer's mask, position bias and dropout.

        The inputs and the result are `[seq, batch, heads, size]`.
        """
        assert context.attention_mask is not None, "only a mixer that is an AttentionKind gets an attention mask"
        if context.activations is not None:
            context.activations.record_attention(
                _heads_first(query), _heads_first(key), self.scale, self.model.sliding_window, context.documents
            )
        if self.training and self.model.qk_clip:
            context.auxiliary.statistics[LARGEST_LOGITS] = self._largest_logits(query, key, context.attention_mask)
        seeds = fork_seeds(context.dropout_seeds, ATTENTION)
        return self.core_attention(query, key, value, context.attention_mask, seeds, sinks)

    def _largest_logits(self, query: Tensor, key: Tensor, mask: AttentionMask) -> Tensor:
        """Return each head's largest logit between tokens that see each other, with zeros for other ranks' heads."""
        find = flex.largest_logits if isinstance(mask.mask, flex.Tiles) else largest_logits
        by_query = find(_heads_first(query.detach()), _heads_first(key.detach()), mask.mask, self.scale)
        heads = query.shape[2]
        first = self.head_slice * heads
        return F.pad(by_query.amax((0, 2)), (first, self.model.num_attention_heads - first - heads))

    def factors_on_rows(self, by_head: Tensor) -> dict[str, Tensor]:
        """Return the factors on the whole rows of linear layers, by name, that scale each head's logits as given."""
        raise NotImplementedError

    def core_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: AttentionMask,
        dropout_seeds: DropoutSeeds,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Run the kernel that `mask` was made for. The inputs and the result are `[seq, batch, heads, size]`."""
        kernel = mask.kernel or partial(explicit_attention, factor=self.layer_scaling, softmax=self.softmax)
        if self.model.attn_logit_softcapping:
            kernel = partial(kernel, softcap=self.model.attn_logit_softcapping)
        dropout = self._dropout_mask(query, len(key), dropout_seeds)

        def run_kernel(*inputs: Tensor) -> Tensor:
            return kernel(*inputs, mask.mask, self.scale, dropout, sinks)

        inputs = _heads_first(query), _heads_first(key), _heads_first(value)
        if self.model.activations_checkpoint_granularity == "selective" and torch.is_grad_enabled():
            attended = checkpoint(run_kernel, *inputs, use_reentrant=False)
        else:
            attended = run_kernel(*inputs)
        if mask.sees_any_key is not None:
            attended = attended * mask.sees_any_key
        return attended.permute(2, 0, 1, 3)

    def _dropout_mask(self, query: Tensor, key_length: int, seeds: DropoutSeeds) -> DropoutMask | None:
        if not (self.training and self.model.attention_dropout):
            return None
        local_heads = query.shape[2]
        heads = torch.arange(self.head_slice * local_heads, (self.head_slice + 1) * local_heads, device=query.device)
        query_seeds = token_seeds(seeds, query[:, :, 0], self.sequence_slice)
        row_seeds = fork(query_seeds.T[:, None], heads[:, None])  # The shape is `[batch, heads, queries]`.
        return dropout_mask(self.model.attention_dropout, row_seeds.contiguous(), key_length)

    def output(self, attended: Tensor) -> Tensor:
        """Project the heads' results `[seq, batch, heads, size]` to `[seq, batch, hidden]`."""
        if self.head_scale is not None:
            attended = attended * self.head_scale[:, None]
        return self.proj(attended.flatten(2))


class SelfAttention(Attention):
    """Grouped-query self-attention.

    As in Megatron-LM, the rows of `qkv` go group by group: the query heads, the key and the value. A tensor rank has
    whole groups. With an output gate, each query head's rows are followed by those of its gate.
    """

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, number: int) -> None:
        super().__init__(config, model, number)
        self.context_group = context_group(config)
        self.query_parts = 2 if model.attention_output_gate else 1
        self.qkv = self.build_projection(config, self.query_parts * self.queries_per_group, 1, 1)
        self.sinks = split_rows(config, model.num_attention_heads, init=0) if model.attention_sinks else None

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        """Map `[seq, batch, hidden]` to the same shape."""
        return self.output(self.mix(x, context))

    def mix(self, x: Tensor, context: LayerContext) -> Tensor:
        """Do everything before the output projection. The result is `[seq, batch, this rank's heads, size]`."""
        parts = [self.query_parts * self.queries_per_group, 1, 1]
        query, key, value = self.qkv(x).unflatten(-1, (-1, sum(parts), self.head_size)).split(parts, dim=3)
        gate = None
        if self.model.attention_output_gate:
            query, gate = query.unflatten(3, (-1, 2)).unbind(4)
        query, key = self.apply_qk_norm(query, key)
        if context.rope is not None:
            query = context.rope.apply(query, is_key=False)
            key = context.rope.apply(key, is_key=True)
        # In an all-to-all, context ranks trade their slice of the sequence for a share of the heads, and back.
        query = scatter_heads_gather_sequence(query.flatten(2, 3), self.context_group)
        key = scatter_heads_gather_sequence(key.flatten(2, 3), self.context_group)
        value = scatter_heads_gather_sequence(value.flatten(2, 3), self.context_group)
        if context.cache is not None:
            key, value = context.cache.extend(key, value)
        sinks = None if self.sinks is None else local_chunk(self.sinks, self.context_group)
        attended = scatter_sequence_gather_heads(self.attend(query, key, value, context, sinks), self.context_group)
        return attended if gate is None else attended * gate.sigmoid().flatten(2, 3)

    def factors_on_rows(self, by_head: Tensor) -> dict[str, Tensor]:
        # A key that several heads share is left alone, and their queries take the whole factor.
        on_query = by_head if self.queries_per_group > 1 else by_head.sqrt()
        on_key = (by_head / on_query)[:: self.queries_per_group]
        gate_size = (self.query_parts - 1) * self.head_size
        query_rows = rows_by_head((on_query, self.head_size), (torch.ones_like(on_query), gate_size))
        kv_rows = rows_by_head((on_key, self.head_size), (torch.ones_like(on_key), self.head_size))
        return {"qkv": torch.cat([query_rows.view(len(on_key), -1), kv_rows], 1).flatten()}


def rows_by_head(*parts: tuple[Tensor, int]) -> Tensor:
    """Lay out `[heads, rows]` from parts that each have a value for every head, and a number of rows."""
    return torch.cat([values[:, None].expand(-1, rows) for values, rows in parts], 1)


def largest_logits(query: Tensor, key: Tensor, bias: Any, scale: float) -> Tensor:
    """Return the largest logit of each query, as `[batch, heads, seq]`. Of `bias`, only the hidden keys count."""
    logits = (query * scale) @ repeat_kv(key, query).mT
    return logits.masked_fill(bias == -torch.inf, -torch.inf).amax(3).float()


def _default_scale(model: ModelConfig) -> float:
    if not model.normalize_attention_scores:
        return 1.0
    return (model.query_pre_attn_scalar or model.head_size) ** -0.5


def _heads_first(x: Tensor) -> Tensor:
    """View `[seq, batch, heads, size]` as `[batch, heads, seq, size]`, which is what kernels take."""
    return x.permute(1, 2, 0, 3)


def _softmax(
    logits: Tensor, factor: Tensor | int, bias: Tensor | None, sinks: Tensor | None, softcap: float | None
) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32)) * factor
    if softcap:
        wide = softcap * (wide / softcap).tanh()
    if bias is not None:
        wide = wide + bias
    if sinks is not None:
        wide = torch.cat([wide, sinks.to(wide.dtype)[:, None, None].expand(*wide.shape[:3], 1)], -1)
    return wide.softmax(-1)[..., : logits.shape[-1]].to(logits.dtype)


def explicit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    dropout: DropoutMask | None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    factor: Tensor | int = 1,
    softmax: Callable[..., Tensor] = _softmax,
) -> Tensor:
    """Compute attention by its definition. The first three inputs and the result are `[batch, heads, seq, size]`.

    `bias` is added to the logits, and hides a key with -inf. `sinks` has one more logit for each head, which takes part
    in the softmax and has no value. To avoid overflow, the logits are `factor` times too small until they are in fp32.
    """
    logits = (query * (scale / factor)) @ repeat_kv(key, query).transpose(2, 3)
    probabilities = softmax(logits, factor, bias, sinks, softcap)
    if dropout:
        probabilities = dropout.apply(probabilities)
    return probabilities @ repeat_kv(value, query)


def _regroup_legacy_rows(sizes: tuple[int, ...], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    """Reorder a state dict's rows from all queries, all keys and all values to one group after another."""
    for name in {f"{prefix}weight", f"{prefix}bias"} & state.keys():
        groups = len(state[name]) // sum(sizes)
        parts = state[name].split([groups * size for size in sizes])
        state[name] = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)
