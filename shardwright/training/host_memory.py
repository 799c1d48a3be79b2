"""Allocating host memory for a copy of many tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.conf.schema import round_up

_ALIGNMENT = 64  # This is in bytes.


def empty_on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Allocate a host tensor like each of `tensors`, in pinned memory if they are on a GPU.

    PyTorch rounds each pinned allocation up to a power of two, which may double it. So the tensors are packed,
    largest first, into a few blocks whose sizes are powers of two.
    """
    sizes = [round_up(max(tensor.nbytes, 1), _ALIGNMENT) for tensor in tensors]
    is_pinned = any(tensor.is_cuda for tensor in tensors)
    bytes_left = sum(sizes)
    unused_ends: list[Tensor] = []  # Each block has one unused end.
    copies = {}
    for index in sorted(range(len(tensors)), key=lambda index: -sizes[index]):
        tensor = tensors[index]
        size = sizes[index]
        block = next((block for block, end in enumerate(unused_ends) if len(end) >= size), None)
        if block is None:
            # Take the largest power of two that the remaining tensors fill, or the smallest that holds this one.
            exponent = max(bytes_left.bit_length() - 1, (size - 1).bit_length())
            block = len(unused_ends)
            unused_ends.append(torch.empty(1 << exponent, dtype=torch.uint8, pin_memory=is_pinned))
        copies[index] = unused_ends[block][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        unused_ends[block] = unused_ends[block][size:]
        bytes_left -= size
    return [copies[index] for index in range(len(tensors))]
