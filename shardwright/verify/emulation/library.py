"""Giving values to the kernels of PyTorch, cuBLAS and cuDNN, and to collectives, on the mock GPU."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed._functional_collectives
from torch import Tensor
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from shardwright.plan.operators import is_collective, name_of, tensors_in
from shardwright.verify.emulation.cpu_forms import NotEmulated, compute
from shardwright.verify.emulation.memory import on_host
from shardwright.verify.mock.driver import Driver, KernelMode
from shardwright.verify.mock.failures import place_in

_DEPENDS_ON_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class LibraryKernels(KernelMode):
    """A dispatch mode that gives operators their values on the mock GPU, by running each of them twice.

    CUDA's own code goes first, without touching any value: it checks the arguments, and lays out the results. Then the
    CPU form fills those.
    """

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver
        self._bypassing: list[str] = []  # the places of kernels that were launched past PyTorch's dispatcher

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Compute the values of all operators in this context. It is an error if a kernel bypasses them."""
        self._driver.has_memory.value = True
        self._driver.moves_values.value = True
        try:
            with self._driver.reporting("kernel", self._note_kernel), self:
                yield
        finally:
            if self._bypassing:  # This is then also the cause of any other failure.
                raise NotEmulated(f"a kernel that is launched outside PyTorch's operators, at {self._bypassing[0]}")

    def _note_kernel(self) -> None:
        # The compiler launches kernels of its own, to time them.
        if self._driver.moves_values.value and CompileContext.try_get() is None:
            self._bypassing.append(place_in(traceback.extract_stack()))

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_collective(operator):
            return self._collective(operator, args, kwargs)
        if _DEPENDS_ON_VALUES & set(operator.tags) and any(tensor.is_cuda for tensor in tensors_in(args, kwargs)):
            # CUDA's code could not lay out these results without the values.
            return _on_device(compute(operator, *tree_map(on_host, (args, kwargs))))
        launches = self._driver.launches.value
        self._driver.moves_values.value = False
        try:
            result = operator(*args, **kwargs)
        finally:
            self._driver.moves_values.value = True
        if self._driver.launches.value > launches:
            computed = compute(operator, *tree_map(on_host, (args, kwargs | _without_pinning(kwargs))))
            inputs = {id(tensor) for tensor in tensors_in(args, kwargs)}
            for target, values in zip(tree_leaves(result), tree_leaves(computed), strict=False):
                if isinstance(target, Tensor) and id(target) not in inputs and values is not None:
                    on_host(target).copy_(values.reshape(target.shape))
        return result

    def _collective(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Have gloo work on the same memory. A functional collective is waited for at once."""
        if name_of(operator).startswith(("wait_", "_wrap_")):
            return args[0]
        result = operator(*tree_map(on_host, args), **tree_map(on_host, kwargs))
        if operator.namespace == "c10d":  # Its callers read only the handle to wait on.
            return result
        tree_map_only(Tensor, torch.ops._c10d_functional.wait_tensor, result)
        return kwargs.get("out", args[0]) if operator._schema.is_mutable else _on_device(result)


def _without_pinning(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: False for key in ("pin_memory", "non_blocking") if key in kwargs}


def _on_device(values: Any) -> Any:
    """Copy the CPU tensors in `values` to the mock GPU."""

    def moved(tensor: Tensor) -> Tensor:
        target = torch.empty_like(tensor, device="cuda")
        on_host(target).copy_(tensor)
        return target

    return tree_map_only(Tensor, moved, values)
