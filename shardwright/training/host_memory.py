"""Room in host memory for a copy of many tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.conf.schema import round_up

_ALIGNMENT = 64  # bytes


def empty_on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Allocate a host tensor like each of `tensors`, in pinned memory if they are on a GPU.

    PyTorch rounds each pinned allocation up to a power of two, which may double it. So the tensors are packed,
    largest first, into a few blocks whose sizes are powers of two.
    """
    sizes = [round_up(max(tensor.nbytes, 1), _ALIGNMENT) for tensor in tensors]
    is_pinned, bytes_left = any(tensor.is_cuda for tensor in tensors), sum(sizes)
    free: list[Tensor] = []  # the unused end of each block
    copies = {}
    for number in sorted(range(len(tensors)), key=lambda number: -sizes[number]):
        tensor, size = tensors[number], sizes[number]
        block = next((block for block, end in enumerate(free) if len(end) >= size), len(free))
        if block == len(free):
            # The largest power of two that the remaining tensors fill, or the smallest that holds this one.
            exponent = max(bytes_left.bit_length() - 1, (size - 1).bit_length())
            free.append(torch.empty(1 << exponent, dtype=torch.uint8, pin_memory=is_pinned))
        copies[number] = free[block][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[block] = free[block][size:]
        bytes_left -= size
    return [copies[number] for number in range(len(tensors))]
