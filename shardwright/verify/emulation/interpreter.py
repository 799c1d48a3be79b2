"""Inductor's Triton kernels in Triton's interpreter, which `TRITON_INTERPRET=1` must have turned on.

The interpreter is a debugging aid, and differs from a GPU in ways that this module corrects:

- It truncates to bf16, and computes bf16 arithmetic on the raw bits.
- Its rounding to fp8 loses the carry out of the mantissa, which halves some values.
- It lacks libdevice, and its loop variables are plain numbers.
- It takes a Python call for each element of a reduction, and for each small block.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK, HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, InterpreterError, ReduceOps, TensorHandle

from shardwright.verify.emulation.cpu_forms import NotEmulated
from shardwright.verify.emulation.memory import on_host

# The formats that NumPy lacks, which the interpreter keeps as unsigned integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
# libdevice's functions that PyTorch has under the same name, and under another.
_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot "
    "isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "nearbyint": torch.round,
    "mul_rn": torch.mul,
    "rcp_rn": torch.reciprocal,
    "fast_tanhf": torch.tanh,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
}
# Kernels of these kinds give the same results for any block size.
_ANY_BLOCK = (HeuristicType.POINTWISE, HeuristicType.REDUCTION, HeuristicType.PERSISTENT_REDUCTION)
_LARGEST_BLOCK = 1 << 17  # elements


@contextmanager
def interpreting() -> Iterator[None]:
    """Apply the corrections to Triton's interpreter. The process can compile no Triton kernel afterwards."""
    libdevice = triton_helpers.libdevice
    options = interpreter.interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x3")  # It computes all of them in fp32.
    replacements: list[tuple[object, str, object]] = [
        (interpreter.interpreter_builder, "options", replace(options, allowed_dot_input_precisions=precisions)),
        (interpreter.interpreter_builder, "__class__", _Builder),
        (interpreter, "GridExecutor", _Executor),
        (interpreter, "ReduceOps", _Reduction),
        (CachingAutotuner, "run", _with_large_blocks(CachingAutotuner.run)),
        *((libdevice, name, _from_pytorch(name)) for name, _ in inspect.getmembers(libdevice, inspect.isfunction)),
    ]
    # The interpreter would patch the language anew in every call of a kernel or helper, which takes most of its time.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's fails with NumPy 2.4.
    replacements.append((interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()))
    with ExitStack() as stack, np.errstate(all="ignore"):  # Masked lanes may hold anything.
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _widened(x: TensorHandle) -> TensorHandle:
    """Convert a tensor in a narrow format to fp32, and return any other as it is."""
    if x.dtype.scalar.name not in _NARROW:
        return x
    return TensorHandle(torch.from_numpy(x.data.copy()).view(_NARROW[x.dtype.scalar.name]).float().numpy(), tl.float32)


def _rounded(x: TensorHandle, dtype: Any) -> TensorHandle:
    """Round to the nearest value of a narrow format, and ties to even. As a GPU's cast does, fp8 saturates."""
    narrow = _NARROW[dtype.name]
    values = torch.from_numpy(_widened(x).data.astype(np.float32))
    if narrow.itemsize == 1:
        values = values.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(values.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16).numpy(), dtype)


class _Builder(InterpreterBuilder):
    """The interpreter's operations, changed to compute narrow formats in fp32 and to round the result."""

    def cast_impl(self, x: TensorHandle, dtype: Any) -> TensorHandle:
        return _rounded(x, dtype.scalar) if dtype.scalar.name in _NARROW else super().cast_impl(_widened(x), dtype)

    def create_fp_to_fp(self, x: TensorHandle, dtype: Any, rounding: object) -> TensorHandle:
        return self.cast_impl(x, dtype)

    def get_bf16(self, value: float) -> TensorHandle:
        return _rounded(self.get_fp32(value), tl.bfloat16)

    def unary_op(self, x: TensorHandle, operation: Any) -> TensorHandle:
        return _in_format_of(x, super().unary_op(_widened(x), operation))

    def binary_op(self, a: TensorHandle, b: TensorHandle, operation: Any) -> TensorHandle:
        return _in_format_of(a, super().binary_op(_widened(a), _widened(b), operation))

    def create_dot(self, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return super().create_dot(_widened(a), _widened(b), *rest)


def _in_format_of(operand: TensorHandle, result: TensorHandle) -> TensorHandle:
    """Give a result that was computed from widened values the format of `operand`, unless it is boolean."""
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return _rounded(result, operand.dtype.scalar) if operand.dtype.scalar.name in _NARROW else result


class _Reduction(ReduceOps):
    """The interpreter's reductions, with one Python call for each halving in the place of one for each element."""

    def generic_reduce(self, operands: tuple[Any, ...]) -> list[Any]:
        """Combine neighbours pairwise until one is left. A block's sizes are powers of two."""
        dimensions = len(operands[0].shape)
        operands, axis = self.unravel(operands, self.axis)
        while operands[0].handle.data.shape[axis] > 1:
            size = operands[0].handle.data.shape[axis]
            halves = [
                self.to_tensor(operand.handle.data.take(range(first, size, 2), axis), operand.dtype)
                for first in (0, 1)
                for operand in operands
            ]
            combined = self.combine_fn(*halves)
            operands = tuple(combined) if isinstance(combined, tuple | tl.tuple) else (combined,)
        results = [operand.handle.data for operand in operands]
        if not self.keep_dims:
            results = [data.squeeze(axis) for data in results]
        elif self.axis is None:
            results = [data.reshape([1] * dimensions) for data in results]
        return [self.to_tensor(data, operand.dtype) for data, operand in zip(results, operands, strict=True)]


class _Executor(GridExecutor):
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Run a kernel directly on the mock's memory."""
        try:
            with _disable_current_modes(), _loops_over_tensors(self.fn.__globals__):
                super().__call__(*map(on_host, args), **{name: on_host(value) for name, value in kwargs.items()})
        except InterpreterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, NotEmulated):
                raise cause from None
            if isinstance(cause, NotImplementedError):
                raise NotEmulated(f"a part of Triton that {self.fn.__name__} needs ({cause})") from None
            raise


@contextmanager
def _loops_over_tensors(kernel_globals: dict[str, Any]) -> Iterator[None]:
    """Have `range` in a kernel's module yield scalar tensors, as it does in a compiled kernel."""
    kernel_globals["range"] = lambda *bounds: map(interpreter.interpreter_semantic.to_tensor, range(*bounds))
    try:
        yield
    finally:
        del kernel_globals["range"]


def _from_pytorch(name: str) -> Callable[..., Any]:
    """Return libdevice's function `name`, computed by PyTorch."""

    def apply(*operands: Any) -> Any:
        if name not in _LIBDEVICE:
            raise NotEmulated(f"libdevice's {name}")
        tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        result = _LIBDEVICE[name](*(torch.from_numpy(_widened(x.handle).data.copy()) for x in tensors)).numpy()
        handle = _in_format_of(tensors[0].handle, TensorHandle(result, _widened(tensors[0].handle).dtype))
        is_block = any(x.shape for x in tensors)
        return tl.tensor(handle, tl.block_type(handle.dtype, list(result.shape)) if is_block else handle.dtype)

    return apply


def _with_large_blocks(run: Callable[..., Any]) -> Callable[..., Any]:
    """Choose, of the block sizes that Inductor's autotuner may choose, one that needs few programs."""

    def run_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = kernel.configs[0].kwargs
        if kernel.heuristic_type in _ANY_BLOCK and blocks.keys() <= {"XBLOCK", "YBLOCK", "R0_BLOCK"}:
            room = _LARGEST_BLOCK // (blocks.get("R0_BLOCK") or kernel.size_hints.get("r0_", 1))
            for axis in "XY":
                key = f"{axis}BLOCK"
                if key in blocks:
                    whole_axis = triton.next_power_of_2(kernel.size_hints[axis.lower()])
                    blocks[key] = max(min(whole_axis, TRITON_MAX_BLOCK[axis], room), 1)
                    room //= blocks[key]
        return run(kernel, *args, **kwargs)

    return run_kernel
