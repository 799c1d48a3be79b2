"""FlashAttention 4 for windows and document masks, for `train.kernels=flash4`. It is a backend of flex attention."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from shardwright.errors import UserError, missing_extra
from shardwright.kernels import flex

HEAD_SIZES = (64, 128)


def require(on_gpus: bool) -> None:
    """Raise a `UserError` unless FlashAttention 4 can run here."""
    try:
        version("flash-attn-4")  # FlashAttention 2 has the same module name.
    except PackageNotFoundError:
        raise missing_extra("train.kernels=flash4", "flash4", "flash-attn-4") from None
    if not on_gpus:
        raise UserError("FlashAttention 4 needs a GPU, and none is visible. Set train.kernels=torch.")


def query_tile(gpu: tuple[int, int] | None) -> int:
    """Return the queries in a tile of the block mask. On Blackwell, the kernel works on two usual tiles at once."""
    return 2 * flex.TILE if gpu is not None and gpu[0] >= 10 else flex.TILE


def attention(
    query: Tensor, key: Tensor, value: Tensor, tiles: flex.Tiles, scale: float, dropout: None, sinks: None = None
) -> Tensor:
    """Attend under a block mask. The tensors are `[batch, heads, seq, size]`."""
    assert not dropout and sinks is None and tiles.by_distance is None
    is_grouped = key.shape[1] < query.shape[1]
    kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
    return kernel(query, key, value, None, tiles.mask, scale, is_grouped, kernel_options={"BACKEND": "FLASH"})


@cache
def _compiled() -> Callable[..., Any]:
    """Compile the kernel by itself. This backend takes a mask's window only as a constant, so nothing is dynamic."""
    return torch.compile(flex_attention, dynamic=False)
