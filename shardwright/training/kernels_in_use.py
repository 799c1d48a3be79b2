"""What the table of kernels gives a run's blocks and optimizer."""

import numpy as np
import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.kernels.table import Kernel, Operation, Target, choose, target
from shardwright.models.attention_mask import mask_of
from shardwright.registry import OPTIMIZERS, RECIPES
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import dtype_of, requested_kernels


def target_of(config: Config, device: torch.device) -> Target:
    return target(requested_kernels(config.train), device, dtype_of(config.train))


def attention_kernel(config: Config, at: Target, layers: ModelConfig, has_dropout: bool) -> Kernel | None:
    """Return the kernel for self-attention in the kind of layer that `layers` describes."""
    is_packed = random_batch(config, np.zeros((1, 1), int)).documents is not None
    mask = mask_of(layers, config.train.seq_length, RECIPES.of(config).trains_all, is_packed)
    return choose("attention", at, config.model, mask, has_dropout)


def kernels_in_use(config: Config, at: Target) -> dict[Operation, Kernel | None]:
    """Return the kernel for each operation that the run has, or None where its definition runs."""
    model = config.model
    kernels: dict[Operation, Kernel | None] = {
        "norm": choose("norm", at, model, model.hidden_size),
        "attention": attention_kernel(config, at, model, model.attention_dropout > 0),
        "linear": choose("linear", at),
        "experts": choose("experts", at, (model.hidden_size, model.expert_width), config.train.seq_length),
        "weight gradient": choose("weight gradient", at),
        "optimizer": choose("optimizer", at),
    }
    if not model.moe_layers:
        del kernels["experts"]
    return kernels


def describe_kernels(config: Config, device: torch.device) -> str:
    model, at = config.model, target_of(config, device)
    definitions = {  # that are worth naming
        "norm": "unfused norm",
        "attention": "explicit attention",
        "experts": "a matmul for each expert",
        "optimizer": "unfused AdamW" if at.exact else "fused AdamW",
    }
    kernels = kernels_in_use(config, at)
    names = {key: kernel.name if kernel else definitions.get(key, "") for key, kernel in kernels.items()}
    if (better := attention_kernel(config, at, model, has_dropout=False)) and better != kernels["attention"]:
        names["attention"] += f" (model.attention_dropout=0 would allow {better.name})"
    of_global = attention_kernel(config, at, model.for_layers("global"), model.attention_dropout > 0)
    if model.global_layer_every and of_global and of_global != kernels["attention"]:
        names["attention"] += f" and {of_global.name} in global layers"
    names["optimizer"] = OPTIMIZERS.of(config.optim).describe(names["optimizer"])
    return ", ".join(filter(None, names.values()))
