"""What each query sees, and from how far. It is worked out once for all layers of a forward pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels import flex
from shardwright.kernels.table import Mask, Target, choose, kernel_options_of, target
from shardwright.models.gauge import Gauge
from shardwright.models.positions import Positions, Rope
from shardwright.models.scope import KeyValueCache
from shardwright.parallel.groups import context_group, own_part
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import Keys


class AttentionMask(NamedTuple):
    """With all else that the layers of a pass share. Here and elsewhere, a padding mask is true at real tokens."""

    kernel: Callable[..., Tensor] | None  # that stands in for attention's definition
    # In the form that the kernel takes: whether it is causal, tiles, or a bias on the `[batch, heads, queries, keys]`
    # scores, in which -inf hides a key.
    mask: bool | flex.Tiles | Tensor | None
    rope: Rope | None = None
    sees_any: Tensor | None = None  # `[batch, 1, queries, 1]`, where some query may see no key
    cache: KeyValueCache | None = None
    padding_mask: Tensor | None = None  # `[seq, batch]`, of this rank's tokens, where MoE layers are not to route some
    of_global_layers: "AttentionMask | None" = None  # where layers alternate, and this is that of the local ones
    gauge: Gauge | None = None
    keys: Keys = None  # of the layer's dropout masks

    def with_keys(self, keys: Keys) -> "AttentionMask":
        return AttentionMask(*self[:-1], keys)  # torch 2.11's compiler cannot trace `_replace`


def mask_of(model: ModelConfig, length: int, is_learning: bool, has_documents: bool) -> Mask:
    """The kind that self-attention needs over that many tokens, without padding or a cache."""
    if is_learning and model.position_embedding_type in ("relative", "kerple"):
        return "learned rule"
    return "rule" if has_documents or model.is_masked(length) else "plain"


def _kernel(at: Target, model: ModelConfig, mask: Mask, dropout: bool) -> Callable[..., Tensor] | None:
    kernel = choose("attention", at, model, mask, dropout)
    return None if kernel is None else kernel.function


def cross_attention_mask(
    config: ModelParallelConfig,
    model: ModelConfig,
    like: Tensor,
    is_training: bool,
    padding_mask: Tensor | None,
    rope: Rope | None = None,
) -> AttentionMask:
    """Every query sees the keys of `padding_mask`, `[keys, batch]`. Attention has the device and dtype of `like`."""
    at, dropout = (
        target(kernel_options_of(config), like.device, like.dtype),
        is_training and model.attention_dropout > 0,
    )
    if padding_mask is None:
        kernel = (
            None if dropout else _kernel(at, model, "plain", dropout)
        )  # flex attention's tiles are for one sequence
        return AttentionMask(kernel, None if kernel is None else False, rope)
    bias, sees_any = _dense(padding_mask.T[:, None], like.dtype, None, may_be_blind=True)
    return AttentionMask(_kernel(at, model, "dense", dropout), bias, rope, sees_any)


def _dense(
    visible: Tensor, dtype: torch.dtype, bias: Tensor | None, may_be_blind: bool
) -> tuple[Tensor, Tensor | None]:
    """An `AttentionMask`'s `mask` and `sees_any`. `visible` is `[batch, queries, keys]` or broadcasts to that."""
    visible, sees_any = visible[:, None].bool(), None
    if may_be_blind:  # such a query attends to all, so that no kernel divides by zero, and its result is dropped
        sees_any = visible.any(-1, keepdim=True)
        visible = visible | ~sees_any
    # Unless the keys are adjacent in memory, SDPA on a GPU falls back to explicit scores in fp32.
    return torch.where(visible, 0.0 if bias is None else bias, -torch.inf).to(dtype).contiguous(), sees_any


def self_attention_mask(
    positions: Positions,
    model: ModelConfig,
    count: int,
    device: torch.device,
    dtype: torch.dtype,
    padding_mask: Tensor | None,
    documents: Tensor | None,
    cache: KeyValueCache | None,
) -> AttentionMask:
    """For `count` tokens after those in `cache`, in the layers that `model` is for.

    `padding_mask` and `documents` are `[all tokens, batch]`.
    """
    config, first = positions.config, cache.length if cache else 0
    keys = torch.arange(first + count, device=device)
    rope = positions.rope(own_part(keys[first:], context_group(config)), 0 if cache else count // 2, model)
    by_distance = positions.bias(len(keys), device)
    is_causal = model.decoder_attn_mask_type == "causal"
    window = min(model.sliding_window or len(keys), len(keys))

    kind = mask_of(model, len(keys), by_distance is not None and by_distance.requires_grad, documents is not None)
    dropout = positions.training and model.attention_dropout > 0
    if padding_mask is not None or (cache is not None and (kind != "plain" or dropout or (first > 0 and count > 1))):
        kind = "dense"
    kernel = _kernel(target(kernel_options_of(config), device, dtype), model, kind, dropout)
    if kernel is flex.attention:
        tiles = flex.block_mask(count, 0 if is_causal else 1 - window, window - 1, documents, device)
        return AttentionMask(kernel, flex.Tiles(tiles, by_distance), rope)
    if kernel is not None and kind == "plain":
        return AttentionMask(kernel, is_causal and count > 1, rope, cache=cache)

    distance = keys[first:, None] - keys
    visible = ((distance >= 0 if is_causal else distance > -window) & (distance < window))[None]
    if padding_mask is not None:
        visible = visible & padding_mask.T[:, first:, None].logical_and(padding_mask.T[:, None])
    if documents is not None:
        visible = visible & (documents.T[:, first:, None] == documents.T[:, None])
    bias = None if by_distance is None else by_distance[:, distance.abs()]
    bias, sees_any = _dense(
        visible, torch.float32 if kernel is None else dtype, bias, may_be_blind=padding_mask is not None
    )
    return AttentionMask(kernel, bias, rope, sees_any, cache)
