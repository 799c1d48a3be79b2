"""What megatron-core needs to train without CUDA.

Its modules get a stand-in for the name `torch`, in which "cuda" means the CPU. PyTorch itself is never
patched, so other code in the process, and the compiler, see it as it is.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from shardwright.parallel.mcore import param_and_grad_buffer

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange")


class _StandIn(ModuleType):
    """A module that has the given attributes, and takes all others from the module `real`."""

    def __init__(self, real: ModuleType, **replacements: Any) -> None:
        super().__init__(real.__name__)
        attributes = {"__getattr__": partial(getattr, real), **replacements}
        for name, value in attributes.items():
            setattr(self, name, value)


class _Stream:
    """A stand-in for a CUDA stream. On a CPU all work is done when its call returns, so nothing has to wait."""

    def wait_stream(self, stream: object) -> None: ...

    def synchronize(self) -> None: ...


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a function that creates a tensor, so that it takes `device="cuda"` for the CPU."""

    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _torch_without_cuda(device: str) -> ModuleType:
    """Return a stand-in for `torch` whose current CUDA device is `device`."""
    cuda = _StandIn(
        torch.cuda,
        current_device=lambda: device,
        Stream=_Stream,
        stream=nullcontext,
        current_stream=_Stream,
        is_current_stream_capturing=lambda: False,
        synchronize=torch.cpu.synchronize,
    )
    return _StandIn(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})


def run_megatron_on_cpu() -> None:
    """Give the stand-in to every megatron-core module that has been imported."""
    stand_in = _torch_without_cuda("cpu")
    # Only the names are listed, because a forked rank copies the memory of every module that it touches.
    for name in list(sys.modules):
        if name.startswith("megatron.core") and getattr(sys.modules[name], "torch", None) is torch:
            sys.modules[name].torch = stand_in  # type: ignore[attr-defined]


def megatron_buffers_on_meta() -> AbstractContextManager[object]:
    """Return a context in which megatron-core's DDP puts its flat buffers on the meta device, for the planner."""
    return patch.object(param_and_grad_buffer, "torch", _torch_without_cuda("meta"))
