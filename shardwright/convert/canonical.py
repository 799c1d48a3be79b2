"""One spelling of the options for all models that compute the same function. This module does not import torch."""

from dataclasses import asdict, replace

from shardwright.conf.model_schema import LAYER_OPTIONS, TRAINING_OPTIONS, ModelConfig
from shardwright.convert.families.table import Json
from shardwright.models.kinds import AttentionKind
from shardwright.models.pattern import PatternEntry, shortest_pattern
from shardwright.models.spec import LayerSpec, model_spec
from shardwright.registry import PARTS, with_defaults


def canonical(model: ModelConfig) -> ModelConfig:
    """Rewrite a model's options so that all models which compute the same function have equal ones.

    In a model with a pattern, the model's own keys become those of its first attention layer.
    """
    if not model.layer_pattern:
        return _canonical_keys(model)
    layers = model_spec(replace(model, transforms=None)).layers
    first = next((layer for layer in layers if isinstance(layer.mixer, AttentionKind)), layers[0])
    base = _canonical_keys(replace(first.model, layer_pattern=None))
    entries = [_entry_of(layer, base) for layer in layers]
    return replace(base, layer_pattern=shortest_pattern(entries) if any(entries) else None, transforms=model.transforms)


def _entry_of(layer: LayerSpec, base: ModelConfig) -> PatternEntry:
    """Return the keys that act in a layer and differ from those of `base`."""
    if isinstance(layer.mixer, AttentionKind):
        keys = _canonical_keys(replace(layer.model, layer_pattern=None))
        entry = {key: getattr(keys, key) for key in LAYER_OPTIONS if key not in TRAINING_OPTIONS}
    else:
        entry = {
            "attention": layer.model.attention,
            "options": asdict(layer.mixer.resolved(layer.model)),
            "transformer_block_type": layer.model.transformer_block_type,
        }
    return {key: value for key, value in entry.items() if value != getattr(base, key)}


def _canonical_keys(model: ModelConfig) -> ModelConfig:
    changes: Json = {
        "layer_type": model.layer_types[0] if len(set(model.layer_types)) == 1 else model.layer_type,
        "normalization": model.normalization.removeprefix("low_precision_"),
        "activation": model.activation.removeprefix("fast-"),
        "num_query_groups": model.query_groups,
        "kv_channels": model.head_size,
        "qkv_bias": model.has_qkv_bias,
        "query_pre_attn_scalar": model.query_pre_attn_scalar or model.head_size,
        "options": with_defaults(model, *PARTS),
    }
    if model.global_layer_every and not (model.no_rope_layers or model.rotary_scaling_factor):
        changes["local_rotary_base"] = model.local_rotary_base or model.rotary_base
    spec = model_spec(replace(model, transforms=None))
    if layers := spec.moe_layers:
        changes["moe_router"] = model.router
        changes["moe_ffn_hidden_size"] = model.expert_width
        changes["moe_dense_layers"] = layers[0]
        if not spec.has_dense_mlp:
            changes["ffn_hidden_size"] = model.expert_width
    return replace(model, **changes)
