"""Recovering what an export says of a model's origin, for checkpoints that did not record it.

This module does not import torch.
"""

from collections.abc import Callable
from typing import Any

from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.extras import Extras


def stored_extras(checkpoint: Checkpoint, read_extras_of: Callable[[str], Extras]) -> Extras:
    """Return a checkpoint's extras. Version 1 stored none, so they are read from the model that `init_from` names."""
    origin = checkpoint.config.init_from
    if origin and checkpoint.extras == Extras():
        return read_extras_of(origin)
    return checkpoint.extras


def stored_parent(checkpoint: Checkpoint, public_name: Callable[[str], str]) -> dict[str, Any] | None:
    """Return the history of the model whose weights the checkpoint's run began with, if there is one.

    A checkpoint from before parents were recorded has only the name in its `init_from`.
    """
    if checkpoint.extras.parents:
        return checkpoint.extras.parents[0]
    origin = checkpoint.config.init_from
    return {"name": public_name(origin)} if origin else None
