"""The short causal convolution in front of linear attention. The compiler fuses it with what follows."""

import torch
import torch.nn.functional as F
from torch import Tensor


def short_convolution(x: Tensor, weight: Tensor, starts: Tensor, history: Tensor | None) -> Tensor:
    """Convolve each channel of `[seq, batch, heads, size]` with its own taps, without crossing the start of a document.

    `weight` is `[heads, size, taps]`, and its last tap is for the token itself. `starts` is `[seq, batch or 1]`.
    `history` has the `taps - 1` inputs before the first token, or is None if that token starts a document.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    seen = _inputs_of_each_tap(x, weight.shape[-1], starts, history)
    first, *others = (inputs * tap for inputs, tap in zip(seen, weight.to(wide).unbind(-1), strict=True))
    return sum(others, first).to(x.dtype)


def history_after(x: Tensor, taps: int, starts: Tensor, history: Tensor | None) -> Tensor:
    """Return the `history` for the tokens that follow `x`."""
    return torch.stack([inputs[-1] for inputs in _inputs_of_each_tap(x, taps, starts, history)])[1:]


def _inputs_of_each_tap(x: Tensor, taps: int, starts: Tensor, history: Tensor | None) -> list[Tensor]:
    """Return `x` delayed by `taps - 1` tokens down to none, with zeros for the tokens of earlier documents."""
    length = len(x)
    # Two tokens are in one document if no document has started between them.
    documents = F.pad(starts, (0, 0, taps - 1, 0)).cumsum(0)[:, :, None, None]
    inputs = []
    for tap in range(taps - 1):
        # The tokens that roll around are masked. The compiler would save a padded copy for the backward pass.
        delayed = x.roll(taps - 1 - tap, 0) if history is None else torch.cat([history[tap:], x])[:length]
        inputs.append(delayed.where(documents[tap : tap + length] == documents[taps - 1 :], 0))
    return [*inputs, x]
