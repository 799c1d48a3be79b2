"""The questions that converters ask about a model's layers. This module does not import torch."""

from shardwright.conf.model_schema import ModelConfig


def is_retro(model: ModelConfig) -> bool:
    return model.arch == "retro"


def moe_layers(model: ModelConfig) -> range:
    """Return the numbers of the layers whose feed-forward is a mixture of experts, counted from 0."""
    return model.moe_layers


def has_sliding_window(model: ModelConfig, layer: int) -> bool:
    return bool(model.sliding_window) and not model.is_global(layer)
