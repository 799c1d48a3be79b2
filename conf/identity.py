"""Which settings make a run the run it is: its default name, and what may not change on a resume."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import COMPUTATION_OPTIONS
from shardwright.conf.parse import flatten
from shardwright.conf.schema import DEFAULT_PRECISIONS, Config, as_list
from shardwright.errors import redacted

_RESULT_SECTIONS: tuple[str, ...] = ("seed", "recipe", "recipe_options", "init_from", "resume_from")
_RESULT_SECTIONS += ("model", "moe", "data", "retrieval", "optim")
_BATCHES = (
    "train.global_batch_size",
    "train.seq_length",
    "train.skip_steps",
    "train.ramp_batch_size",
    "train.ramp_steps",
)
_WITHOUT_RESULT = (*(f"model.{name}" for name in COMPUTATION_OPTIONS), "data.cache_dir", "data.workers")
# These say where something lies. Files may move, so `launch/start.py` has its own rules for them.
_LOCATIONS = ("init_from", "resume_from", "data.path", "data.val_path", "data.tokenizer", "retrieval.path")
_LONGEST_NAME = 120
# Beside the settings that name a run, these decide its bits with `train.deterministic`.
ROUNDING = (
    *(f"parallel.{key}" for key in ("tensor", "sequence", "context", "expert")),
    *(f"train.{key}" for key in ("micro_batch_size", "precision", "compile", "kernels", "deterministic")),
    *(f"model.{key}" for key in COMPUTATION_OPTIONS),
)


def _names_the_run(key: str, config: Config) -> bool:
    if key == "train.micro_batch_size":
        return config.model.depends_on_micro_batch
    return (key.split(".")[0] in _RESULT_SECTIONS or key in _BATCHES) and key not in _WITHOUT_RESULT


def run_name(
    config: Config,
    experiment: str,
    presets: Mapping[str, str],
    keys: Collection[str],
    varied: Sequence[str] | None = None,
) -> str:
    """The experiment, followed by those `presets` and `keys` of the command line that change results.

    A sweep's name ends with the keys that it has `varied`. A name has no character that a shell or Hydra would
    need quoted, so `resume_from=` takes it as is.
    """
    parts = [experiment]
    parts += [f"{group}_{preset}" for group, preset in sorted(presets.items()) if _names_the_run(group, config)]
    for key, value in flatten(asdict(config)).items():
        if _names_the_run(key, config) and (key in keys or key.split(".")[0] in keys):
            if key in _LOCATIONS and value:
                value = [*(PurePath(path).name for path in as_list(value)), _digest(value)]
            words = value if isinstance(value, list) else [value]
            parts.append("_".join([key.rpartition(".")[2], *map(spell, words)]))
    if varied is not None:
        parts.append("_".join(["sweep", *(key.rpartition(".")[2] for key in sorted(varied))]))
    return _safe("-".join(parts))


def trial_name(overrides: Collection[str]) -> str:
    """From all that a sweep varies, whether or not it changes results."""
    pairs = sorted(redacted(override).lstrip("+").partition("=")[::2] for override in overrides)
    return _safe("-".join(f"{key.rpartition('.')[2]}_{value}" for key, value in pairs) or "trial")


def _safe(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}_{_digest(name)}"


def changes(saved: Config, wanted: Config) -> dict[str, str]:
    """The settings that differ and change results, each with a description of the difference."""
    old, new = flatten(asdict(saved)), flatten(asdict(wanted))
    return {
        key: f"{key} was {spell(old[key])} and is now {spell(new[key])}"
        for key in new
        if old.get(key, new[key]) != new[key]
        and key not in _LOCATIONS
        and (_names_the_run(key, wanted) or key in ("train.steps", "train.precision"))
    }


def other_rounding(saved: Config, wanted: Config) -> list[str]:
    old, new = flatten(asdict(saved)), flatten(asdict(wanted))
    return [f"{key} was {spell(old[key])} and is now {spell(new[key])}" for key in ROUNDING if old[key] != new[key]]


def follows_the_device(saved: Config, wanted: Config) -> bool:
    """Whether the precision differs only as the two devices' defaults do. Version 1 did not store the device."""
    here = wanted.run.device or ""
    there = saved.run.device or ("cpu" if here == "gpu" else "gpu")
    return (saved.train.precision, wanted.train.precision) == (DEFAULT_PRECISIONS[there], DEFAULT_PRECISIONS.get(here))


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:6]
