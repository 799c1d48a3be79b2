"""The repeating pattern of kinds of layer, and the flat keys as each layer sees them. Nothing here imports torch.

An entry of the pattern is a mapping from flat `model` keys to the values that they have in that kind of layer.
`model.layer_pattern` gives the entries directly, and `model.global_layer_every` is a short form for one pattern.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from itertools import groupby
from typing import Any

from shardwright.conf.advice import nearest_multiples
from shardwright.conf.model_schema import LAYER_OPTIONS, ModelConfig
from shardwright.conf.parse import parse
from shardwright.errors import UserError
from shardwright.registry import ATTENTIONS, PARTS, ClassRegistry, choice_problems, with_defaults

PatternEntry = dict[str, Any]

# For most keys, the default asks nothing of a mixer. For these it is the values listed here, of which the first is
# the one to suggest.
_NEUTRAL_VALUES = {"attention_dropout": (0,), "position_embedding_type": ("none", "learned_absolute")}


def neutral_values(key: str) -> tuple[Any, ...]:
    """Return the values of a `model` key that ask nothing of a part."""
    return _NEUTRAL_VALUES.get(key, (getattr(ModelConfig, key),))


def one_period(model: ModelConfig) -> list[PatternEntry]:
    """Return an entry for each layer in one period of the pattern. A uniform model has a period of one layer."""
    if model.global_layer_every:
        local_layer, global_layer = _local_and_global(model)
        return [local_layer] * (model.global_layer_every - 1) + [global_layer]
    period = []
    for entry in model.pattern_entries:
        overrides = {key: value for key, value in entry.items() if key != "repeat"}
        period += [overrides] * entry.get("repeat", 1)
    return period or [{}]


def shortest_pattern(entries: list[PatternEntry]) -> list[str | PatternEntry]:
    """Return the shortest `layer_pattern` that gives the layers these entries, one for each."""
    period = next(size for size in range(1, len(entries) + 1) if entries == entries[:size] * (len(entries) // size))
    runs = [(entry, len(list(run))) for entry, run in groupby(entries[:period])]
    return [entry | {"repeat": count} if count > 1 else entry for entry, count in runs]


def _local_and_global(model: ModelConfig) -> tuple[PatternEntry, PatternEntry]:
    entries: dict[str, PatternEntry] = {"local": {}, "global": {"sliding_window": None, "local_rotary_base": None}}
    if model.no_rope_layers:
        entries[model.no_rope_layers]["position_embedding_type"] = "none"
    return entries["local"], entries["global"]


def with_entry(model: ModelConfig, entry: PatternEntry) -> ModelConfig:
    """Return the flat keys with those of a pattern's entry in their place.

    `model.options` holds the options of `model.attention`, so a layer with another mixer does not inherit those.
    """
    overrides = {key: value for key, value in entry.items() if key not in ("repeat", "options")}
    if not overrides and "options" not in entry:
        return model
    options = dict(model.options or {})
    if entry.get("attention", model.attention) != model.attention:
        for option in fields(ATTENTIONS[model.attention]):
            options.pop(option.name, None)
    options |= entry.get("options") or {}
    return parse(ModelConfig, asdict(model) | overrides | {"options": options or None}, "model.")


def ignored_keys(model: ModelConfig, registry: ClassRegistry) -> list[str]:
    """Return the keys that `model` sets, that some part in `registry` obeys, and that the chosen part does not."""
    obeyed = registry[registry.name_in(model)].keys
    of_any_part = dict.fromkeys(key for part in registry.values() for key in part.keys)
    return [key for key in of_any_part if key not in obeyed and getattr(model, key) not in neutral_values(key)]


def layer_keys(model: ModelConfig, entry: PatternEntry) -> ModelConfig:
    """Return the flat keys that a layer is built from. Those that are meant for other mixers are turned off."""
    layer = with_entry(model, entry)
    turned_off = {key: neutral_values(key)[0] for key in ignored_keys(layer, ATTENTIONS)}
    return replace(layer, **turned_off) if turned_off else layer


def with_default_options(model: ModelConfig) -> ModelConfig:
    """Spell out every option of the chosen parts, so that a default which changes later cannot change a stored run."""
    entries: list[str | PatternEntry] = []
    for entry in model.pattern_entries:
        mixer = entry.get("attention", model.attention)
        if mixer != model.attention and isinstance(mixer, str) and isinstance(entry.get("options") or {}, Mapping):
            options = with_defaults(replace(model, attention=mixer, options=entry.get("options")), ATTENTIONS)
            entry = entry | {"options": options} if options else entry
        entries.append(entry)
    return replace(model, options=with_defaults(model, *PARTS), layer_pattern=entries or None)


def pattern_problems(model: ModelConfig) -> Iterator[str]:
    """Yield the reasons why `model.layer_pattern` cannot be expanded into layers."""
    if model.layer_pattern is None:
        return
    if model.global_layer_every:
        yield "model.global_layer_every is a layer pattern too; set it to null, or leave model.layer_pattern out"
        return
    problems = [
        f"in model.layer_pattern.{number}, {problem.replace('model.options.', 'options.')}"
        for number, entry in enumerate(model.pattern_entries)
        for problem in _entry_problems(model, entry)
    ]
    yield from problems
    if problems:
        return
    period = sum(entry.get("repeat", 1) for entry in model.pattern_entries)
    if model.num_layers % period:
        yield (
            f"model.layer_pattern has {period} layers, which do not repeat evenly into model.num_layers="
            f"{model.num_layers}; for model.num_layers, {nearest_multiples(model.num_layers, period)}; "
            f"or give a pattern of all {model.num_layers} layers"
        )
    mixers = {entry.get("attention", model.attention) for entry in model.pattern_entries}
    if model.attention not in (*mixers, ModelConfig.attention):
        yield f"model.attention={model.attention} is in no layer of model.layer_pattern; leave it out"


def _entry_problems(model: ModelConfig, entry: PatternEntry) -> Iterator[str]:
    if unknown := [str(key) for key in entry if key not in ("repeat", *LAYER_OPTIONS)]:
        yield f"a layer cannot have its own {' or '.join(unknown)}; it may set repeat, {', '.join(LAYER_OPTIONS)}"
        return
    repeat = entry.get("repeat", 1)
    if type(repeat) is not int or repeat < 1:
        yield f"repeat must be a whole number (at least 1), not {repeat!r}"
    if not isinstance(entry.get("options") or {}, Mapping):
        yield f"options must be a mapping, not {entry['options']!r}"
        return
    try:
        layer = with_entry(model, entry)
    except UserError as error:
        yield from error.problems
        return
    yield from choice_problems(replace(layer, options=entry.get("options")), ATTENTIONS)
    position_types = {model.position_embedding_type, layer.position_embedding_type}
    if len(position_types) > 1 and position_types != {"rope", "none"}:
        yield "position_embedding_type can only turn RoPE on or off; use rope or none, here and in the model's own key"
    if model.has_attention_bias and layer.num_attention_heads != model.num_attention_heads:
        yield f"all layers share the {model.position_embedding_type} bias, so they need the same num_attention_heads"
