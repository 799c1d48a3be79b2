"""Writing a model as one of our own checkpoints, with weights and without optimizer state."""

from dataclasses import replace

import torch

from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import with_progress
from shardwright.convert.weight_store import write_store
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import write_description


def write_weights_checkpoint(stored: StoredModel, folder: AnyPath, dtype: torch.dtype | None = None) -> None:
    """Create `folder`, and write the model's weights, description and tokenizer into it."""
    folder.mkdir()
    with with_progress(stored.tensors) as tensors:
        write_store(folder, tensors, dtype)
    stored.tokenizer.save(folder)
    write_description(replace(stored.checkpoint, has_optimizer=False, extras=stored.extras), folder)
