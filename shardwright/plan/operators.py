"""What the planner's trace and the rehearsal share. Both run a rank's real code on tensors that hold no values."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend "fake", whose collectives send nothing
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwright.models.ffn.moe.dispatch import AllToAllDispatcher
from shardwright.models.ffn.moe.loads import Loads, even_loads

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm")


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that passes every PyTorch operator to `run`, also those inside our custom operators."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "shardwright":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if _is_composite(operator):
            # Inside a custom operator, one such as `matmul` arrives before PyTorch has decomposed it.
            with self:
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self.run(operator, args, kwargs)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Carry out an operator, and return its result."""
        raise NotImplementedError


@cache
def _is_composite(operator: Any) -> bool:
    """Tell whether an operator has no kernel of its own on a GPU, and only calls others."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CUDA)


def name_of(operator: Any) -> str:
    """Return an operator's name without its namespace, its overload, or the underscore for working in place."""
    return operator.__name__.partition(".")[0].removesuffix("_")


def is_collective(operator: Any) -> bool:
    return "c10d" in operator.namespace


def is_matmul(operator: Any) -> bool:
    """Tell whether an operator is a matmul. Fused attention counts as one."""
    return name_of(operator) in _MATMULS or "attention" in name_of(operator)


def arguments_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of a call's arguments by name, with the defaults."""
    declared = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def tensors_in(*values: Any) -> list[Tensor]:
    """Return the tensors in any nesting of lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@contextmanager
def fake_default_group(world_size: int) -> Iterator[None]:
    """Make this process rank 0 of a default process group whose collectives send nothing."""
    with patch.object(sys, "excepthook", sys.excepthook):  # PyTorch would wrap the hook once more each time.
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def evenly_loaded_experts() -> Iterator[None]:
    """Have every expert rank get an equal share of the tokens. Without values, all their counts would be zero."""
    loads_on_host = AllToAllDispatcher.loads_on_host

    def even(dispatcher: AllToAllDispatcher, wait_for_counts: Callable[[], Tensor], tokens: int) -> Loads:
        loads_on_host(dispatcher, wait_for_counts, tokens)
        return even_loads(dispatcher.model, dispatcher.ranks, tokens)

    with patch.object(AllToAllDispatcher, "loads_on_host", even):
        yield
