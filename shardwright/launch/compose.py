"""Turning what Hydra has composed into a typed config, with absolute paths, a length and a run folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwright.conf.identity import run_name
from shardwright.conf.launch_checks import refuse_remote_cache
from shardwright.conf.parse import REQUIRED, as_sequence, defaults, parse
from shardwright.conf.schema import Config
from shardwright.conf.stages import StageEntry, with_length
from shardwright.convert.hub import is_hub_name
from shardwright.data.storage import absolute
from shardwright.data.tasks.entries import TaskEntry
from shardwright.errors import UserError
from shardwright.launch.hydra_errors import explain, key_of
from shardwright.launch.written import written_values
from shardwright.models.pattern import with_default_options
from shardwright.plugins import load_plugins
from shardwright.registry import OPTIMIZERS, RECIPES, with_defaults
from shardwright.store.url_path import path_of
from shardwright.urls import set_secrets_aside

# Hydra gets the schema without types, so that it accepts anything and `parse` can report all mistakes at once.
_SCHEMA = defaults(Config)
_SCHEMA["data"]["path"] = REQUIRED  # The `data` presets decide it. Merged over a value, their ??? would be lost.
ConfigStore.instance().store(name="schema", node=_SCHEMA)


def read_config(
    composed: DictConfig, hydra_config: Any, varied: Sequence[str] | None = None
) -> tuple[Config, set[str]]:
    """Return the typed config with its run folder, and the keys, groups and `exp=NAME` that the user gave.

    A key is given on the command line or in a file of the user's. Only the command line names the run.
    With the keys that a sweep has `varied`, the folder is the sweep's.
    """
    config = parse(Config, set_secrets_aside(_plain_values(composed)))
    config = _with_absolute_paths(config)
    refuse_remote_cache(config)
    load_plugins(config.plugins)
    config = _with_option_defaults(config)

    command_line_keys = set(map(key_of, hydra_config.overrides.task))
    file_values = written_values(hydra_config)
    config = _with_one_length(config, command_line_keys, file_values)

    experiment = "default"
    if "exp" not in (varied or ()):
        experiment = Path(hydra_config.runtime.choices.get("exp") or "default").name
    config = _with_run_folder(config, _default_name(config, hydra_config, experiment, command_line_keys, varied))
    return config, {*command_line_keys, *file_values, f"exp={experiment}"}


def _plain_values(composed: DictConfig) -> Any:
    """Convert the composed config to dictionaries, with its interpolations resolved."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(explain(error)) from None
    if "exp" in values:
        raise UserError(
            "the experiment's file would change nothing. Its very first line, with no byte order mark or `---` "
            "before it, must be: # @package _global_"
        )
    return values


def _with_absolute_paths(config: Config) -> Config:
    """Make all paths absolute, so that two spellings name one run, and config.yaml means the same from any folder."""
    data = config.data
    # The tokenizer and `init_from` may also be Hugging Face names.
    is_local_tokenizer = data.tokenizer and (
        Path(data.tokenizer).expanduser().exists() or data.tokenizer.startswith((".", "~"))
    )
    data = replace(
        data,
        path=_absolute_paths(data.path),
        val_path=_absolute_paths(data.val_path),
        cache_dir=_absolute_paths(data.cache_dir),
        tokenizer=_absolute_paths(data.tokenizer) if is_local_tokenizer else data.tokenizer,
    )
    return replace(
        config,
        data=data,
        retrieval=replace(config.retrieval, path=_absolute_paths(config.retrieval.path)),
        stages=[_stage_with_absolute_paths(stage) for stage in config.stages or ()] or None,
        eval=replace(config.eval, tasks=_absolute_tasks(config.eval.tasks)),
        init_from=config.init_from if is_hub_name(config.init_from or "") else _model_path(config.init_from),
        resume_from=_model_path(config.resume_from),
    )


def _model_path(location: str | None) -> str | None:
    return location and absolute(str(path_of(location)))


def _absolute_paths(paths: Any) -> Any:
    """Make a path, or each path of a list, absolute. None stays None."""
    if isinstance(paths, list):
        return [absolute(path) for path in paths]
    return absolute(paths) if paths else paths


def _absolute_tasks(entries: Any) -> Any:
    """Make the paths among the entries of `eval.tasks` absolute, and leave the names."""
    if isinstance(entries, list):
        return [_absolute_tasks(entry) for entry in entries]
    return entries and str(TaskEntry.parse(entries))


def _stage_with_absolute_paths(stage: StageEntry) -> StageEntry:
    """Make a stage's `data.path` absolute. Stages have not been checked yet, so any other value is left as it is."""
    data = stage.get("data")
    if isinstance(data, dict) and all(isinstance(path, str) for path in as_sequence(data.get("path"))):
        return stage | {"data": data | {"path": _absolute_paths(data["path"])}}
    return stage


def _with_option_defaults(config: Config) -> Config:
    """Spell out all options of the chosen model parts, optimizer and recipe."""
    return replace(
        config,
        model=with_default_options(config.model),
        optim=replace(config.optim, options=with_defaults(config.optim, OPTIMIZERS)),
        recipe_options=with_defaults(config, RECIPES),
    )


def _with_one_length(config: Config, command_line_keys: set[str], file_values: dict[str, Any]) -> Config:
    """Derive `train.steps` from the stages or from `train.tokens`, and refuse a given one that would have no effect.

    The command line may still replace a file's `train.steps` with another kind of length.
    """
    derived = with_length(config)
    files_disagree = (
        "train.steps" in file_values
        and (file_values.get("stages") or file_values.get("train.tokens"))
        and derived.train.steps != config.train.steps
    )
    train = config.train
    if ("train.steps" in command_line_keys or files_disagree) and (config.stages or train.tokens or train.epochs):
        other_key = "train.tokens" if train.tokens else "train.epochs"
        instead = "change a stage's length, as in stages.0.steps=N" if config.stages else f"set {other_key}=null"
        raise UserError(
            f"train.steps has no effect here, since the run's length is given otherwise; leave it out, or {instead}"
        )
    return derived


def _default_name(
    config: Config, hydra_config: Any, experiment: str, command_line_keys: set[str], varied: Sequence[str] | None
) -> str:
    """Name the run after its experiment, and the presets and keys of the command line that a sweep does not vary."""
    fixed_keys = command_line_keys - set(varied or ())
    presets = {group: preset for group, preset in hydra_config.runtime.choices.items() if group in fixed_keys}
    if "~moe" in hydra_config.overrides.task:
        presets["moe"] = "none"
    return run_name(config, experiment, presets, fixed_keys - set(presets), varied)


def _with_run_folder(config: Config, default_name: str) -> Config:
    """Fill in `run.name` and `run.dir`, each from the other or else from `default_name`."""
    run = config.run
    if run.name and ("/" in run.name or run.name in (".", "..")):
        raise UserError(f"run.name={run.name} must be a plain name. Give a path as run.dir.")
    name = run.name or (path_of(run.dir).name if run.dir else default_name)
    folder = path_of(run.dir or f"runs/{name}")
    return replace(config, run=replace(run, name=name, dir=str(folder)))
