"""How the model's parts are compiled."""

from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config

_MOST_GRAPHS = 64
# Inductor stores a value that has several uses once it exceeds these limits. At its defaults, that happens to the fp32
# gradient between RoPE and QK-norm.
_FUSE_MORE: dict[str, Any] = {"realize_reads_threshold": 8, "realize_opcount_threshold": 60}
# By default, the compiler recomputes a value in the backward pass only where that is free. Without these rules it
# recomputes whatever saves memory, but still only pointwise operators, gathers and reductions.
_RECOMPUTE_POINTWISE = {
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "ban_recompute_materialized_backward": False,
}


def compiled_if(is_wanted: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a module's method for fixed shapes.

    Compiling the method, and not the module, keeps the module's hooks outside the graph. One of them waits for the
    all-gather of its weights.
    """
    if not is_wanted:
        return function
    # Each kind of block has a graph for training and one for evaluation. Past the limit it would run uncompiled.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    # Otherwise a plugin's recomputed dropout on a GPU draws from generators that are seeded once, and not for each
    # micro-batch, so that a resumed run has other masks.
    torch._functorch.config.graphsafe_rng_functionalization = False
    return torch.compile(function, dynamic=False, options=_FUSE_MORE)


def recomputing_pointwise_if(is_wanted: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """Have the graphs that are compiled during a call of `function` recompute their cheap values."""
    return torch._functorch.config.patch(_RECOMPUTE_POINTWISE)(function) if is_wanted else function


def fused_if(is_wanted: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `function` out of compiled graphs if one of the `model.*_fusion` keys is off."""
    return function if is_wanted else torch.compiler.disable(function)
