"""Translating between our model options and a family's config.json, and finding a family that can express a model.

This module does not import torch.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from itertools import cycle
from typing import Any, NamedTuple

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import (
    COMPUTATION_OPTIONS,
    OPTIONS_BY_SCALING,
    SCALING_OPTIONS,
    TRAINING_OPTIONS,
    ModelConfig,
)
from shardwright.conf.parse import flatten, parse
from shardwright.conf.schema import ParallelConfig
from shardwright.convert.canonical import canonical
from shardwright.convert.config_conflicts import conflicts, layer_type_conflicts
from shardwright.convert.families import FAMILIES, hybrid
from shardwright.convert.families.deepseek_v3 import MTP_PROJECTION
from shardwright.convert.families.table import ChoiceKey, Family, Json, OptionKey, rope_scaling_key
from shardwright.convert.safetensors_header import read_header
from shardwright.convert.towers import TEXT_MODEL_TYPES, text_config
from shardwright.errors import UserError, refuse
from shardwright.files import read_json
from shardwright.models.checks import model_problems
from shardwright.models.mixers.linear_attention import DeltaNetKind
from shardwright.models.pattern import one_period, with_default_options
from shardwright.models.spec import model_spec
from shardwright.store.url_path import AnyPath

CONFIG = "config.json"
_DEFAULT_CONTEXT = 2048
_SCALING_PREFIX = "rope_scaling."
# These options do not change what a trained model computes, so a family need not be able to express them.
_TRAINING_ONLY_OPTIONS = (
    *TRAINING_OPTIONS,
    "init_method_std",
    "moe_dropout",
    "moe_capacity_factor",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_bias_update_rate",
    "mtp_loss_scaling_factor",
)
# These model types are a family under another name.
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
# Some releases of transformers write these other names for keys of our tables.
_SYNONYMS = {
    "num_experts": "num_local_experts",
    "rope_scaling.rope_type": "rope_scaling.type",
}
# GPT-NeoX's keys have these other names only among the nested RoPE settings.
_NESTED_SYNONYMS = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}


class ImportedConfig(NamedTuple):
    """What another library's config says about a model, in our terms."""

    family: Family
    model: ModelConfig
    context: int  # The model is made for this sequence length.


def read_config(path: AnyPath) -> ImportedConfig:
    """Read a Hugging Face config.json. Of a model with a vision tower, this reads the text model."""
    config = text_config(read_json(path))
    model_type = str(config.get("model_type"))
    family = FAMILIES.get(_SAME_ARCHITECTURE.get(model_type, model_type))
    if family is None:
        raise UserError(
            f"{path} has the model_type {config.get('model_type')!r}. The families that convert are "
            f"{', '.join([*FAMILIES, *_SAME_ARCHITECTURE, *TEXT_MODEL_TYPES])}."
        )
    _, model, context = parse_config(config, family, str(path))
    if model.mtp_num_layers and not _has_tensor(path.parent, MTP_PROJECTION.format(n=model.num_layers) + ".weight"):
        model = replace(model, mtp_num_layers=0)  # transformers saves the number of MTP layers without their weights.
    return ImportedConfig(family, model, context)


def parse_config(config: Json, family: Family, where: str) -> ImportedConfig:
    """Translate a config of `family` into our options. Errors name `where`, and use the config's own keys."""
    config = family.reading(config)
    values = _with_table_keys(config)
    options, problems = _to_options(values, family)
    quantization = config.get("quantization_config")
    if quantization and not (isinstance(quantization, dict) and quantization.get("quant_method") in ("fp8", "mxfp4")):
        problems.append("quantization_config is neither block fp8 nor MXFP4; use the unquantized model")
    problems += conflicts(config, values, family)
    if family.linear_layer:
        problems += hybrid.layer_type_problems(config)
    else:
        problems += layer_type_conflicts(config.get("layer_types"), options)
    required = [option for option in family.requires if option != "layer_pattern"]
    problems += [f"{_key_of(option, family)} must be above 0" for option in required if not options[option]]
    problems += _moe_problems(options, family)
    context = options.get("max_position_embeddings") or config.get("max_position_embeddings", _DEFAULT_CONTEXT)
    if type(context) is not int or context < 1:
        problems.append(f"max_position_embeddings (or n_positions) must be a whole number, not {context!r}")
    heading = f"{where} has settings that shardwright lacks, or wrong ones. Mend them, or choose another model"
    refuse(heading, problems)
    try:
        model = parse(ModelConfig, options)
    except UserError as error:
        refuse(heading, [_with_config_key(problem, family) for problem in error.problems])
    if model.vocab_size is None:
        refuse(heading, ["vocab_size is missing"])
    refuse(heading, [_with_linear_key(problem, family) for problem in model_problems(model, ParallelConfig())])
    return ImportedConfig(family, with_default_options(model), context)


def _key_of(option: str, family: Family) -> str:
    """Return the first key of the family's config that sets one of our options."""
    return next(key for key, rule in family.keys.items() if isinstance(rule, OptionKey) and rule.option == option)


def _with_config_key(problem: str, family: Family) -> str:
    """Replace the name of our option, with which a problem begins, with the family's key."""
    option, complaint = problem.split(" ", 1)
    return f"{_key_of(option, family)} {complaint}"


def _with_linear_key(problem: str, family: Family) -> str:
    """Name an option of the linear attention layers by the family's key, if a problem begins with one."""
    for key, rule in family.keys.items():
        if isinstance(rule, OptionKey) and rule.option.startswith(hybrid.PREFIX):
            option = re.escape(rule.option.removeprefix(hybrid.PREFIX))
            problem = re.sub(rf"^in model\.layer_pattern\.\d+, options\.{option}\b", key, problem)
    return problem


def _has_tensor(folder: AnyPath, name: str) -> bool:
    """Look for a tensor in a folder's safetensors files. A damaged one is skipped, and named when it is read."""
    for path in folder.iterdir():
        if path.suffix.lower() == ".safetensors":
            with suppress(UserError, FileNotFoundError):
                if name in read_header(path):
                    return True
    return False


def _moe_problems(options: Mapping[str, Any], family: Family) -> Iterator[str]:
    """Yield the MoE problems for which our usual checks would name options that the config does not have."""
    if options.get("num_moe_experts") == 1 and options.get("moe_router"):
        yield f"{_key_of('num_moe_experts', family)} is 1, and an MoE model needs at least 2"
    elif options.get("moe_top_k") == 1 and options.get("moe_renormalize"):
        yield "num_experts_per_tok is 1 with weights that sum to 1, so the router could not learn; we need at least 2"


def _with_table_keys(config: Mapping[str, Any]) -> Json:
    """Respell a config of transformers 4 or 5 with the keys of our tables, in which RoPE's settings are flat."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        rope = {"rope_type": rope}
    values = dict(config)
    for key, value in rope.items():
        is_top_level = key in ("rope_theta", "partial_rotary_factor")
        values[key if is_top_level else _SCALING_PREFIX + key] = value
    for key, synonym in _NESTED_SYNONYMS.items():
        if synonym in rope:
            values[key] = rope[synonym]
    for key, synonym in _SYNONYMS.items():
        if synonym in values and key not in values:
            values[key] = values[synonym]
    # Settings that are null, or that this type of scaling ignores, are dropped.
    in_use = {"rope_type", *_keys_of_scaling(values.get("rope_scaling.rope_type"))}
    return {
        key: value
        for key, value in values.items()
        if not key.startswith(_SCALING_PREFIX) or (key.removeprefix(_SCALING_PREFIX) in in_use and value is not None)
    }


def _keys_of_scaling(scaling_type: object) -> list[str]:
    """List the keys within `rope_scaling` that a type of scaling uses. Any other JSON value has none."""
    for known_type, options in OPTIONS_BY_SCALING.items():
        if scaling_type == known_type:
            return ["factor", *map(rope_scaling_key, options)]
    return []


def _to_options(values: Mapping[str, Any], family: Family) -> tuple[Json, list[str]]:
    """Apply the family's table to a config's values. Return our model options, and the problems with the values."""
    options: Json = {"hidden_dropout": 0.0, **family.options}
    set_by_choices: Json = {}
    key_that_set: dict[str, str] = {}
    problems = []
    for key, rule in family.keys.items():
        value = values.get(key, rule.default)
        if isinstance(rule, ChoiceKey):
            if value in list(rule.meanings):  # The value may be unhashable.
                set_by_choices |= rule.meanings[value]
            else:
                problems.append(f"{key} is {json.dumps(value)}, not {' or '.join(map(json.dumps, rule.meanings))}")
        else:
            if rule.option in key_that_set and rule.option not in TRAINING_OPTIONS and options[rule.option] != value:
                problems.append(f"{key} differs from {key_that_set[rule.option]}")
            options[rule.option] = value
            key_that_set[rule.option] = key
    if family.linear_layer:
        options["layer_pattern"] = hybrid.pattern_of(_pop_prefixed(options, hybrid.PREFIX), family)
    nested_options = _pop_prefixed(options, "options.")
    return options | set_by_choices | {"options": nested_options or None}, problems


def _pop_prefixed(values: Json, prefix: str) -> Json:
    """Remove the keys that start with `prefix` from `values`, and return them without it."""
    return {key.removeprefix(prefix): values.pop(key) for key in list(values) if key.startswith(prefix)}


def without_mtp_layers(model: ModelConfig) -> ModelConfig:
    return replace(model, mtp_num_layers=0, mtp_loss_scaling_factor=ModelConfig.mtp_loss_scaling_factor)


def table_values(model: ModelConfig, family: Family) -> Json:
    """Return a value for every key of the family's table, so that no release of transformers assumes a default.

    The values describe `model` only if the family can express it.
    """
    model = canonical(model)
    options = flatten(asdict(model)) | (hybrid.linear_options(model, family) if family.linear_layer else {})
    values = {}
    for key, rule in family.keys.items():
        if isinstance(rule, OptionKey):
            value = options.get(rule.option, rule.default)
            if isinstance(value, float) and value.is_integer() and isinstance(rule.default, int):
                value = int(value)  # transformers checks the type.
            values[key] = value
        else:
            fitting = (choice for choice, meaning in rule.meanings.items() if meaning.items() <= options.items())
            values[key] = next(fitting, rule.default)
    return values


def write_config(model: ModelConfig, family: Family, context: int) -> Json:
    """Build a model's config.json with the keys of transformers 4.

    transformers 5 reads those too, while 4 would silently ignore the `rope_parameters` of 5.
    """
    values = table_values(model, family)
    scaling = _pop_prefixed(values, _SCALING_PREFIX)
    if scaling:
        in_use = {key: scaling[key] for key in _keys_of_scaling(scaling["rope_type"]) if scaling[key] is not None}
        values["rope_scaling"] = (in_use | {"rope_type": scaling["rope_type"]}) if in_use else None
    if scaling or family.linear_layer:
        values["max_position_embeddings"] = context
    return {"architectures": [family.architecture], "model_type": family.name, **family.writing(values, model)}


def obstacles(model: ModelConfig, family: Family) -> list[str]:
    """List the options that keep a family from expressing a model.

    They are those that do not survive a round trip through the family's config. A new option is therefore refused
    until a table has it.
    """
    original = canonical(model)
    options, _ = _to_options(table_values(model, family), family)
    round_trip = canonical(ModelConfig(**options))
    problems = []
    ignored = {*COMPUTATION_OPTIONS, *_TRAINING_ONLY_OPTIONS}
    scaling_type = _rope_scaling_type(original)
    if scaling_type and scaling_type != _rope_scaling_type(round_trip):
        # This counts as one obstacle, however many options the scaling has.
        problems.append(f"model.rotary_scaling_type={scaling_type} (it has no such RoPE scaling)")
        ignored |= {"rotary_scaling_factor", *SCALING_OPTIONS}
    for option in fields(ModelConfig):
        before = getattr(original, option.name)
        after = getattr(round_trip, option.name)
        if option.name == "layer_pattern" and before != after:
            problems.append(_pattern_obstacle(original, round_trip))
        elif option.name not in ignored and before != after:
            problems.append(f"model.{option.name}={spell(before)} (it has {spell(after)})")
    for name in family.requires:
        if not getattr(original, name):
            problems.append(f"model.{name}={spell(getattr(original, name))} (it needs one)")
    if family.heads_divide_hidden and model.hidden_size % model.num_attention_heads:
        problems.append(f"model.num_attention_heads={model.num_attention_heads} (it must divide the hidden size)")
    if "moe_router" in family.options and not model_spec(model).moe_layers:
        problems.append("model.num_moe_experts=1 (it is an MoE model)")
    return problems


def _pattern_obstacle(original: ModelConfig, round_trip: ModelConfig) -> str:
    """Describe the first way in which a family's layers differ from a model's."""
    for number, entries in enumerate(zip(cycle(one_period(original)), cycle(one_period(round_trip)), strict=False)):
        ours, theirs = map(flatten, entries)
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                ours_text, theirs_text = (
                    spell(entry.get(key, getattr(original, key, None))) for entry in (ours, theirs)
                )
                return f"model.layer_pattern, with {key}={ours_text} in layer {number} (it has {theirs_text})"
        if number == original.num_layers:
            break
    return "model.layer_pattern"


def _rope_scaling_type(model: ModelConfig) -> str | None:
    return model.rotary_scaling_type if model.rotary_scaling_factor else None


def can_express(model: ModelConfig, families: Iterable[Family]) -> bool:
    """Tell whether any of the families computes what `model` does."""
    return any(not obstacles(model, family) for family in families)


def nearest_family(model: ModelConfig, families: Iterable[Family]) -> Family:
    """Return the first of the families with the fewest obstacles. For a hybrid, the hybrid families come first."""
    is_hybrid = any(isinstance(layer.mixer, DeltaNetKind) for layer in model_spec(model).layers)
    return min(families, key=lambda family: (is_hybrid and not family.linear_layer, len(obstacles(model, family))))


def choose_family(model: ModelConfig, families: Iterable[Family], format_name: str) -> Family:
    """Return the first family that computes what `model` does, or refuse with the nearest one's obstacles."""
    family = nearest_family(model, families)
    refuse(
        f"{format_name} cannot express this model, which `generate` and `evaluate` run as it is. For the nearest "
        f"architecture, {family.name}, these options are in the way",
        obstacles(model, family),
    )
    return family
