"""Between a model's options and a family's config.json. No torch here."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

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
from shardwright.convert.config_conflicts import conflicts, layer_type_conflicts
from shardwright.convert.families import FAMILIES
from shardwright.convert.families.deepseek_v3 import MTP_PROJECTION
from shardwright.convert.families.table import Choice, Family, Key, scaling_key
from shardwright.errors import UserError, refuse
from shardwright.files import read_json
from shardwright.models.checks import model_problems
from shardwright.registry import PARTS, with_defaults

CONFIG = "config.json"
_SCALING = "rope_scaling."
_ONLY_IN_TRAINING = (
    *TRAINING_OPTIONS,
    "init_method_std",
    "moe_dropout",
    "moe_capacity_factor",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_bias_update_rate",
    "mtp_loss_scaling_factor",
)
# The names that some release of transformers writes for a key of our tables.
_SYNONYMS = {
    "num_experts": "num_local_experts",
    "rope_scaling.rope_type": "rope_scaling.type",
}
# GPT-NeoX has these under the second name only among the nested ones.
_NESTED_SYNONYMS = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}


def read_config(path: Path) -> tuple[Family, ModelConfig, int]:
    """The family, the model and the length of its context."""
    config = read_json(path)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise UserError(
            f"{path} has the model_type {config.get('model_type')!r}. The families that convert are "
            f"{', '.join(FAMILIES)}."
        )
    model, context = model_of(config, family, str(path))
    if model.mtp_num_layers and not _has_tensor(path.parent, MTP_PROJECTION.format(n=model.num_layers) + ".weight"):
        model = replace(model, mtp_num_layers=0)  # transformers saves the number without the layers
    return family, model, context


def model_of(config: dict[str, Any], family: Family, where: str) -> tuple[ModelConfig, int]:
    """And the length of its context."""
    values = _flat(config := family.reading(config))
    options, problems = _options(values, family)
    quantization = config.get("quantization_config")
    if quantization and not (isinstance(quantization, dict) and quantization.get("quant_method") in ("fp8", "mxfp4")):
        problems.append("quantization_config is neither block fp8 nor MXFP4; use the unquantized model")
    problems += conflicts(config, values, family)
    problems += layer_type_conflicts(config.get("layer_types"), options)
    theirs = {rule.option: key for key, rule in reversed([*family.keys.items()]) if isinstance(rule, Key)}
    problems += [f"{theirs[option]} must be above 0" for option in family.requires if not options[option]]
    problems += _moe_problems(options, family)
    context = options.get("max_position_embeddings") or config.get("max_position_embeddings", 2048)
    if type(context) is not int or context < 1:
        problems.append(f"max_position_embeddings (or n_positions) must be a whole number, not {context!r}")
    heading = f"{where} has settings that shardwright lacks, or wrong ones. Mend them, or choose another model"
    refuse(heading, problems)
    try:
        model = parse(ModelConfig, options)
    except UserError as error:
        refuse(heading, [f"{theirs[option]} {rest}" for option, rest in (p.split(" ", 1) for p in error.problems)])
    if model.vocab_size is None:
        refuse(heading, ["vocab_size is missing"])
    refuse(heading, list(model_problems(model, ParallelConfig())))
    return replace(model, options=with_defaults(model, *PARTS)), context


def _has_tensor(folder: Path, name: str) -> bool:
    """In its safetensors files. Those that are damaged are named when the weights are read."""
    for path in (path for path in folder.iterdir() if path.suffix.lower() == ".safetensors"):
        with suppress(SafetensorError, OSError), safe_open(path, "np") as file:
            if name in file.offset_keys():
                return True
    return False


def _moe_problems(options: Mapping[str, Any], family: Family) -> Iterator[str]:
    """In the config's own words, where our checks would name options that it lacks."""
    if options.get("num_moe_experts") == 1 and options.get("moe_router"):
        key = next(key for key, rule in family.keys.items() if rule[0] == "num_moe_experts")
        yield f"{key} is 1, and an MoE model needs at least 2"
    elif options.get("moe_top_k") == 1 and options.get("moe_renormalize"):
        yield "num_experts_per_tok is 1 with weights that sum to 1, so the router could not learn; we need at least 2"


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys as our tables spell them, from those of transformers 4 or 5."""
    values, rope = dict(config), config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope if isinstance(rope, dict) else {"rope_type": rope}
    for key, value in rope.items():
        values[key if key in ("rope_theta", "partial_rotary_factor") else _SCALING + key] = value
    values |= {key: rope[synonym] for key, synonym in _NESTED_SYNONYMS.items() if synonym in rope}
    for key, synonym in _SYNONYMS.items():
        if synonym in values and key not in values:
            values[key] = values[synonym]
    own = {"rope_type", *_scaling_keys(values.get(f"{_SCALING}rope_type"))}
    return {
        key: value
        for key, value in values.items()
        if not key.startswith(_SCALING) or (key.removeprefix(_SCALING) in own and value is not None)
    }


def _scaling_keys(kind: object) -> list[str]:
    return ["factor", *map(scaling_key, OPTIONS_BY_SCALING[kind])] if kind in [*OPTIONS_BY_SCALING] else []  # type: ignore[index]


def _options(values: Mapping[str, Any], family: Family) -> tuple[dict[str, Any], list[str]]:
    options: dict[str, Any] = {"hidden_dropout": 0.0, **family.options}
    chosen: dict[str, Any] = {}
    givers: dict[str, str] = {}
    problems = []
    for key, rule in family.keys.items():
        value = values.get(key, rule.default)
        if isinstance(rule, Choice):
            if value in list(rule.meanings):
                chosen |= rule.meanings[value]
            else:
                problems.append(f"{key} is {json.dumps(value)}, not {' or '.join(map(json.dumps, rule.meanings))}")
            continue
        if rule.option in givers and rule.option not in TRAINING_OPTIONS and options[rule.option] != value:
            problems.append(f"{key} differs from {givers[rule.option]}")
        options[rule.option], givers[rule.option] = value, key
    own = {key.removeprefix("options."): options.pop(key) for key in list(options) if key.startswith("options.")}
    return options | chosen | {"options": own or None}, problems


def _function(model: ModelConfig) -> ModelConfig:
    """The same model, in the one spelling that all models which compute the same have."""
    spelled: dict[str, Any] = {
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
        spelled["local_rotary_base"] = model.local_rotary_base or model.rotary_base
    if model.moe_layers:
        spelled |= {"moe_router": model.router, "moe_ffn_hidden_size": model.expert_width}
        spelled["moe_dense_layers"] = model.moe_layers.start
        if not model.has_dense_mlp:
            spelled["ffn_hidden_size"] = model.expert_width
    return replace(model, **spelled)


def table_values(model: ModelConfig, family: Family) -> dict[str, Any]:
    """Every key, so that no release of transformers is left to assume one. They mean `model` only if it fits."""
    options, values = flatten(asdict(_function(model))), {}
    for key, rule in family.keys.items():
        if isinstance(rule, Key):
            value = options.get(rule.option, rule.default)
            is_whole = isinstance(value, float) and isinstance(rule.default, int) and value.is_integer()
            values[key] = int(value) if is_whole else value  # transformers checks the type
        else:
            fitting = (value for value, meaning in rule.meanings.items() if meaning.items() <= options.items())
            values[key] = next(fitting, rule.default)
    return values


def write_config(model: ModelConfig, family: Family, context: int) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too. 4 would pass over 5's `rope_parameters` in silence."""
    values = table_values(model, family)
    scaling = {key.removeprefix(_SCALING): values.pop(key) for key in list(values) if key.startswith(_SCALING)}
    if scaling:
        kept = {key: scaling[key] for key in _scaling_keys(scaling["rope_type"]) if scaling[key] is not None}
        values["rope_scaling"] = kept | {"rope_type": scaling["rope_type"]} if kept else None
        values["max_position_embeddings"] = context
    return {"architectures": [family.architecture], "model_type": family.name, **family.writing(values, model)}


def obstacles(model: ModelConfig, family: Family) -> list[str]:
    """The options that would not come back from the family's config. So an option is refused until a table has it."""
    ours, back = _function(model), _function(ModelConfig(**_options(table_values(model, family), family)[0]))
    found, unlisted = [], [*COMPUTATION_OPTIONS, *_ONLY_IN_TRAINING]
    scaling, kept = ((side.rotary_scaling_factor and side.rotary_scaling_type) for side in (ours, back))
    if scaling and scaling != kept:  # one obstacle, however many options it has
        found.append(f"model.rotary_scaling_type={scaling} (it has no such RoPE scaling)")
        unlisted += ["rotary_scaling_factor", *SCALING_OPTIONS]
    found += [
        f"model.{name}={spell(getattr(ours, name))} (it has {spell(getattr(back, name))})"
        for name in (option.name for option in fields(ModelConfig))
        if name not in unlisted and getattr(ours, name) != getattr(back, name)
    ]
    found += [
        f"model.{name}={spell(getattr(ours, name))} (it needs one)"
        for name in family.requires
        if not getattr(ours, name)
    ]
    if family.heads_divide_hidden and model.hidden_size % model.num_attention_heads:
        found.append(f"model.num_attention_heads={model.num_attention_heads} (it must divide the hidden size)")
    if "moe_router" in family.options and not model.moe_layers:
        found.append("model.num_moe_experts=1 (it is an MoE model)")
    return found


def nearest_family(model: ModelConfig, families: Iterable[Family]) -> Family:
    """The first of those with the fewest obstacles."""
    return min(families, key=lambda family: len(obstacles(model, family)))


def choose_family(model: ModelConfig, families: Iterable[Family], target: str) -> Family:
    """The first that computes what `model` does."""
    family = nearest_family(model, families)
    refuse(
        f"{target} cannot express this model, which `generate` and `evaluate` run as it is. For the nearest "
        f"architecture, {family.name}, these options are in the way",
        obstacles(model, family),
    )
    return family
