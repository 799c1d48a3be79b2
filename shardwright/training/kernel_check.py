"""Comparing a kernel with its definition on a device. A run does that before step 1 for each optional kernel."""

import math
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.kernels import flash4, flex
from shardwright.kernels.table import Kernel, KernelOptions, Operation, target
from shardwright.models import attention, norms
from shardwright.models.ffn.moe import expert_matmul, router
from shardwright.models.mixers.delta_rule import gated_delta_rule
from shardwright.parallel import gradients
from shardwright.training.kernels_in_use import kernels_in_use, target_of


class Case(NamedTuple):
    """Inputs on which a kernel must give what its definition gives."""

    shapes: dict[str, tuple[int, ...]]
    """The shapes of the inputs that get a gradient."""
    call: Callable[..., Tensor]
    """It takes the function under test, whether that is the definition, and the inputs, and returns the result."""
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    roundings: int = 4
    """The result or a gradient may be off by this many roundings to the dtype."""
    format_error: float = 0.0
    """It may be off by this much more if the kernel computes in a narrower format."""

    def allowed(self, dtype: torch.dtype) -> float:
        """Return the largest relative error that is allowed."""
        return 1e-5 + self.roundings * torch.finfo(dtype).eps / 2 + self.format_error


def _layer_norm(function: Any, is_definition: bool, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return function(x + 1, gain, bias, 0.1)


def _both_norms(function: Any, is_definition: bool, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return torch.stack([function(x + 1, gain, bias, 0.1), function(x + 1, gain, None, 0.1)])


def _masked_attention(function: Any, is_definition: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend within a window and two documents, so that there are whole, partial and hidden tiles."""
    length = query.shape[2]
    window = 500
    places = torch.arange(length, device=query.device)
    documents = (places[:, None] >= 700).int()
    if is_definition:
        distance = places[:, None] - places
        is_visible = (distance >= 0) & (distance < window) & (documents == documents.T)
        return function(query, key, value, query.new_zeros(()).where(is_visible, -torch.inf), 0.1, None)
    query_tile = flash4.query_tile(target(KernelOptions(), query.device, query.dtype).gpu)
    mask = torch.compiler.disable(flex.block_mask)(length, 0, window - 1, documents, query.device, query_tile)
    return function(query, key, value, flex.Tiles(mask, None), 0.1, None)


def _delta_rule(
    function: Any, is_definition: bool, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """Run two chunks and a part of a third, with weak and strong decays, and with a document of one token."""
    positions = torch.arange(len(query), device=query.device)[:, None]
    starts = (positions == 0) | (positions == 70) | (positions == 71)
    wide = torch.promote_types(decay.dtype, torch.float32)
    log_decay = -(2 * decay.to(wide) - 4).exp()
    # Dividing by 8 gives keys of about unit length, and rounds nothing.
    return function(query, key / 8, value, log_decay, beta.abs() / 4, starts, None)[0]


def _delta_rule_case(key_heads: int, decays: int) -> Case:
    tokens = 150, 2
    vectors = {"query": (*tokens, key_heads, 64), "key": (*tokens, key_heads, 64), "value": (*tokens, 2, 64)}
    shapes: dict[str, tuple[int, ...]] = {**vectors, "decay": (*tokens, 2, decays), "beta": (*tokens, 2)}
    # The kernels round their intermediate matrices to 16 bits.
    return Case(shapes, _delta_rule, (torch.bfloat16, torch.float16), roundings=8)


def _linear(function: Any, is_definition: bool, x: Tensor, weight: Tensor) -> Tensor:
    return function(x, weight)


def _experts(function: Any, is_definition: bool, x: Tensor, weights: Tensor) -> Tensor:
    return function(x, weights, torch.tensor([3, 0, 21, 0], device=x.device))


def _weight_gradient(function: Any, is_definition: bool, grad: Tensor, x: Tensor) -> Tensor:
    """Accumulate into a buffer whose values lie below the last bit of a 16-bit sum, which would lose them."""
    total = torch.full((64 + 48 * 32,), 2.0**-12, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    function(total[64:].view(48, 32), grad.detach().T, x.detach())
    return total


def _optimizer(function: Any, is_definition: bool, weight: Tensor, grads: Tensor) -> Tensor:
    weight = weight.detach().clone()
    adam = function([{"params": [weight], "weight_decay": 0.3}], lr=0.1, betas=(0.8, 0.7), eps=0.01)
    adam.state[weight] = {"step": weight.new_zeros((), dtype=torch.float32)}
    adam.state[weight] |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    for grad in grads.detach():
        weight.grad = grad.clone()
        adam.step()
    return weight


NORMS = Case({"x": (6, 2, 1024), "gain": (1024,), "bias": (1024,)}, _both_norms)
# Products of 16-bit numbers are exact in fp32, so no rounding to 16 bits is allowed.
ACCUMULATION = Case({"grad": (40, 48), "x": (40, 32)}, _weight_gradient, roundings=0)
# e5m2 rounds by up to an eighth.
_FP8 = Case({"x": (16, 2, 32), "weight": (48, 32)}, _linear, (torch.bfloat16,), format_error=2**-3)
EXPERTS = Case({"x": (24, 32), "weights": (4, 48, 32)}, _experts, (torch.bfloat16,))
_FP8_EXPERTS = EXPERTS._replace(format_error=2**-4)  # e4m3 rounds by up to a sixteenth.
_GROUPED_HEADS: dict[str, tuple[int, ...]] = {
    "query": (1, 4, 1024, 128),
    "key": (1, 2, 1024, 128),
    "value": (1, 2, 1024, 128),
}
OPTIONAL_CASES = {
    "Apex's persistent norm": NORMS._replace(call=_layer_norm),
    "Apex's fused norm": NORMS,
    "FlashAttention 4": Case(_GROUPED_HEADS, _masked_attention, (torch.bfloat16, torch.float16)),
    "fla's Gated DeltaNet": _delta_rule_case(key_heads=1, decays=1),
    "fla's KDA": _delta_rule_case(key_heads=2, decays=64),
    "fp8 matmul": _FP8,
    "fp8 matmul (emulated)": _FP8,
    "fp8 grouped matmul": _FP8_EXPERTS,
    "fp8 grouped matmul (emulated)": _FP8_EXPERTS,
    "Apex's gradient accumulation": ACCUMULATION,
    "Apex's FusedAdam": Case({"weight": (50,), "grads": (3, 50)}, _optimizer, (torch.float32,)),
}


def check_optional_kernels(config: Config, device: torch.device) -> None:
    """Refuse the run if an optional kernel fails on `device`, or gives other values."""
    at = target_of(config, device)
    for _, kernel in kernels_in_use(config, at):
        if kernel and kernel.is_optional:
            case = OPTIONAL_CASES[kernel.name]
            dtype = at.dtype if at.dtype in case.dtypes else case.dtypes[0]
            if problem := _problem_of(kernel, case, dtype, device):
                raise UserError(f"on {device} of {socket.gethostname()}, {kernel.name} {problem}. {_remedy(kernel)}")


def _remedy(kernel: Kernel) -> str:
    if kernel.is_fp8:
        return f"Use another torch than {torch.__version__}, or set train.precision=bf16."
    if kernel.operation == "delta rule":
        return "Install another release of fla-core or Triton, or uninstall fla-core."
    return f"Install a build of it for this device and torch {torch.__version__}, or set train.kernels=torch."


def _problem_of(kernel: Kernel, case: Case, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        errors = errors_of(kernel, case, dtype, device)
    except UserError:
        raise
    except Exception as error:  # A library that was built for another torch or GPU may raise anything.
        return f"fails with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] < case.allowed(dtype):
        return None
    what = "its result" if worst == "result" else f"the gradient of {worst}"
    return (
        f"differs from its definition: {what} is off by {errors[worst]:.1e}, where {case.allowed(dtype):.1e} is allowed"
    )


def errors_of(
    kernel: Kernel, case: Case, dtype: torch.dtype, device: torch.device | str, compiled: bool = False
) -> dict[str, float]:
    """Return the relative error of the result and of every gradient. The definition runs in fp64, on the CPU."""
    exact = results_of(_definition_of(kernel.operation), case, dtype, "cpu", is_definition=True)
    errors = dict.fromkeys(exact, math.inf)  # A gradient that the kernel does not give counts as wrong.
    for name, value in results_of(kernel.function, case, dtype, device, compiled=compiled).items():
        errors[name] = float(((value - exact[name]).norm() / exact[name].norm()).nan_to_num(math.inf))
    return errors


def results_of(
    function: Callable[..., Any],
    case: Case,
    dtype: torch.dtype,
    device: torch.device | str,
    is_definition: bool = False,
    compiled: bool = False,
) -> dict[str, Tensor]:
    """Return the result and every gradient, for seeded inputs that have been rounded to `dtype`."""
    generator = torch.Generator().manual_seed(0)
    computed_in = torch.float64 if is_definition else dtype
    inputs = {
        key: torch.randn(shape, generator=generator).to(dtype).to(device, computed_in).requires_grad_()
        for key, shape in case.shapes.items()
    }
    call = partial(case.call, function, is_definition)
    y = (torch.compile(call, dynamic=False) if compiled else call)(**inputs)
    results = {"result": y.detach()}
    if y.requires_grad:
        grad = torch.randn(y.shape, generator=generator).to(dtype).to(y)
        results |= zip(inputs, torch.autograd.grad(y, list(inputs.values()), grad), strict=True)
    return {key: value.cpu().double() for key, value in results.items()}


def _definition_of(operation: Operation) -> Callable[..., Any]:
    definitions: dict[Operation, Callable[..., Any]] = {
        "norm": norms.normalize,
        "attention": attention.explicit_attention,
        "delta rule": gated_delta_rule,
        "linear": F.linear,
        "experts": expert_matmul.expert_matmul,
        "router": router.router_logits,
        "weight gradient": gradients.add_matmul,
        "optimizer": partial(torch.optim.AdamW, fused=True),
    }
    return definitions[operation]
