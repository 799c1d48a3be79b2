"""Which kernels the kernel table gives a run's blocks and its optimizer."""

import numpy as np
import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.kernels.table import Kernel, Operation, Target, choose, fla_obstacle, target
from shardwright.models.attention_mask import mask_type
from shardwright.models.kinds import AttentionKind
from shardwright.models.mixers.linear_attention import DeltaNetKind
from shardwright.models.spec import LayerSpec, model_spec
from shardwright.registry import OPTIMIZERS, RECIPES
from shardwright.training.building import dtype_of, requested_kernels
from shardwright.training.random_samples import random_batch


def target_of(config: Config, device: torch.device) -> Target:
    return target(requested_kernels(config.train), device, dtype_of(config.train))


def attention_kernel(config: Config, at: Target, layer: LayerSpec, allow_dropout: bool = True) -> Kernel | None:
    """Return the kernel of a layer's self-attention in training, or None if the definition runs."""
    is_packed = random_batch(config, np.zeros((1, 1), int)).documents is not None
    mask = mask_type(layer.model, config.train.seq_length, RECIPES.of(config).trains_all, is_packed)
    return choose("attention", at, layer.model, mask, allow_dropout and layer.model.attention_dropout > 0)


def _attention_layers(config: Config) -> list[LayerSpec]:
    """Return the first layer of each kind that has attention."""
    return [layer for layer in model_spec(config.model).distinct_mixers() if isinstance(layer.mixer, AttentionKind)]


def _delta_rule_facts(config: Config) -> list[tuple[ModelConfig, bool, int]]:
    """Return what the kernel table is told of each kind of layer with linear attention."""
    return [
        (layer.model, layer.mixer.decays_by_channel, layer.mixer.shape(layer.model).key_size)
        for layer in model_spec(config.model).distinct_mixers()
        if isinstance(layer.mixer, DeltaNetKind)
    ]


def kernels_in_use(config: Config, at: Target) -> list[tuple[Operation, Kernel | None]]:
    """List the run's operations, each with its kernel or with None. Attention is listed for each kind of layer."""
    model = config.model
    kernels: list[tuple[Operation, Kernel | None]] = [("norm", choose("norm", at, model, model.hidden_size))]
    kernels += [("attention", attention_kernel(config, at, layer)) for layer in _attention_layers(config)]
    kernels += [("delta rule", choose("delta rule", at, *facts)) for facts in _delta_rule_facts(config)]
    kernels.append(("linear", choose("linear", at)))
    if model.has_experts:
        widths = model.hidden_size, model.expert_width
        kernels.append(("experts", choose("experts", at, widths, config.train.seq_length)))
        kernels.append(("router", choose("router", at)))
    kernels.append(("weight gradient", choose("weight gradient", at)))
    kernels.append(("optimizer", choose("optimizer", at)))
    return kernels


def describe_kernels(config: Config, device: torch.device) -> str:
    """Return the `Kernels` line that a run prints."""
    at = target_of(config, device)
    definitions = {  # The other definitions are not worth naming.
        "norm": "unfused norm",
        "experts": "a matmul for each expert",
        "optimizer": "unfused AdamW" if at.exact else "fused AdamW",
    }
    names = {
        operation: kernel.name if kernel else definitions.get(operation, "")
        for operation, kernel in kernels_in_use(config, at)
    }
    if "attention" in names:
        names["attention"] = _describe_attention(config, at)
    if "delta rule" in names:
        names["delta rule"] = _describe_delta_rule(config, at)
    names["optimizer"] = OPTIMIZERS.of(config.optim).describe(names["optimizer"])
    return ", ".join(name for name in names.values() if name)


def _describe_delta_rule(config: Config, at: Target) -> str:
    names = []
    for facts in _delta_rule_facts(config):
        kernel = choose("delta rule", at, *facts)
        reason = f" ({fla_obstacle(at, *facts)})" if at.gpu else ""
        names.append(kernel.name if kernel else f"unfused delta rule{reason}")
    return " and ".join(dict.fromkeys(names))


def _describe_attention(config: Config, at: Target) -> str:
    """Name the kernel of the first attention layer, and then any other that further kinds of layer use."""
    first_layer, *other_layers = _attention_layers(config)

    def name(kernel: Kernel | None) -> str:
        return kernel.name if kernel else "explicit attention"

    first_kernel = attention_kernel(config, at, first_layer)
    text = name(first_kernel)
    without_dropout = attention_kernel(config, at, first_layer, allow_dropout=False)
    if without_dropout and without_dropout != first_kernel:
        text += f" (model.attention_dropout=0 would allow {without_dropout.name})"
    for layer in other_layers:
        kernel = attention_kernel(config, at, layer)
        if kernel != first_kernel:
            place = "global layers" if config.model.global_layer_every else f"layers like layer {layer.number}"
            text += f" and {name(kernel)} in {place}"
    return text
