"""For each entry of the kernel table, inputs on which it must give what its definition gives."""

import torch

from shardwright.kernels import flex
from shardwright.kernels.dropout import dropout_mask
from shardwright.kernels.table import TABLE
from shardwright.training.kernel_check import ACCUMULATION, EXPERTS, NORMS, OPTIONAL_CASES, Case, errors_of, results_of

KERNELS = {kernel.name: kernel for kernel in TABLE}
BOTH = torch.float32, torch.bfloat16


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
    return torch.stack([function(query, key, value, mask, 0.1, None, sink_logits) for sink_logits in (None, sinks + 2)])


def attention_by_rule(function, is_definition, query, key, value, by_distance, sinks):
    """Attend with a window, two documents, a learned bias, sinks and dropout, over two tiles and a part of a third."""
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
    return torch.stack([function(query, key, value, mask, 0.1, dropout, sinks + 2) for dropout in dropouts])


def heads(batch, length):
    return {"query": (batch, 4, length, 64), "key": (batch, 2, length, 64), "value": (batch, 2, length, 64)}


CASES = OPTIONAL_CASES | {
    "PyTorch's norm": NORMS,
    "flex attention": Case(heads(1, 265) | {"by_distance": (4, 265), "sinks": (4,)}, attention_by_rule, BOTH),
    "SDPA": Case(heads(2, 40), plain_attention, BOTH),
    "SDPA with a dense mask": Case(heads(2, 64) | {"bias": (1, 4, 64, 64), "sinks": (4,)}, masked_attention, BOTH),
    "grouped matmul": EXPERTS,
    "grouped matmul (idle experts masked)": EXPERTS,
    "cuBLAS router logits": Case(
        {"x": (24, 32), "weight": (8, 32)}, lambda function, _, x, weight: function(x, weight), (torch.bfloat16,)
    ),
    "cuBLAS gradient accumulation": ACCUMULATION._replace(dtypes=(torch.bfloat16, torch.float16)),
}
# The others run outside compiled graphs, or inside an operator.
COMPILED = [
    name for name, kernel in KERNELS.items() if kernel.operation not in ("delta rule", "weight gradient", "optimizer")
]


def results(name, dtype, device, compiled=False):
    return results_of(KERNELS[name].function, CASES[name], dtype, device, compiled=compiled)


def assert_matches_its_definition(name, dtype, device="cpu", compiled=False):
    errors = errors_of(KERNELS[name], CASES[name], dtype, device, compiled)
    assert max(errors.values()) < CASES[name].allowed(dtype), f"{name} differs from its definition: {errors}"
