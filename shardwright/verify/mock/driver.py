"""Python's side of the mock driver, for use inside a process that has it."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.fx_passes import joint_graph
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_map_only

from shardwright.errors import UserError
from shardwright.plan.operators import OperatorMode, is_collective, tensors_in


class Driver:
    """Gives access to the variables and callbacks of driver.c."""

    def __init__(self) -> None:
        # Without the mock, a model would be built at full size in the host's memory, or on a real GPU.
        if not (torch.cuda.is_available() and torch.cuda.get_device_name().startswith("mock")):
            raise UserError(
                f"the mock driver in {os.environ['TMPDIR']} did not load. Set TMPDIR to a folder that allows programs "
                "to run, and has no space or colon in its path."
            )
        self._library = ctypes.CDLL(os.environ["LD_PRELOAD"])
        self.launches = ctypes.c_long.in_dll(self._library, "mock_launches")
        self.has_memory = ctypes.c_int.in_dll(self._library, "mock_has_memory")
        self.moves_values = ctypes.c_int.in_dll(self._library, "mock_moves_values")

    @contextmanager
    def reporting(self, event: str, callback: Callable[..., None], arguments: int = 0) -> Iterator[None]:
        """Have the driver call `callback` as its `mock_on_EVENT`, with that many handles."""
        slot = ctypes.c_void_p.in_dll(self._library, f"mock_on_{event}")
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(callback)
        slot.value = ctypes.cast(function, ctypes.c_void_p).value
        try:
            yield
        finally:
            slot.value = None


class KernelMode(OperatorMode):
    """A dispatch mode that sees what reaches the device, also in compiled code, subclasses and custom operators."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        is_custom = isinstance(operator, torch._ops.OpOverload) and operator.namespace not in ("aten", "prims")
        if is_custom and not is_collective(operator) and any(tensor.is_cuda for tensor in tensors_in(args, kwargs)):
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **(kwargs or {}))
        return super().__torch_dispatch__(operator, types, args, kwargs)


@contextmanager
def folding_constants_on_the_host() -> Iterator[None]:
    """Have Inductor fold constants on the CPU. It would compute them on the device, where the mock makes them zero."""
    folder = joint_graph.UniformValueConstantFolder

    class OnTheHost(folder):  # type: ignore[valid-type, misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            with _CpuForCuda():
                super().__init__(*args, **kwargs)

        def run(self) -> Any:
            with _CpuForCuda():
                return super().run()

    with patch.object(joint_graph, folder.__name__, OnTheHost):
        yield


class _CpuForCuda(TorchDispatchMode):
    """A dispatch mode that replaces every device argument by the CPU."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return operator(*args, **kwargs)
