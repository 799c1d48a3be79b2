"""The settings that identify a run: they make up its default name, and may not change when it resumes."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import COMPUTATION_OPTIONS
from shardwright.conf.parse import flatten
from shardwright.conf.schema import Config, as_list
from shardwright.errors import redacted

# A key changes a run's results if it is in one of these sections or is a batch key, and is not listed as neutral.
_RESULT_SECTIONS = (
    "seed",
    "recipe",
    "recipe_options",
    "init_from",
    "resume_from",
    "model",
    "moe",
    "data",
    "retrieval",
    "optim",
)
_BATCH_KEYS = (
    "train.global_batch_size",
    "train.seq_length",
    "train.skip_steps",
    "train.ramp_batch_size",
    "train.ramp_steps",
)
_NEUTRAL_KEYS = (*(f"model.{name}" for name in COMPUTATION_OPTIONS), "data.cache_dir", "data.workers")
# Files may move, so a resume compares their contents (`launch/continuation.py`) and not these keys.
_PATH_KEYS = ("init_from", "resume_from", "data.path", "data.val_path", "data.tokenizer", "retrieval.path")
_MAX_NAME_LENGTH = 120
# These keys change only rounding. With `train.deterministic`, they and the keys above decide every bit of a run.
ROUNDING = (
    *(f"parallel.{key}" for key in ("tensor", "sequence", "context", "expert")),
    *(f"train.{key}" for key in ("micro_batch_size", "precision", "compile", "kernels", "deterministic")),
    *(f"model.{key}" for key in COMPUTATION_OPTIONS),
)


def _changes_results(key: str, config: Config) -> bool:
    if key == "train.micro_batch_size":
        return config.model.depends_on_micro_batch
    return (_section_of(key) in _RESULT_SECTIONS or key in _BATCH_KEYS) and key not in _NEUTRAL_KEYS


def flat_settings(config: Config) -> dict[str, Any]:
    """Return a config's values by dotted key. An entry of `optim.groups` has only the keys that it sets."""
    settings = flatten(asdict(config))
    if groups := settings["optim.groups"]:
        settings["optim.groups"] = [
            {key: value for key, value in group.items() if value is not None} for group in groups
        ]
    return settings


def run_name(
    config: Config,
    experiment: str,
    presets: Mapping[str, str],
    keys: Collection[str],
    varied: Sequence[str] | None = None,
) -> str:
    """Build a run's default name: the experiment, then the command line's `presets` and `keys` that change results.

    A sweep's name ends with the keys that it has `varied`. A name has no character that a shell or Hydra would
    need quoted, so `resume_from=` takes it as is.
    """
    parts = [experiment]
    parts += [f"{group}_{preset}" for group, preset in sorted(presets.items()) if _changes_results(group, config)]
    for key, value in flat_settings(config).items():
        is_given = key in keys or _section_of(key) in keys
        if is_given and _changes_results(key, config):
            if key in _PATH_KEYS and value:
                file_names = [PurePath(path).name for path in as_list(value)]
                value = [*file_names, _digest(value)]
            words = value if isinstance(value, list) else [value]
            parts.append("_".join([_leaf_of(key), *map(spell, words)]))
    if varied is not None:
        parts.append("_".join(["sweep", *map(_leaf_of, sorted(varied))]))
    return _safe_name("-".join(parts))


def trial_name(overrides: Collection[str]) -> str:
    """Name a sweep's trial after all the `overrides` that the sweep varies, whether or not they change results."""
    settings = []
    for override in overrides:
        key, _, value = redacted(override).lstrip("+").partition("=")
        settings.append((key, value))
    return _safe_name("-".join(f"{_leaf_of(key)}_{value}" for key, value in sorted(settings)) or "trial")


def changes(saved: Config, current: Config) -> dict[str, str]:
    """Return the keys that differ between two configs and change results, each with a description of the change."""
    old = flat_settings(saved)
    new = flat_settings(current)
    descriptions = _changed_companions(saved, current)
    companion_sources = [companion.source for companion in current.companions or ()]
    for key in new:
        if key not in old or old[key] == new[key] or key in _PATH_KEYS:
            continue
        if _section_of(key) == "recipe_options" and new[key] in companion_sources:
            continue  # A companion's files may move too.
        if _changes_results(key, current) or key in ("train.steps", "train.precision"):
            descriptions[key] = describe_change(key, old[key], new[key])
    return descriptions


def _changed_companions(saved: Config, current: Config) -> dict[str, str]:
    earlier = {companion.name: companion for companion in saved.companions or ()}
    descriptions = {}
    for companion in current.companions or ():
        old = earlier.get(companion.name, companion)
        if old.digest != companion.digest:
            descriptions[f"companions.{old.name}"] = (
                f"the recipe's {old.name} at {companion.path} has other weights than the run has used, which were "
                f"at {old.path}"
            )
        elif replace(old.model, reset_attention_mask=companion.model.reset_attention_mask) != companion.model:
            descriptions[f"companions.{old.name}"] = f"the recipe's {old.name} at {companion.path} has another config"
    return descriptions


def rounding_changes(saved: Config, current: Config) -> list[str]:
    """Describe the differences between two configs that change only rounding."""
    old = flat_settings(saved)
    new = flat_settings(current)
    return [describe_change(key, old[key], new[key]) for key in ROUNDING if old[key] != new[key]]


def describe_change(subject: str, old: Any, new: Any) -> str:
    return f"{subject} was {spell(old)} and is now {spell(new)}"


def _section_of(key: str) -> str:
    return key.partition(".")[0]


def _leaf_of(key: str) -> str:
    return key.rpartition(".")[2]


def _safe_name(name: str) -> str:
    """Replace special characters and cut the name short. A digest then keeps different names apart."""
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_MAX_NAME_LENGTH]
    return name if safe == name else f"{safe}_{_digest(name)}"


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:6]
