"""Writing a model as one of our own checkpoints, with weights and without optimizer state."""

from dataclasses import replace
from pathlib import Path

import torch

from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import with_progress
from shardwright.convert.weight_store import write_store
from shardwright.stored.checkpoint import write_description


def write_weights_checkpoint(stored: StoredModel, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Create `folder`, and write the model's weights, description and tokenizer into it."""
    folder.mkdir()
    with with_progress(stored.tensors) as tensors:
        write_store(folder, tensors, dtype)
    write_description(replace(stored.checkpoint, has_optimizer=False, extras=stored.extras), stored.tokenizer, folder)
