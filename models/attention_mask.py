"""Which keys each query sees, in the form that the chosen attention kernel takes.

A forward pass makes one mask for each kind of layer. A padding mask, here and elsewhere, is true at real tokens.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels import flash4, flex
from shardwright.kernels.table import MaskType, Target, choose, kernel_options_of, target
from shardwright.models.position_bias import PositionBias
from shardwright.parallel.mcore import ModelParallelConfig


class AttentionMask(NamedTuple):
    """A mask, together with the kernel that it was made for."""

    kernel: Callable[..., Tensor] | None
    """The kernel that stands in for attention's definition, or None if the definition runs."""
    mask: bool | flex.Tiles | Tensor | None
    """Whether attention is causal, flex attention's block mask, or a bias on the `[batch, heads, queries, keys]` logits
    in which -inf hides a key."""
    sees_any_key: Tensor | None = None
    """The shape is `[batch, 1, queries, 1]`. It is None if every query is sure to see a key."""


def mask_type(model: ModelConfig, length: int, is_training_bias: bool, has_documents: bool) -> MaskType:
    """Classify the mask of self-attention over `length` tokens for the kernel table, without padding or a cache."""
    if is_training_bias and model.has_learned_attention_bias:
        return "learned rule"
    has_window = (model.sliding_window or length) < length
    if has_documents or model.reset_attention_mask or has_window or model.needs_attention_logits:
        return "rule"
    return "plain"


def _choose_kernel(at: Target, model: ModelConfig, mask: MaskType, has_dropout: bool) -> Callable[..., Tensor] | None:
    kernel = choose("attention", at, model, mask, has_dropout)
    return None if kernel is None else kernel.function


def self_attention_mask(
    position_bias: PositionBias,
    model: ModelConfig,
    positions: Tensor,
    dtype: torch.dtype,
    padding_mask: Tensor | None,
    documents: Tensor | None,
    cached_length: int | None,
) -> AttentionMask:
    """Make the mask of the layers with the keys `model`, for the queries at `positions`.

    `cached_length` is the number of tokens in the cache, or None without one. `padding_mask` and `documents` are
    `[cached + seq, batch]`.
    """
    device = positions.device
    query_length = len(positions)
    cached = cached_length or 0
    key_length = cached + query_length
    is_causal = model.decoder_attn_mask_type == "causal"
    window = min(model.sliding_window or key_length, key_length)
    has_dropout = position_bias.training and model.attention_dropout > 0
    bias = position_bias.by_distance(key_length, device) if model.has_attention_bias else None

    kind = mask_type(model, key_length, bias is not None and bias.requires_grad, documents is not None)
    # With a cache, only the first call and calls with a single token fit SDPA's own causal mask.
    fits_with_cache = kind == "plain" and not has_dropout and (cached == 0 or query_length == 1)
    if padding_mask is not None or (cached_length is not None and not fits_with_cache):
        kind = "dense"
    at = target(kernel_options_of(position_bias.config), device, dtype)
    kernel = _choose_kernel(at, model, kind, has_dropout)
    if kernel in (flex.attention, flash4.attention):
        nearest = 0 if is_causal else 1 - window
        query_tile = flash4.query_tile(at.gpu) if kernel is flash4.attention else flex.TILE
        block_mask = flex.block_mask(query_length, nearest, window - 1, documents, device, query_tile)
        return AttentionMask(kernel, flex.Tiles(block_mask, bias))
    if kernel is not None and kind == "plain":
        return AttentionMask(kernel, is_causal and query_length > 1)

    distance = positions[:, None] - torch.arange(key_length, device=device)
    is_visible = ((distance >= 0 if is_causal else distance > -window) & (distance < window))[None]
    if padding_mask is not None:
        is_visible = is_visible & padding_mask.T[:, cached:, None].logical_and(padding_mask.T[:, None])
    if documents is not None:
        is_visible = is_visible & (documents.T[:, cached:, None] == documents.T[:, None])
    bias = None if bias is None else bias[:, distance.abs()]
    bias_dtype = torch.float32 if kernel is None else dtype
    return _dense_mask(kernel, is_visible, bias_dtype, bias, may_see_nothing=padding_mask is not None)


def cross_attention_mask(
    config: ModelParallelConfig, model: ModelConfig, like: Tensor, is_training: bool, padding_mask: Tensor | None
) -> AttentionMask:
    """Make a mask in which every query sees all real keys of `padding_mask`, which is `[keys, batch]`.

    Attention will run on the device and in the dtype of `like`.
    """
    at = target(kernel_options_of(config), like.device, like.dtype)
    has_dropout = is_training and model.attention_dropout > 0
    if padding_mask is not None:
        kernel = _choose_kernel(at, model, "dense", has_dropout)
        return _dense_mask(kernel, padding_mask.T[:, None], like.dtype, bias=None, may_see_nothing=True)
    # With dropout the table would offer flex attention, whose block masks are for self-attention.
    kernel = None if has_dropout else _choose_kernel(at, model, "plain", has_dropout)
    return AttentionMask(kernel, None if kernel is None else False)


def _dense_mask(
    kernel: Callable[..., Tensor] | None,
    is_visible: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    may_see_nothing: bool,
) -> AttentionMask:
    """Turn `is_visible`, which broadcasts to `[batch, queries, keys]`, into a bias on the logits."""
    is_visible = is_visible[:, None].bool()
    sees_any_key = None
    if may_see_nothing:
        # Such a query attends to all keys, so that no kernel divides by zero. Its result is then set to zero.
        sees_any_key = is_visible.any(-1, keepdim=True)
        is_visible = is_visible | ~sees_any_key
    # Unless the keys are adjacent in memory, SDPA on a GPU falls back to explicit logits in fp32.
    mask = torch.where(is_visible, 0.0 if bias is None else bias, -torch.inf).to(dtype).contiguous()
    return AttentionMask(kernel, mask, sees_any_key)
