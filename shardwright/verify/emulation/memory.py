"""The mock GPU's memory as the host sees it."""

import ctypes
from typing import Any

import torch
from torch import Tensor


def on_host(value: Any) -> Any:
    """Turn a CUDA tensor into a CPU tensor on the same memory, and a CUDA device into the CPU."""
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == "cuda" else value
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not storage.nbytes():  # FSDP hands a compiled graph such tensors, which it must not read.
        return torch.empty(0 if value.numel() else value.shape, dtype=value.dtype, device="cpu")
    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage  # An asynchronous collective may outlive the tensor.
    host_storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=value.dtype, device="cpu")
    return tensor.set_(host_storage, value.storage_offset(), value.shape, value.stride())
