"""Windows, documents and distance biases inside one fused kernel on a GPU: PyTorch's flex attention.

The kernel skips the tiles of scores that are fully masked, and evaluates the mask only in those that are partly masked.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from shardwright.kernels.dropout import DropoutMask, is_kept

TILE = 128
_SMALLEST_HEAD = 16
_DROPPED = 1e4  # Dropout subtracts this from a score. It is finite, since all scores of a row may be dropped.


class Tiles(NamedTuple):
    """An attention mask in the form that flex attention takes."""

    mask: BlockMask
    by_distance: Tensor | None  # `[heads, distances]`, added to the scores


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tiles: Tiles,
    scale: float,
    dropout: DropoutMask | None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attend with flex attention. The tensors are `[batch, heads, seq, size]`.

    The kernel normalises over the keys that it attends to. With dropout or sinks, those have only a share of the whole
    softmax, so the output is multiplied by that share. Dropout takes a second pass, for the sum over all keys.
    """
    value_size = value.shape[-1]
    bias = tiles.by_distance
    query = _padded_heads(query)
    key = _padded_heads(key)
    value = _padded_heads(value)
    options: dict[str, Any] = {"BACKEND": "TRITON"}  # For short sequences it would choose its decoding kernel.
    if bias is not None:
        options["num_stages"] = 2  # With 3, the tiles of the bias overflow an H100's shared memory.
    kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
    probability, row_keys, column_keys = dropout or (0.0, query, key)  # Without dropout, the last two are not read.

    def biased(score: Tensor, sample: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if softcap:
            score = softcap * (score / softcap).tanh()
        return score if bias is None else score + bias[head, (q - k).abs()]

    def dropped(score: Tensor, sample: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        score = biased(score, sample, head, q, k)
        return score.where(is_kept(row_keys[sample, head, q], column_keys[k], probability), score - _DROPPED)

    def run(value: Tensor, score_mod: Callable[..., Tensor], aux: AuxRequest | None) -> Any:
        is_grouped = key.shape[1] < query.shape[1]
        return kernel(
            query, key, value, score_mod, tiles.mask, scale, is_grouped, kernel_options=options, return_aux=aux
        )

    if not dropout and sinks is None:
        return run(value, biased, None)[..., :value_size]
    output, kept_keys = run(value, dropped if dropout else biased, AuxRequest(lse=True))
    total_lse = kept_keys.lse
    if dropout:
        unused_output, all_keys = run(value[..., :_SMALLEST_HEAD], biased, AuxRequest(lse=True))
        # Inductor cannot compile the backward pass of an output that has no use.
        total_lse = all_keys.lse + 0 * unused_output[..., 0]
    if sinks is not None:
        total_lse = total_lse.logaddexp(sinks[:, None].to(total_lse.dtype))
    share = (kept_keys.lse - total_lse).exp() / (1 - probability)
    return (output * share[..., None]).to(output.dtype)[..., :value_size]


def largest_logits(query: Tensor, key: Tensor, tiles: Any, scale: float) -> Tensor:
    """Return the largest logit of each query, as `[batch, heads, seq]`, from a forward pass with narrow values."""
    query = _padded_heads(query)
    key = _padded_heads(key)
    kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
    is_grouped = key.shape[1] < query.shape[1]
    options = {"kernel_options": {"BACKEND": "TRITON"}, "return_aux": AuxRequest(max_scores=True)}
    _, found = kernel(query, key, key[..., :_SMALLEST_HEAD], None, tiles.mask, scale, is_grouped, **options)
    return found.max_scores


def _padded_heads(x: Tensor) -> Tensor:
    """Pad the head size with zeros to the smallest that the kernel takes."""
    return F.pad(x, (0, _SMALLEST_HEAD - x.shape[-1])) if x.shape[-1] < _SMALLEST_HEAD else x


@cache
def _compiled() -> Callable[..., Any]:
    """Compile flex attention by itself, for runs without `train.compile`. Only the compiler makes the fused kernel.

    Unlike a block, it is not compiled for fixed shapes: after eight of those it would fall back to dense scores.
    """
    return torch.compile(flex_attention)


def block_mask(
    length: int, nearest: int, farthest: int, documents: Tensor | None, device: torch.device, query_tile: int = TILE
) -> BlockMask:
    """Build the mask in which a query sees the keys from `nearest` to `farthest` positions before it.

    `documents` has the `[seq, batch]` ids of the tokens' documents, and then a query sees only its own document.
    Nothing here has the size of all scores, and the host does not wait for the device.
    """
    query_starts = torch.arange(0, length, query_tile, device=device)[None, :, None]
    key_starts = torch.arange(0, length, TILE, device=device)
    # These have a value for each tile, as `[1, query tiles, key tiles]`.
    min_distance = query_starts - key_starts - (TILE - 1)
    max_distance = query_starts - key_starts + (query_tile - 1)
    is_unpadded = (query_starts + query_tile <= length) & (key_starts + TILE <= length)
    any_visible = (max_distance >= nearest) & (min_distance <= farthest)
    all_visible = (min_distance >= nearest) & (max_distance <= farthest) & is_unpadded
    ids = None if documents is None else documents.T.contiguous()
    if ids is not None:
        key_ids = _id_range_of_tiles(ids, TILE)
        query_ids = key_ids if query_tile == TILE else _id_range_of_tiles(ids, query_tile)
        first_key, last_key = (bound[:, None] for bound in key_ids)
        first_query, last_query = (bound[:, :, None] for bound in query_ids)
        any_visible = any_visible & (first_query <= last_key) & (last_query >= first_key)
        all_visible = all_visible & (first_query == last_key) & (last_query == first_key)

    def visible(sample: Tensor, _: Tensor, q: Tensor, k: Tensor) -> Tensor:
        is_near = (q - k >= nearest) & (q - k <= farthest)
        return is_near if ids is None else is_near & (ids[sample, q] == ids[sample, k])

    partial_tiles = _counts_and_indices(any_visible & ~all_visible)
    full_tiles = _counts_and_indices(all_visible)
    return BlockMask.from_kv_blocks(*partial_tiles, *full_tiles, (query_tile, TILE), visible, (length, length))


def _id_range_of_tiles(ids: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """Return the smallest and the largest of the `[batch, seq]` document ids in each tile."""
    padded = torch.cat([ids, ids[:, -1:].expand(-1, -ids.shape[1] % tile)], 1)
    return padded.unflatten(1, (-1, tile)).aminmax(dim=2)


def _counts_and_indices(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a boolean `[batch, rows, columns]` to the sparse form that `BlockMask` takes, shared by all heads.

    For each row, that is the number of tiles that are set, and all column indices with those of the set tiles first.
    """
    tiles = tiles[:, None].int()
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int().contiguous()
