"""What the tables of families with linear attention share.

Their options that start with `linear.` are those of the linear layers' mixer, except for `LAYER_TYPES`.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.table import FULL, ConfigKeys, Family, Json, Link, OptionKey, layer_links
from shardwright.models.mixers.linear_attention import DeltaNetKind
from shardwright.models.pattern import PatternEntry, one_period, shortest_pattern
from shardwright.registry import ATTENTIONS

LINEAR = "linear_attention"  # This is the other value in config.json's `layer_types`.
PREFIX = "linear."
LAYER_TYPES = "linear.layer_types"
GATED_DELTA_NET_KEYS: ConfigKeys = {
    "layer_types": OptionKey(LAYER_TYPES),
    "linear_conv_kernel_dim": OptionKey("linear.conv_kernel_size", 4),
    "linear_num_key_heads": OptionKey("linear.num_key_heads", 16),
    "linear_num_value_heads": OptionKey("linear.num_value_heads", 32),
    "linear_key_head_dim": OptionKey("linear.key_head_dim", 128),
    "linear_value_head_dim": OptionKey("linear.value_head_dim", 128),
}


def convolution_links(their_prefix: str, their_names: str) -> tuple[Link, ...]:
    """Link the convolutions of the query, the key and the value, which a family stores as `[channels, 1, taps]`."""
    ours = ("attention.query_conv", "attention.key_conv", "attention.value_conv")
    names = {our_name: f"{name}.weight" for our_name, name in zip(ours, their_names.split(), strict=True)}
    return layer_links(their_prefix, names, reshape=lambda channels, taps: (channels, 1, taps))


def every_nth_full(num_layers: object, interval: object) -> list[str] | None:
    """Return the `layer_types` in which every n-th layer has full attention, or None if a number is not valid."""
    if type(num_layers) is not int or type(interval) is not int or interval < 1:
        return None
    return [LINEAR if (layer + 1) % interval else FULL for layer in range(num_layers)]


def layer_type_problems(config: Json) -> Iterator[str]:
    """Yield a problem unless `layer_types` has both kinds of layer, and an entry for each layer."""
    types = config.get("layer_types")
    if not isinstance(types, list) or len(types) != config.get("num_hidden_layers"):
        yield f"layer_types must be a list with an entry for each of num_hidden_layers, not {json.dumps(types)}"
    elif set(map(str, types)) != {LINEAR, FULL}:
        yield f"layer_types must have both {LINEAR} and {FULL}, and nothing else"


def pattern_of(linear: Mapping[str, Any], family: Family) -> list[str | PatternEntry] | None:
    """Build `model.layer_pattern` from the options that start with `linear.`, given without that prefix."""
    assert family.linear_layer is not None
    options = {**family.linear_layer.get("options", {}), **linear}
    types = options.pop(LAYER_TYPES.removeprefix(PREFIX))
    if not isinstance(types, list) or LINEAR not in types:
        return None
    linear_entry = {**family.linear_layer, "options": options}
    full_entry = {"attention": family.options.get("attention", ModelConfig.attention)}
    return shortest_pattern([linear_entry if kind == LINEAR else full_entry for kind in types])


def linear_options(model: ModelConfig, family: Family) -> Json:
    """Return the options that start with `linear.`, for a canonical model. This is the inverse of `pattern_of`."""
    assert family.linear_layer is not None
    period = one_period(model)
    entries = period * (model.num_layers // len(period))
    linear = [
        entry for entry in entries if issubclass(ATTENTIONS[entry.get("attention", model.attention)], DeltaNetKind)
    ]
    options = {PREFIX + name: value for name, value in linear[0].get("options", {}).items()} if linear else {}
    return options | {LAYER_TYPES: [LINEAR if entry in linear else FULL for entry in entries]}
