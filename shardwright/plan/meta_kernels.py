"""Stand-ins for a GPU's fused kernels on the meta device. They allocate what those allocate, and compute nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput
from torch.overrides import TorchFunctionMode

from shardwright.kernels import fla, flex
from shardwright.plan.lifetimes import Recorder
from shardwright.plan.operators import evenly_loaded_experts

_FLA_CHUNK = 64


@contextmanager
def meta_kernels() -> Iterator[None]:
    """Replace the attention kernels that the table chooses, and let every value that the host reads be zero."""
    with (
        evenly_loaded_experts(),
        patch.object(flex, "_compiled", lambda: _flex_attention),
        # The machine with the GPUs may have fla, even if this one has not.
        patch.object(fla, "obstacle", lambda gpu, decays_by_channel: None),
        patch.object(fla, "_kernel", lambda decays_by_channel: _fused_delta_rule),
        patch.object(F, "scaled_dot_product_attention", _sdpa),
        patch.object(Tensor, "tolist", lambda tensor: np.zeros(tensor.shape, int).tolist()),
    ):
        yield


class FusedRmsNorm(TorchFunctionMode):
    """Records `F.rms_norm` as fused. It has a kernel on a GPU, and is a series of operators on the meta device."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = self._recorder.place
        self._recorder.place = place._replace(is_compiled=place.is_compiled or function is F.rms_norm)
        try:
            return function(*args, **(kwargs or {}))
        finally:
            self._recorder.place = place


def _sdpa(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return _FusedAttention.apply(query, key, value, attn_mask)[0]


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, return_aux: object, **__: Any) -> Any:
    output, log_sum_exp = _FusedAttention.apply(query, key, value, None)
    return output if return_aux is None else (output, AuxOutput(log_sum_exp, max_scores=log_sum_exp))


def _fused_delta_rule(*inputs: Tensor, **_: Any) -> tuple[Tensor, None]:
    return _FusedDeltaRule.apply(*(x.contiguous() for x in inputs)), None


class _FusedDeltaRule(torch.autograd.Function):
    """fla saves its inputs, and matrices within each chunk. Either pass has the states at the chunks' starts.

    This also stands for the short convolutions' outputs, which the compiler saves where a trace would recompute them.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        within_chunks = value.new_empty(*value.shape[:3], _FLA_CHUNK * (2 if log_decay.ndim == 4 else 1))
        convolved = value.new_empty(query.numel() + key.numel() + value.numel())
        ctx.save_for_backward(query, key, value, log_decay, beta, within_chunks, convolved)
        _workspace = _delta_rule_workspace(key, value)
        return torch.empty_like(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        *inputs, _, _ = ctx.saved_tensors
        _workspace = [_delta_rule_workspace(*inputs[1:3]) for _ in ("values", "their gradients")]
        return tuple(map(torch.empty_like, inputs))


def _delta_rule_workspace(key: Tensor, value: Tensor) -> Tensor:
    """Allocate a state for each chunk, and for each token one more key and two more values."""
    key_size = key.shape[3]
    value_size = value.shape[3]
    return value.new_empty(*value.shape[:3], key_size * value_size // _FLA_CHUNK + key_size + 2 * value_size)


class _FusedAttention(torch.autograd.Function):
    """What flash, cuDNN and flex attention have in common: they save their inputs, their output and its log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        output, log_sum_exp = _attention(query, key, value, bias)
        ctx.save_for_backward(query, key, value, bias, output, log_sum_exp)
        ctx.set_materialize_grads(False)
        return output, log_sum_exp

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        query_grad, key_grad, value_grad, _workspace, bias_grad = _attention_backward(grad, *ctx.saved_tensors)
        return query_grad, key_grad, value_grad, bias_grad if ctx.needs_input_grad[3] else None


@torch.library.custom_op("traced::attention", mutates_args=())
def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, heads, length, _ = query.shape
    output = query.new_empty(length, batch, heads, value.shape[3]).permute(1, 2, 0, 3)  # It has the queries' strides.
    return output, query.new_empty(batch, heads, length, dtype=torch.float32)


@torch.library.custom_op("traced::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, output: Tensor, log_sum_exp: Tensor
) -> list[Tensor]:
    """Allocate the three gradients, an fp32 workspace for summing the queries', and a learned bias's gradient."""
    bias_shape = (*query.shape[:3], key.shape[2]) if bias is not None and bias.requires_grad else (0,)
    return [
        *map(torch.empty_like, (query, key, value)),
        torch.empty_like(query, dtype=torch.float32),
        query.new_empty(bias_shape),
    ]


_attention.register_fake(_attention._init_fn)
_attention_backward.register_fake(_attention_backward._init_fn)
