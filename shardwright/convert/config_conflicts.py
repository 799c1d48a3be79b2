"""Keys of config.json that are in no family's table, and yet change what transformers computes. No torch here."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.convert.families.gpt2 import GPT2, GPT2_ALIASES, GPT_NEOX
from shardwright.convert.families.table import FULL, SLIDING, Family, Key

_ORIGINAL = "original_max_position_embeddings"
_NEEDED_BY_SCALING = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "linear": ("factor",),
    "yarn": ("factor", _ORIGINAL),
}


def conflicts(config: Mapping[str, Any], values: Mapping[str, Any], family: Family) -> Iterator[str]:
    """`values` is `config` as the tables spell it. Where two keys disagree, so do the releases of transformers."""
    if config.get("is_causal", True) is not True:
        yield f"is_causal is {json.dumps(config['is_causal'])}, and our attention is causal"
    if config.get("per_layer_config"):
        yield "per_layer_config is set, and our layers are all alike"
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := config.get(name), dict) and any(isinstance(each, dict) for each in rope.values()):
            yield f"{name} is nested by layer type; give one flat object"
    for key, twin in _twins(values, family):
        rule = family.keys.get(twin)
        if key in config and isinstance(rule, Key) and config[key] != (read := values.get(twin, rule.default)):
            place = "the nested one" if key == twin else twin
            yield f"{key} is {json.dumps(config[key])}, but {place} is {json.dumps(read)}; make them equal"
    needed = _NEEDED_BY_SCALING.get(str(values.get("rope_scaling.rope_type")), ())
    yield from (f"rope_scaling lacks its {key}" for key in needed if f"rope_scaling.{key}" not in values)
    head, hidden, heads = (config.get(key) for key in ("head_dim", "hidden_size", "num_attention_heads"))
    if family is GPT_NEOX and head and type(hidden) is type(heads) is int and head * heads != hidden:
        yield f"head_dim is {json.dumps(head)}, not hidden_size / num_attention_heads; remove it"


def _twins(values: Mapping[str, Any], family: Family) -> Iterator[tuple[str, str]]:
    """A key at the top level, and the key of the table that it must equal."""
    if family is GPT2:
        yield from ((alias, key) for key, alias in GPT2_ALIASES.items())
    for key in ("rope_theta", "rotary_emb_base", "rotary_pct"):
        yield key, key
    yield from (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"))
    yield from (("num_experts", "num_local_experts"), ("num_local_experts", "num_experts"))
    if f"rope_scaling.{_ORIGINAL}" in values:
        yield _ORIGINAL, f"rope_scaling.{_ORIGINAL}"


def layer_type_conflicts(kinds: object, options: Mapping[str, Any]) -> Iterator[str]:
    window, every = options.get("sliding_window"), options.get("global_layer_every")
    if kinds is None:
        return
    if not isinstance(kinds, list):
        yield f"layer_types must be a list, not {json.dumps(kinds)}"
    elif window and type(every) is int and every > 0:
        if kinds != [SLIDING if (n + 1) % every else FULL for n in range(len(kinds))] or not 1 < every <= len(kinds):
            yield f"layer_types must repeat one or more of {SLIDING}, and then one {FULL}"
    elif len(set(map(str, kinds))) > 1:
        yield "layer_types differ, and we read that only for the families whose layers alternate"
    elif kinds and kinds[0] != (SLIDING if window else FULL):
        yield f"layer_types are {json.dumps(kinds[0])}, but the window in use is {json.dumps(window)}; make them agree"
