"""Windows, documents and distance biases inside one fused kernel on a GPU: PyTorch's flex attention.

It passes over the tiles of scores that are hidden whole, and asks `visible` only in those that are hidden in part.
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
_DROPPED = 1e4  # taken from a score. It is finite, since all of a row's may be dropped


class Tiles(NamedTuple):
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
) -> Tensor:
    """With dropout or sinks, the keys that it mixes have only a share of the softmax, and its result gets that factor.

    Dropout takes a second pass, for the sum over all keys.
    """
    size, bias = value.shape[-1], tiles.by_distance
    query, key, value = (
        F.pad(part, (0, _SMALLEST_HEAD - part.shape[-1])) if part.shape[-1] < _SMALLEST_HEAD else part
        for part in (query, key, value)
    )
    options: dict[str, Any] = {"BACKEND": "TRITON"}  # for short sequences it would choose its kernel for decoding
    if bias is not None:
        options["num_stages"] = 2  # with 3, its tiles of the bias overflow an H100's shared memory
    kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
    probability, rows, columns = dropout or (0.0, query, key)  # the last two are then not read

    def biased(score: Tensor, sample: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score if bias is None else score + bias[head, (q - k).abs()]

    def dropped(score: Tensor, sample: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        score = biased(score, sample, head, q, k)
        return score.where(is_kept(rows[sample, head, q], columns[k], probability), score - _DROPPED)

    def run(value: Tensor, modify: Callable[..., Tensor], sums: AuxRequest | None) -> Any:
        is_grouped = key.shape[1] < query.shape[1]
        return kernel(query, key, value, modify, tiles.mask, scale, is_grouped, kernel_options=options, return_aux=sums)

    if not dropout and sinks is None:
        return run(value, biased, None)[..., :size]
    mixed, of_mixed = run(value, dropped if dropout else biased, AuxRequest(lse=True))
    total = of_mixed.lse
    if dropout:
        unused, of_all = run(value[..., :_SMALLEST_HEAD], biased, AuxRequest(lse=True))
        total = of_all.lse + 0 * unused[..., 0]  # Inductor cannot compile the backward pass of a result without a use
    total = total if sinks is None else total.logaddexp(sinks[:, None].to(total.dtype))
    share = (of_mixed.lse - total).exp() / (1 - probability)
    return (mixed * share[..., None]).to(mixed.dtype)[..., :size]


@cache
def _compiled() -> Callable[..., Any]:
    """Also without `train.compile`: only the compiler makes the kernel.

    Not for fixed shapes, as blocks are: after eight of those it would fall back to dense scores.
    """
    return torch.compile(flex_attention)


def block_mask(length: int, nearest: int, farthest: int, documents: Tensor | None, device: torch.device) -> BlockMask:
    """A query sees the keys from `nearest` to `farthest` places before it, in its own of `documents` `[seq, batch]`.

    Nothing here has the size of all scores, and the host does not wait for the device.
    """
    starts = torch.arange(0, length, TILE, device=device)
    least, most = (starts[None, :, None] - starts + sign * (TILE - 1) for sign in (-1, 1))  # distances in a tile
    is_whole = starts + TILE <= length
    some = (most >= nearest) & (least <= farthest)
    full = (least >= nearest) & (most <= farthest) & is_whole[:, None] & is_whole
    ids = None if documents is None else documents.T.contiguous()
    if ids is not None:
        padded = torch.cat([ids, ids[:, -1:].expand(-1, -length % TILE)], 1)
        first, last = padded.unflatten(1, (-1, TILE)).aminmax(dim=2)
        some = some & (first[:, :, None] <= last[:, None]) & (last[:, :, None] >= first[:, None])
        full = full & (first[:, :, None] == last[:, None]) & (last[:, :, None] == first[:, None])

    def visible(sample: Tensor, _: Tensor, q: Tensor, k: Tensor) -> Tensor:
        is_near = (q - k >= nearest) & (q - k <= farthest)
        return is_near if ids is None else is_near & (ids[sample, q] == ids[sample, k])

    return BlockMask.from_kv_blocks(*_listed(some & ~full), *_listed(full), TILE, visible, (length, length))


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `[batch, rows, columns]`, how many tiles are set, and their columns first. All heads share it."""
    tiles = tiles[:, None].int()
    return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int().contiguous()
