"""For each entry of the kernel table, inputs on which it must give what its definition gives."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from shardwright.kernels import flex
from shardwright.kernels.dropout import dropout_mask
from shardwright.kernels.table import TABLE
from shardwright.models import attention, norms
from shardwright.models.moe import expert_matmul
from shardwright.parallel import gradients

KERNELS = {kernel.name: kernel for kernel in TABLE}
BOTH, BF16 = (torch.float32, torch.bfloat16), (torch.bfloat16,)


class Case(NamedTuple):
    shapes: dict  # of the inputs that get a gradient
    call: Callable  # from a function, whether that is the definition, and those inputs, to the result
    dtypes: tuple = BOTH
    roundings: int = 4  # of the dtype, that the result or a gradient may be off by
    format_error: float = 0.0  # and beyond those, by a narrower format
    gpu: tuple | None = (0, 0)  # the least capability, or None if it is not for a GPU


def definition_of(operation):
    """Looked up late, so that a test can plant a fault in it."""
    return {
        "norm": norms.normalize,
        "attention": attention.explicit_attention,
        "linear": F.linear,
        "experts": expert_matmul.expert_matmul,
        "weight gradient": gradients.add_matmul,
        "optimizer": partial(torch.optim.AdamW, fused=True),
    }[operation]


def layer_norm(function, is_definition, x, gain, bias):
    return function(x + 1, gain, bias, 0.1)


def both_norms(function, is_definition, x, gain, bias):
    return torch.stack([function(x + 1, gain, bias, 0.1), function(x + 1, gain, None, 0.1)])


def hidden(visible, like):
    return torch.zeros((), dtype=like.dtype, device=like.device).where(visible, -torch.inf)


def distances(query):
    places = torch.arange(query.shape[2], device=query.device)
    return places[:, None] - places


def plain_attention(function, is_definition, query, key, value):
    masks = (hidden(distances(query) >= 0, query), None) if is_definition else (True, False)
    return torch.stack([function(query, key, value, mask, 0.1, None) for mask in masks])


def masked_attention(function, is_definition, query, key, value, bias, sinks):
    mask = bias + hidden(distances(query) % 3 != 1, bias)
    return torch.stack([function(query, key, value, mask, 0.1, None, each) for each in (None, sinks + 2)])


def attention_by_rule(function, is_definition, query, key, value, by_distance, sinks):
    """A window, two documents, a learned bias, sinks and dropout, over two tiles and a part of a third."""
    distance, length = distances(query), query.shape[2]
    documents = (torch.arange(length, device=query.device)[:, None] >= 200).int()
    if is_definition:
        visible = (distance >= 0) & (distance < 150) & (documents == documents.T)
        mask = by_distance[:, distance.abs()] + hidden(visible, query)
    else:
        tiles = torch.compiler.disable(flex.block_mask)(length, 0, 149, documents, query.device)  # as in a run
        mask = flex.Tiles(tiles, by_distance.float())
    rows = torch.arange(query.shape[:3].numel(), device=query.device).view(query.shape[:3]) * 7919
    dropouts = None, dropout_mask(0.4, rows, length)  # which leaves some of the first queries no key
    return torch.stack([function(query, key, value, mask, 0.1, each, sinks + 2) for each in dropouts])


def linear(function, is_definition, x, weight):
    return function(x, weight)


def experts(function, is_definition, x, weights):
    return function(x, weights, torch.tensor([3, 0, 21, 0], device=x.device))


def weight_gradient(function, is_definition, grad, x):
    """What is there already lies below the last bit of a 16-bit sum."""
    total = torch.full((64 + 48 * 32,), 2.0**-12, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    function(total[64:].view(48, 32), grad.detach().T, x.detach())
    return total


def optimizer(function, is_definition, weight, grads):
    weight = weight.detach().clone()
    adam = function([{"params": [weight], "weight_decay": 0.3}], lr=0.1, betas=(0.8, 0.7), eps=0.01)
    adam.state[weight] = {"step": weight.new_zeros((), dtype=torch.float32)}
    adam.state[weight] |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    for grad in grads.detach():
        weight.grad = grad.clone()
        adam.step()
    return weight


def heads(batch, length):
    return {"query": (batch, 4, length, 64), "key": (batch, 2, length, 64), "value": (batch, 2, length, 64)}


NORM = {"x": (6, 2, 1024), "gain": (1024,), "bias": (1024,)}
# e5m2 rounds by up to an eighth.
FP8 = Case({"x": (16, 2, 32), "weight": (48, 32)}, linear, BF16, format_error=2**-3, gpu=(8, 9))
EXPERTS = Case({"x": (24, 32), "weights": (4, 48, 32)}, experts, BF16, gpu=(8, 0))
# Products of 16-bit numbers are exact in fp32, so no rounding to 16 bits is allowed.
ACCUMULATION = Case({"grad": (40, 48), "x": (40, 32)}, weight_gradient, (*BF16, torch.float16), 0, gpu=(8, 0))
CASES = {
    "Apex's persistent norm": Case(NORM, layer_norm),
    "Apex's fused norm": Case(NORM, both_norms),
    "PyTorch's norm": Case(NORM, both_norms),
    "flex attention": Case(heads(1, 265) | {"by_distance": (4, 265), "sinks": (4,)}, attention_by_rule, gpu=(8, 0)),
    "SDPA": Case(heads(2, 40), plain_attention),
    "SDPA with a dense mask": Case(heads(2, 64) | {"bias": (1, 4, 64, 64), "sinks": (4,)}, masked_attention),
    "torchao's fp8 matmul": FP8,
    "torchao's fp8 matmul (emulated)": FP8._replace(gpu=None),
    "grouped matmul": EXPERTS,
    "grouped matmul (idle experts masked)": EXPERTS,
    "Apex's gradient accumulation": ACCUMULATION._replace(dtypes=(*ACCUMULATION.dtypes, torch.float32)),
    "cuBLAS gradient accumulation": ACCUMULATION,
    "Apex's FusedAdam": Case({"weight": (50,), "grads": (3, 50)}, optimizer, (torch.float32,)),
}
# The others run outside compiled graphs, or inside an operator.
COMPILED = [name for name, kernel in KERNELS.items() if kernel.operation not in ("weight gradient", "optimizer")]


def results(name, dtype, device, is_definition=False, compiled=False):
    """The result and every gradient. The definition gets the same inputs, and works on them in fp64."""
    case, kernel, generator = CASES[name], KERNELS[name], torch.Generator().manual_seed(0)
    computed_in = torch.float64 if is_definition else dtype
    inputs = {
        key: torch.randn(shape, generator=generator).to(dtype).to(device, computed_in).requires_grad_()
        for key, shape in case.shapes.items()
    }
    call = partial(case.call, definition_of(kernel.operation) if is_definition else kernel.function, is_definition)
    y = (torch.compile(call, dynamic=False) if compiled else call)(**inputs)
    found = {"result": y.detach()}
    if y.requires_grad:
        grad = torch.randn(y.shape, generator=generator).to(dtype).to(y)
        found |= zip(inputs, torch.autograd.grad(y, list(inputs.values()), grad), strict=True)
    return {key: value.cpu().double() for key, value in found.items()}


def assert_matches_its_definition(name, dtype, device="cpu", compiled=False):
    case, exact = CASES[name], results(name, dtype, "cpu", is_definition=True)
    ours = results(name, dtype, device, compiled=compiled)
    assert ours.keys() == exact.keys()
    allowed = 1e-5 + case.roundings * torch.finfo(dtype).eps / 2 + case.format_error
    errors = {key: float((ours[key] - exact[key]).norm() / exact[key].norm()) for key in exact}
    assert all(error < allowed for error in errors.values()), f"{name} differs from its definition: {errors}"
