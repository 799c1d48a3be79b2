"""Library kernels on the CPU: PyTorch's own forms, and ours for the operators that only CUDA has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map_only

from shardwright.errors import UserError
from shardwright.kernels.native import repeat_kv
from shardwright.plan.operators import arguments_of

aten = torch.ops.aten


class NotEmulated(UserError):
    """The step uses something that the emulation cannot compute."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the emulation lacks {what}. This step has not been checked, and can be only on a GPU.")


def compute(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what `operator` gives on CUDA, for arguments on the CPU."""
    if form := _OUR_FORMS.get(operator):
        return form(**arguments_of(operator, args, kwargs))
    try:
        return operator(*args, **kwargs)
    except NotImplementedError:
        if operator not in decomposition_table:
            raise NotEmulated(f"the operator {operator}, which has no CPU form") from None
    return decomposition_table[operator](*args, **kwargs)


def _wide_addmm(self: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float, out: Tensor, **_: Any) -> Tensor:
    """Compute cuBLAS's `addmm` of 16-bit matrices into an fp32 result."""
    return torch.addmm(self, mat1.to(out.dtype), mat2.to(out.dtype), beta=beta, alpha=alpha, out=out)


def _grouped_mm(self: Tensor, mat2: Tensor, offs: Tensor, **arguments: Any) -> Tensor:
    """Compute the grouped matmul, and make the check that Hopper's kernel makes on the device."""
    sums_along_memory = mat2.ndim == 2 and (self.stride(1) == 1 or mat2.stride(0) == 1)
    if sums_along_memory and (offs[:-1] * self.element_size() % 16).any():
        raise RuntimeError("a grouped matmul sums over groups that do not start at a multiple of 16 bytes")
    return aten._grouped_mm(self, mat2, offs, **arguments)


def _scaled_grouped_mm(self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, **_: Any) -> Tensor:
    """Multiply each expert's fp8 rows by its fp8 matrix, with a factor for each row and each column of the result."""
    rows = (self.float() * scale_a[:, None]).tensor_split(offs[:-1].tolist())
    matrices = mat2.float() * scale_b[:, None]
    return torch.cat([part @ matrix for part, matrix in zip(rows, matrices, strict=True)])


def _in_fp32(operator: Any) -> Callable[..., Any]:
    """Wrap an operator to run in fp32. Its CUDA kernel keeps fp32 statistics, and its CPU form would not."""
    return lambda **arguments: operator(**tree_map_only(Tensor, Tensor.float, arguments))


def _scores(
    query: Tensor,
    key: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    attn_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, float]:
    """Return the masked `[batch, heads, queries, keys]` scores in fp32, and the factor on them."""
    if dropout_p:
        raise NotEmulated("SDPA's own dropout")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query.float() @ repeat_kv(key, query).float().mT * scale
    if attn_bias is not None:
        scores += attn_bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores, scale


def _attention(value: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the output, and each row's log-sum-exp."""
    scores, _ = _scores(**arguments)
    return scores.softmax(-1) @ repeat_kv(value, scores).float(), scores.logsumexp(-1)


def _efficient_attention(**arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the same as `_attention`, with the log-sum-exp padded to a multiple of 32 rows, as this kernel does."""
    output, lse = _attention(**arguments)
    return output, torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32))


def _attention_backward(
    grad_out: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, **arguments: Any
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, key, value and bias. As the kernels do, it trusts what the forward saved."""
    query = arguments["query"]
    key = arguments["key"]
    grad = grad_out.float()
    scores, scale = _scores(**arguments)
    weights = (scores - logsumexp.flatten(2)[..., : query.shape[2], None]).exp()
    weights_grad = grad @ repeat_kv(value, query).float().mT
    scores_grad = weights * (weights_grad - (grad * out).sum(-1, keepdim=True))

    def sum_within_groups(by_query_head: Tensor) -> Tensor:
        return by_query_head.unflatten(1, (key.shape[1], -1)).sum(2)

    query_grad = scores_grad @ repeat_kv(key, query).float() * scale
    key_grad = sum_within_groups(scores_grad.mT @ query.float() * scale)
    value_grad = sum_within_groups(weights.mT @ grad)
    return query_grad, key_grad, value_grad, scores_grad


# Each takes its operator's arguments by name, and returns the leading results. The others are seeds and sizes.
_OUR_FORMS: dict[Any, Callable[..., Any]] = {
    aten.addmm.dtype_out: _wide_addmm,
    aten.mm.dtype: lambda self, mat2, out_dtype: self.to(out_dtype) @ mat2.to(out_dtype),
    aten.mm.dtype_out: lambda self, mat2, out_dtype, out: torch.mm(self.to(out_dtype), mat2.to(out_dtype), out=out),
    aten._grouped_mm.default: _grouped_mm,
    aten._scaled_grouped_mm.default: _scaled_grouped_mm,
    aten.native_layer_norm.default: _in_fp32(aten.native_layer_norm.default),
    aten.native_layer_norm_backward.default: _in_fp32(aten.native_layer_norm_backward.default),
    aten._scaled_dot_product_cudnn_attention.default: _attention,
    aten._scaled_dot_product_cudnn_attention_backward.default: _attention_backward,
    aten._scaled_dot_product_flash_attention.default: _attention,
    aten._scaled_dot_product_flash_attention_backward.default: _attention_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward.default: (
        lambda grad_out_, **arguments: _attention_backward(grad_out_, **arguments)
    ),
}
