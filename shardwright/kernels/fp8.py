"""Matmuls in 8 bits, for `train.precision=fp8`. Weights and activations stay in bf16, and are cast for each matmul.

An operand is scaled by its own largest value, so there is no state to save. A linear layer has one scale for each
tensor, with inputs and weights in e4m3 and gradients in e5m2, as in torchao's default recipe. The grouped matmul of the
experts takes only e4m3, so it has a scale for each row and for each expert. A CPU rounds in the same way, and
multiplies in a wider format.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.errors import UserError
from shardwright.kernels.native import grouped_weight_gradient

_OLDEST_GPU = (8, 9)
_E4M3 = torch.float8_e4m3fn
_E5M2 = torch.float8_e5m2
_SMALLEST_MAGNITUDE = 1e-12  # A tensor of zeros is scaled as if this were its largest value.


def require(on_gpus: bool) -> None:
    """Raise a `UserError` unless fp8 matmuls can run here."""
    if on_gpus and torch.cuda.get_device_capability() < _OLDEST_GPU:
        raise UserError(
            f"train.precision=fp8 needs a GPU with 8-bit matmuls, such as an H100 or an L40, and this is a "
            f"{torch.cuda.get_device_name()}. Set train.precision=bf16."
        )


class Scaled(NamedTuple):
    """A tensor in fp8. It stands for `values / scale`."""

    values: Tensor
    scale: Tensor

    def transposed(self) -> "Scaled":
        """Swap the last two dimensions in memory. The kernels need the dimension that they sum over to come last."""
        return Scaled(self.values.mT.contiguous(), self.scale)

    def widened(self) -> Tensor:
        return self.values.float() / self.scale


class CastWeight(NamedTuple):
    """A weight in fp8, laid out for each of the two passes."""

    forward: Scaled
    backward: Scaled


def cast_weight(weight: Tensor) -> CastWeight:
    """Cast `[outputs, inputs]`, or the experts' `[experts, outputs, inputs]`, with a scale for each matrix."""
    forward = _cast(weight, _E4M3, _matrix_scale(weight, _E4M3))
    return CastWeight(forward, forward.transposed())


def linear(x: Tensor, weight: Tensor, cast: CastWeight | None = None, emulate: bool = False) -> Tensor:
    """Compute `x @ weight.T` in fp8. `cast` is the result of `cast_weight`, if the caller has kept it."""
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, cast, emulate).unflatten(0, x.shape[:-1])


def grouped_matmul(
    x: Tensor, weights: Tensor, counts: Tensor, cast: CastWeight | None = None, emulate: bool = False
) -> Tensor:
    """Multiply `[rows, inputs]` by `[experts, outputs, inputs]` in fp8, with `counts` rows for each expert.

    The weights' gradient is computed in bf16, since the fp8 kernel would need every count to be a multiple of 16.
    """
    return _GroupedMatmul.apply(x, weights, counts.cumsum(0, dtype=torch.int32), cast, emulate)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, cast: CastWeight | None, emulate: bool) -> Tensor:
        x8 = _cast(x, _E4M3, _matrix_scale(x, _E4M3))
        weight8, saved_weight = _weight_for_both_passes(weight, cast)
        ctx.save_for_backward(*x8, saved_weight, weight8.scale)
        ctx.emulate = emulate
        return _matmul(x8, weight8, x.dtype, emulate, is_forward=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_values, x_scale, saved_weight, weight_scale = ctx.saved_tensors
        grad8 = _cast(grad, _E5M2, _matrix_scale(grad, _E5M2))
        x_grad = _matmul(grad8, _weight_for_backward(saved_weight, weight_scale), grad.dtype, ctx.emulate)
        weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = _matmul(grad8.transposed(), Scaled(x_values, x_scale).transposed(), grad.dtype, ctx.emulate)
        return x_grad, weight_grad, None, None


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, cast: CastWeight | None, emulate: bool) -> Tensor:
        weights8, saved_weights = _weight_for_both_passes(weights, cast)
        ctx.save_for_backward(x, ends, saved_weights, weights8.scale)
        ctx.emulate = emulate
        return _grouped_matmul(x, weights8, ends, emulate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, saved_weights, scale = ctx.saved_tensors
        x_grad = _grouped_matmul(grad, _weight_for_backward(saved_weights, scale), ends, ctx.emulate)
        weights_grad = grouped_weight_gradient(grad, x, ends) if ctx.needs_input_grad[1] else None
        return x_grad, weights_grad, None, None, None


def _weight_for_both_passes(weight: Tensor, cast: CastWeight | None) -> tuple[Scaled, Tensor]:
    """Return the weight in fp8, and what to save of it for the backward pass.

    Without a kept cast that is the weight itself, which FSDP frees between the passes.
    """
    if cast is None:
        return _cast(weight, _E4M3, _matrix_scale(weight, _E4M3)), weight
    return cast.forward, cast.backward.values


def _weight_for_backward(saved: Tensor, scale: Tensor) -> Scaled:
    return Scaled(saved, scale) if saved.dtype == _E4M3 else _cast(saved.mT, _E4M3, scale)


def _matmul(a: Scaled, b: Scaled, dtype: torch.dtype, emulate: bool, is_forward: bool = False) -> Tensor:
    """Compute `a @ b.T`. The forward pass lets the tensor cores accumulate with fewer bits, which is faster."""
    if emulate:
        return (a.widened() @ b.widened().T).to(dtype, copy=True)  # See `permutation._sum_rows` for the copy.
    scales = a.scale.reciprocal().view(()), b.scale.reciprocal().view(())
    return torch._scaled_mm(a.values, b.values.T, *scales, out_dtype=dtype, use_fast_accum=is_forward)


def _grouped_matmul(x: Tensor, weights: Scaled, ends: Tensor, emulate: bool) -> Tensor:
    """Cast the rows of `x`, and multiply those of each expert by the transpose of its matrix."""
    x8 = _cast(x, _E4M3, _scale_for(x.abs().amax(1, keepdim=True), _E4M3))
    if emulate:
        return F.grouped_mm(x8.widened().to(x.dtype), weights.widened().to(x.dtype).mT, offs=ends)
    row_scales = x8.scale.reciprocal().flatten()
    column_scales = weights.scale.reciprocal()[:, 0].expand(weights.values.shape[:2]).contiguous()
    return torch._scaled_grouped_mm(x8.values, weights.values.mT, row_scales, column_scales, ends, out_dtype=x.dtype)


def _cast(x: Tensor, dtype: torch.dtype, scale: Tensor) -> Scaled:
    limit = torch.finfo(dtype).max
    return Scaled((x.float() * scale).clamp(-limit, limit).to(dtype).contiguous(), scale)


def _matrix_scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    # The rows are reduced first, since the compiler can fuse that into the kernel that computes `x`.
    return _scale_for(x.abs().amax(-1, keepdim=True).amax(-2, keepdim=True), dtype)


def _scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the factor that makes `largest` fill a format. Dividing in fp64 rounds alike with and without compiler."""
    return (torch.finfo(dtype).max / largest.double().clamp(min=_SMALLEST_MAGNITUDE)).float()
