"""What the planner's trace and the rehearsal share. Both run a rank's real code on tensors that hold no values."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.testing._internal.distributed.fake_pg  # registers the backend "fake", whose collectives send nothing
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwright.parallel import dispatch

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm")


class OperatorMode(TorchDispatchMode):
    """Sees PyTorch's operators, also those inside our own."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "shardwright":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if _is_composite(operator):
            with self:  # such as `matmul`, which inside an operator arrives whole
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self.run(operator, args, kwargs)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@cache
def _is_composite(operator: Any) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CUDA)


def name_of(operator: Any) -> str:
    """Without its namespace, its overload, or the mark of working in place."""
    return operator.__name__.partition(".")[0].removesuffix("_")


def is_collective(operator: Any) -> bool:
    return "c10d" in operator.namespace


def is_matmul(operator: Any) -> bool:
    """Attention counts as one."""
    return name_of(operator) in _MATMULS or "attention" in name_of(operator)


def arguments_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of a call's arguments by name, with the defaults."""
    declared = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def tensors_in(*values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


@contextmanager
def evenly_loaded_experts() -> Iterator[None]:
    """Without values, every count of rows is zero. This has each expert rank get its share."""
    real = dispatch.sizes_on_host

    def even(leaving: Tensor, arriving: Tensor, most: int) -> tuple[list[int], list[int]]:
        ranks = len(real(leaving, arriving, most)[0])
        shares = [(most + rank) // ranks for rank in range(ranks)]
        return shares, shares

    with patch.object(dispatch, "sizes_on_host", even):
        yield
