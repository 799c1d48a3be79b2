"""The short causal convolution in front of linear attention. The compiler makes one kernel of it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def short_convolution(x: Tensor, weight: Tensor, starts: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor]:
    """Convolve each channel of `[seq, batch, heads, size]` with its own taps, without crossing the start of a document.

    `weight` is `[heads, size, taps]`, and its last tap is for the token itself. `starts` is `[seq, batch or 1]`.
    `history` has the `taps - 1` inputs before the first token, or is None for zeros. Return the result in at least
    fp32, and the history for the next call.
    """
    length = len(x)
    taps = weight.shape[-1]
    padded = F.pad(x, (0, 0, 0, 0, 0, 0, taps - 1, 0)) if history is None else torch.cat([history, x])
    padded_starts = F.pad(starts, (0, 0, taps - 1, 0))[:, :, None, None]
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))

    result = x * weight[..., -1]
    last_inputs = [x[-1]]
    is_cut_off = torch.zeros_like(padded_starts[:length])
    for tap in reversed(range(taps - 1)):
        is_cut_off = is_cut_off | padded_starts[tap + 1 : tap + 1 + length]
        earlier = padded[tap : tap + length].masked_fill(is_cut_off, 0)
        result = result + earlier * weight[..., tap]
        last_inputs.insert(0, earlier[-1])
    return result, torch.stack(last_inputs)[1:]
