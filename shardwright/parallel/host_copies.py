"""Reading a tensor on the host without draining the GPU."""

from collections.abc import Callable

import torch
from torch import Tensor


def copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Start to copy a tensor, and return a function that waits for the copy, but not for the kernels after it."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    is_copied = torch.cuda.current_stream().record_event()

    def wait() -> Tensor:
        is_copied.synchronize()
        return copy

    return wait
