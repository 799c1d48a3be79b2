"""Gradient sums that do not depend on the order of their terms, for `train.deterministic`.

The gradient buffers are then fp64, and each use of a weight adds whole numbers to them, in a fixed unit. Such sums are
exact below 2⁵³, so any order of micro-batches, and any all-reduce, gives the same bits.
"""

import torch
from torch import Tensor

from shardwright.kernels.table import KernelOptions

_UNIT = 2.0**-16  # A 1 in an fp64 buffer stands for a gradient of this size.


def exact_scale(tokens: int) -> float:
    """Return the factor on the summed loss of a step with this many tokens.

    With it, the gradient of the mean loss has a unit of at most 2⁻⁴⁴, and its sum is exact up to a size of 256.
    """
    return 2.0 ** (29 - tokens.bit_length())


def buffer_dtype(kernel_options: KernelOptions) -> torch.dtype:
    """Return the dtype in which a run sums its gradients."""
    return torch.float64 if kernel_options.exact else torch.float32


def addend(buffer: Tensor, grad: Tensor) -> Tensor:
    """Return what to add to `buffer` for a gradient: the gradient itself, or for an fp64 buffer its whole units."""
    return (grad.float() / _UNIT).round_() if buffer.dtype == torch.float64 else grad


def fp32_view(buffer: Tensor) -> Tensor:
    """Return the fp32 tensor in which the optimizer finds the gradient of a flat buffer.

    That is the buffer itself, or the first half of an fp64 buffer's memory, which `finish_exact_sum` fills.
    """
    return buffer.view(torch.float32)[: len(buffer)]


def finish_exact_sum(buffer: Tensor) -> None:
    """Convert a finished fp64 gradient sum to fp32, in place."""
    fp32_view(buffer).copy_(buffer.float().mul_(_UNIT))
