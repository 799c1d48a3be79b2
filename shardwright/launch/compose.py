"""From what Hydra has composed to a typed config, and Hydra's errors in our words."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwright.conf.identity import run_name
from shardwright.conf.launch_checks import refuse_remote_folders
from shardwright.conf.parse import REQUIRED, as_sequence, defaults, flatten, list_keys, parse, unknown_key
from shardwright.conf.schema import Config
from shardwright.conf.stages import with_length
from shardwright.convert.hub import is_hub_name
from shardwright.data.storage import absolute
from shardwright.errors import UserError, refuse
from shardwright.launch.written import written_values
from shardwright.plugins import load_plugins
from shardwright.registry import OPTIMIZERS, PARTS, RECIPES, with_defaults
from shardwright.urls import set_secrets_aside

# Untyped, so that Hydra accepts anything and `parse` can report all mistakes at once.
_SCHEMA = defaults(Config)
_SCHEMA["data"]["path"] = REQUIRED  # left to the `data` presets: merged over a value, ??? would be lost
ConfigStore.instance().store(name="schema", node=_SCHEMA)


def read_config(composed: DictConfig, details: Any, varied: Sequence[str] | None = None) -> tuple[Config, set[str]]:
    """The typed config with its run folder, and the keys, groups and `exp=NAME` that the user gave.

    A key is given on the command line or in a file of the user's. Only the command line names the run.
    With the keys that a sweep has `varied`, the folder is the sweep's.
    """
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(explain(error)) from None
    if "exp" in values:
        raise UserError(
            "the experiment's file would change nothing. Its very first line, with no byte order mark or `---` "
            "before it, must be: # @package _global_"
        )
    config = _with_absolute_paths(parse(Config, set_secrets_aside(values)))
    refuse_remote_folders(config)
    load_plugins(config.plugins)
    model = replace(config.model, options=with_defaults(config.model, *PARTS))
    optim = replace(config.optim, options=with_defaults(config.optim, OPTIMIZERS))
    config = replace(config, model=model, optim=optim, recipe_options=with_defaults(config, RECIPES))
    given = set(map(key_of, details.overrides.task))
    written = written_values(details)
    config = _with_one_length(config, given, written)
    fixed = given - set(varied or ())
    presets = {group: preset for group, preset in details.runtime.choices.items() if group in fixed}
    if "~moe" in details.overrides.task:
        presets["moe"] = "none"
    experiment = "default" if "exp" in (varied or ()) else Path(details.runtime.choices.get("exp") or "default").name
    run = config.run
    if run.name and ("/" in run.name or run.name in (".", "..")):
        raise UserError(f"run.name={run.name} must be a plain name. Give a path as run.dir.")
    default = run_name(config, experiment, presets, fixed - set(presets), varied)
    name = run.name or (Path(run.dir).name if run.dir else default)
    given |= {*written, f"exp={experiment}"}
    return replace(config, run=replace(run, name=name, dir=str(Path(run.dir or f"runs/{name}").expanduser()))), given


def _with_one_length(config: Config, given: set[str], written: dict[str, Any]) -> Config:
    """Refuse a `train.steps` that would not act. The command line may still replace a file's with another length."""
    measured = with_length(config)
    files_disagree = (
        "train.steps" in written
        and (written.get("stages") or written.get("train.tokens"))
        and measured.train.steps != config.train.steps
    )
    if ("train.steps" in given or files_disagree) and (config.stages or config.train.tokens):
        instead = "change a stage's length, as in stages.0.steps=N" if config.stages else "set train.tokens=null"
        raise UserError(
            f"train.steps has no effect here, since the run's length is given otherwise; leave it out, or {instead}"
        )
    return measured


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def _with_absolute_paths(config: Config) -> Config:
    """So that two spellings of a path name one run, and config.yaml means the same from any folder."""

    def full(paths: Any) -> Any:
        return [absolute(path) for path in paths] if isinstance(paths, list) else paths and absolute(paths)

    data = config.data
    is_file = data.tokenizer and Path(data.tokenizer).expanduser().exists()  # or else a Hugging Face name
    data = replace(
        data,
        path=full(data.path),
        val_path=full(data.val_path),
        cache_dir=full(data.cache_dir),
        tokenizer=full(data.tokenizer) if is_file else data.tokenizer,
    )
    config = replace(config, retrieval=replace(config.retrieval, path=full(config.retrieval.path)))
    stages = [dict(stage) for stage in config.stages or ()]
    for stage in stages:
        if isinstance(own := stage.get("data"), dict) and all(isinstance(x, str) for x in as_sequence(own.get("path"))):
            stage["data"] = own | {"path": full(own["path"])}
    config = replace(config, stages=stages or None, eval=replace(config.eval, tasks=full(config.eval.tasks)))
    weights = config.init_from if is_hub_name(config.init_from or "") else full(config.init_from)
    return replace(config, data=data, init_from=weights, resume_from=full(config.resume_from))


def refuse_named_entries(arguments: Sequence[str]) -> None:
    """Hydra fails with a traceback where a list's entry is given by anything but its number."""
    for name in list_keys(Config):
        for key in map(key_of, arguments):
            if entry := re.match(rf"{re.escape(name)}\.(?!-?\d+(\.|$))[^.]*", key):
                example = f"{name}.0{key[entry.end() :]}"
                raise UserError(f"{name} is a list, so name an entry by its number from 0, as in {example}")


def _absent_keys(complaint: str) -> Iterator[str]:
    """Hydra complains of the first key that the config lacks, so look for the others too."""
    known = {*flatten(defaults(Config)), *defaults(Config)}
    # What lies below these depends on the experiment, so only Hydra knows whether it is there.
    options = [choice.options_key for choice in (*PARTS, RECIPES, OPTIMIZERS)]
    free = tuple(f"{key}." for key in (*options, *list_keys(Config)))
    for key in (match[1] for word in sys.argv[1:] if (match := re.match(r"(?!hydra\b)(\w[\w.]*)=", word))):
        if key.startswith(free):
            if f"'{key}'" in complaint:
                yield f"the experiment does not set {key}, so add it with a plus sign: +{key}=VALUE"
        elif key not in known:
            yield unknown_key(Config, key)


def explain(error: Exception) -> str:
    text = str(error).partition("Config search path:")[0].strip()
    if text.startswith("Could not override 'exp'"):
        return "an experiment is chosen with a plus sign: +exp=NAME"
    if text.startswith("Could not override"):
        refuse("the config is not valid", list(_absent_keys(text)))
    if type(error).__name__ == "OverrideParseException":
        return (
            f"Hydra cannot parse {getattr(error, 'override', '')}. Write KEY=VALUE, and quote a value with braces, "
            """commas or an equals sign for Hydra as well as the shell: 'data.path="part-{0..3}.jsonl"'"""
        )
    if isinstance(error, UnicodeDecodeError):
        return f"a config file is not UTF-8 text ({text}). Save it as UTF-8."
    return re.sub(r"\n+", "\n", text + (f": {error.__cause__}" if text.startswith("Error merging") else ""))
