"""What megatron-core needs to train without CUDA.

Its modules get a stand-in for the name `torch`, in which "cuda" means the CPU. PyTorch itself is never
patched, so other code in the process, and the compiler, see it as it is.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch

from shardwright.parallel.mcore import mark

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange")


class _StandIn(ModuleType):
    def __init__(self, real: ModuleType, **replacements: Any) -> None:
        super().__init__(real.__name__)
        mark(self, **replacements, __getattr__=partial(getattr, real))


class _Stream:
    """A CUDA stream where all work is done when its call returns."""

    def wait_stream(self, other: object) -> None: ...

    def synchronize(self) -> None: ...


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def run_megatron_on_cpu() -> None:
    """Give the stand-in to every megatron-core module that has been imported."""
    cuda = _StandIn(
        torch.cuda,
        current_device=lambda: "cpu",
        Stream=_Stream,
        stream=nullcontext,
        current_stream=_Stream,
        is_current_stream_capturing=lambda: False,
        synchronize=torch.cpu.synchronize,
    )
    stand_in = _StandIn(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})
    for name in list(sys.modules):  # a forked rank copies the memory of each module that it touches
        if name.startswith("megatron.core") and getattr(sys.modules[name], "torch", None) is torch:
            mark(sys.modules[name], torch=stand_in)
