"""How the model's parts are compiled."""

from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch import nn

_MOST_GRAPHS = 64


class Compilable(nn.Module):
    """A module whose `compute` is one graph. Its hooks, such as the one that waits for its weights, stay outside."""

    compute: Callable[..., Any]

    def __init__(self, is_compiled: bool) -> None:
        super().__init__()
        if is_compiled:
            _prepare_compiler()
        self._run = torch.compile(self.compute, dynamic=False) if is_compiled else self.compute

    def forward(self, *inputs: Any) -> Any:
        return self._run(*inputs)


def _prepare_compiler() -> None:
    # Each kind of block has a graph for training and one for evaluation. Past the limit it would run uncompiled.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    # Otherwise a plugin's recomputed dropout on a GPU draws from generators that are seeded once, and not for each
    # micro-batch, so that a resumed run has other masks.
    torch._functorch.config.graphsafe_rng_functionalization = False


def fused_if(is_wanted: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """For the `*_fusion` options, which keep a function out of compiled graphs."""
    return function if is_wanted else torch.compiler.disable(function)
