"""Loading a stored model whole onto one device."""

import torch

from shardwright.convert.source import StoredModel, fill
from shardwright.models.decoder import DTYPES
from shardwright.models.language_model import LanguageModel
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(stored: StoredModel, device: torch.device, precision: str = "fp32") -> LanguageModel:
    """Build the model in evaluation mode, and fill it with the stored weights.

    The options that chose how its run computed it, on that run's layout and kernels, are reset to their defaults.
    """
    stored = stored.without_mtp()
    config = ModelParallelConfig(params_dtype=DTYPES[precision], perform_initialization=False)
    with device:
        module = LanguageModel(config, stored.model.plainly_computed(), end_id=stored.tokenizer.end_id)
    fill(pieces_of(module), stored.tensors)
    return module.eval().requires_grad_(False)
