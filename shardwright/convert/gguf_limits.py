"""Finding the architecture in which llama.cpp computes what a model does. This module does not import torch."""

import math
from collections.abc import Iterator
from dataclasses import replace

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.canonical import canonical
from shardwright.convert.families.gguf import GGUF_FAMILIES
from shardwright.convert.families.table import Family
from shardwright.convert.hf_config import choose_family, nearest_family, obstacles
from shardwright.errors import refuse
from shardwright.models.mixers.linear_attention import DeltaNetKind, DeltaNetShape
from shardwright.models.mixers.mla import Mla
from shardwright.models.spec import model_spec

# GGUF has keys for the two betas, but llama.cpp does not read them for these architectures.
_BUILT_IN_YARN = {"rotary_beta_fast": 32.0, "rotary_beta_slow": 1.0, "rotary_truncate": True}


def without_idle_window(model: ModelConfig, context: int) -> ModelConfig:
    """Remove a sliding window that spans the whole context. It hides nothing, so the format need not support it."""
    if model.sliding_window and model.sliding_window >= context:
        return replace(model, sliding_window=None)
    return model


def choose_architecture(model: ModelConfig) -> Family:
    """Return the architecture that computes what `model` does, or refuse with the options that are in the way."""
    family = choose_family(model, GGUF_FAMILIES, "GGUF")
    refuse(
        "GGUF cannot express this model, which `generate` and `evaluate` run as it is. For its architecture, "
        f"{family.name}, these options are in the way",
        list(_exceeded_limits(canonical(model), family)),
    )
    return family


def fits_gguf(model: ModelConfig, context: int) -> bool:
    """Tell whether a model with this context length can be exported."""
    model = without_idle_window(model, context)
    family = nearest_family(model, GGUF_FAMILIES)
    return not obstacles(model, family) and not any(_exceeded_limits(canonical(model), family))


def has_yarn(model: ModelConfig) -> bool:
    return bool(model.rotary_scaling_factor) and model.rotary_scaling_type == "yarn"


def has_built_in_yarn(model: ModelConfig) -> bool:
    """Tell whether the model has YaRN with the frequencies that llama.cpp's own YaRN gives."""
    return has_yarn(model) and not any(_yarn_obstacles(model))


def mla_of(model: ModelConfig) -> Mla | None:
    """Return the options of the model's latent attention, if it has that."""
    mixer = model_spec(model).layers[0].mixer
    return mixer if isinstance(mixer, Mla) else None


def delta_net_of(model: ModelConfig) -> DeltaNetShape | None:
    """Return the sizes of the model's linear attention, if it has that."""
    for layer in model_spec(model).layers:
        if isinstance(layer.mixer, DeltaNetKind):
            return layer.mixer.shape(layer.model)
    return None


def full_attention_layers(model: ModelConfig) -> list[int]:
    """List the layers without linear attention, counted from 1."""
    layers = model_spec(model).layers
    return [number for number, layer in enumerate(layers, 1) if not isinstance(layer.mixer, DeltaNetKind)]


def _exceeded_limits(model: ModelConfig, family: Family) -> Iterator[str]:
    """Yield what llama.cpp lacks for a canonical model that the family's table can express."""
    if has_yarn(model) and family.name != "llama":
        yield from _yarn_obstacles(model)
    if mla := mla_of(model):
        yield from _mla_obstacles(model, mla)
    if shape := delta_net_of(model):
        yield from _delta_net_obstacles(model, shape)


def _yarn_obstacles(model: ModelConfig) -> Iterator[str]:
    assert model.rotary_scaling_factor is not None
    for option, built_in in _BUILT_IN_YARN.items():
        if getattr(model, option) != built_in:
            yield f"model.{option}={spell(getattr(model, option))} (its YaRN has {spell(built_in)})"
    if model.rotary_scaling_factor <= 1:
        yield f"model.rotary_scaling_factor={spell(model.rotary_scaling_factor)} (its YaRN needs more than 1)"
    # Outside this range the ends of YaRN's ramp can cross, and llama.cpp then scales other frequencies than we do.
    most_cycles = model.rotary_original_max_positions / (2 * math.pi)
    if not model.rotary_beta_slow < most_cycles < model.rotary_beta_fast * model.rotary_base**2:
        yield (
            f"model.rotary_original_max_positions={model.rotary_original_max_positions} (with model.rotary_base="
            f"{spell(model.rotary_base)}, YaRN's ramp lies outside the frequencies)"
        )


def _mla_obstacles(model: ModelConfig, mla: Mla) -> Iterator[str]:
    # llama.cpp recognizes DeepSeek-V2-Lite and its like by these sizes, and then does not read the queries' rank.
    looks_lite = model.num_layers in (26, 27) or (model.num_layers, model.vocab_size) == (48, 128256)
    if mla.q_lora_rank and looks_lite:
        yield f"model.options.q_lora_rank={mla.q_lora_rank} (with model.num_layers={model.num_layers} it has null)"


def _delta_net_obstacles(model: ModelConfig, shape: DeltaNetShape) -> Iterator[str]:
    if shape.value_size != shape.key_size:
        yield f"model.layer_pattern, with value_head_dim={shape.value_size} (it must be key_head_dim={shape.key_size})"
    full = full_attention_layers(model)
    if not full or full != list(range(full[0], model.num_layers + 1, full[0])):
        yield f"model.layer_pattern, with full attention in layers {full} (it has that in every n-th, counted from 1)"
