"""Checking the keys of config.json that are in no family's table, and yet change what transformers computes.

This module does not import torch.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.convert.families.gpt2 import GPT2, GPT2_ALIASES, GPT_NEOX
from shardwright.convert.families.olmo_hybrid import OLMO_HYBRID
from shardwright.convert.families.table import FULL, SLIDING, Family, OptionKey

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_KEYS_REQUIRED_BY_SCALING = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "linear": ("factor",),
    "yarn": ("factor", _ORIGINAL_LENGTH),
}


def conflicts(config: Mapping[str, Any], values: Mapping[str, Any], family: Family) -> Iterator[str]:
    """Yield a problem for every key that we would ignore and transformers would not.

    `values` is `config` with its keys as the families' tables spell them.
    """
    if config.get("is_causal", True) is not True:
        yield f"is_causal is {json.dumps(config['is_causal'])}, and our attention is causal"
    if config.get("per_layer_config"):
        yield "per_layer_config is set, and our layers are all alike"
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key)
        if isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values()):
            yield f"{key} is nested by layer type; give one flat object"
    yield from _alias_conflicts(config, values, family)
    for key in _KEYS_REQUIRED_BY_SCALING.get(str(values.get("rope_scaling.rope_type")), ()):
        if f"rope_scaling.{key}" not in values:
            yield f"rope_scaling lacks its {key}"
    if family.linear_layer and config.get("output_gate_type") not in (None, "swish", "silu"):
        yield f"output_gate_type is {json.dumps(config['output_gate_type'])}, and Gated DeltaNet's gate here is swish"
    if family is OLMO_HYBRID and config.get("rope_parameters", {}) is None and "rope_theta" not in config:
        yield (
            "rope_parameters is null, which transformers reads as RoPE and other libraries as no positions; set "
            "rope_theta to its base, or to null"
        )
    if family is GPT_NEOX and config.get("head_dim"):
        hidden_size = config.get("hidden_size")
        num_heads = config.get("num_attention_heads")
        if type(hidden_size) is int and type(num_heads) is int and config["head_dim"] * num_heads != hidden_size:
            yield f"head_dim is {json.dumps(config['head_dim'])}, not hidden_size / num_attention_heads; remove it"


def _alias_conflicts(config: Mapping[str, Any], values: Mapping[str, Any], family: Family) -> Iterator[str]:
    """Yield a problem for every two keys that mean the same and differ. Releases of transformers disagree on those."""
    for alias, table_key in _aliases(values, family):
        rule = family.keys.get(table_key)
        if alias not in config or not isinstance(rule, OptionKey):
            continue
        value = values.get(table_key, rule.default)
        if config[alias] != value:
            counterpart = "the nested one" if alias == table_key else table_key
            yield f"{alias} is {json.dumps(config[alias])}, but {counterpart} is {json.dumps(value)}; make them equal"


def _aliases(values: Mapping[str, Any], family: Family) -> Iterator[tuple[str, str]]:
    """Yield pairs of a top-level key of config.json and the key of the family's table that it must equal."""
    if family is GPT2:
        for key, alias in GPT2_ALIASES.items():
            yield alias, key
    # These may be both at the top level and among the nested RoPE settings.
    for key in ("rope_theta", "rotary_emb_base", "rotary_pct"):
        yield key, key
    yield "rope_theta", "rotary_emb_base"
    yield "partial_rotary_factor", "rotary_pct"
    yield "num_experts", "num_local_experts"
    yield "num_local_experts", "num_experts"
    if f"rope_scaling.{_ORIGINAL_LENGTH}" in values:
        yield _ORIGINAL_LENGTH, f"rope_scaling.{_ORIGINAL_LENGTH}"


def layer_type_conflicts(layer_types: object, options: Mapping[str, Any]) -> Iterator[str]:
    """Yield a problem if config.json's `layer_types` do not match the sliding windows that `options` describe."""
    if layer_types is None:
        return
    window = options.get("sliding_window")
    period = options.get("global_layer_every")
    if not isinstance(layer_types, list):
        yield f"layer_types must be a list, not {json.dumps(layer_types)}"
    elif window and type(period) is int and period > 0:
        expected = [SLIDING if (layer + 1) % period else FULL for layer in range(len(layer_types))]
        if layer_types != expected or not 1 < period <= len(layer_types):
            yield f"layer_types must repeat one or more of {SLIDING}, and then one {FULL}"
    elif len(set(map(str, layer_types))) > 1:
        yield "layer_types differ, and we read that only for the families whose layers alternate"
    elif layer_types and layer_types[0] != (SLIDING if window else FULL):
        yield (
            f"layer_types are {json.dumps(layer_types[0])}, but the window in use is {json.dumps(window)}; "
            "make them agree"
        )
