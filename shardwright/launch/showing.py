"""Printing a run's config for `--cfg job`.

Hydra's own `--cfg` would print what it has composed, before that is checked or has the model of `init_from`.
"""

import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import yaml

from shardwright.conf.advice import spell
from shardwright.conf.parse import REQUIRED, unknown_key
from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.launch.checks import check_stages
from shardwright.launch.inherit import resolve_models
from shardwright.launch.length import with_counted_length

NO_DATA = "not given"  # This stands for `data.path` in a command that needs no data.


def split_request(arguments: Sequence[str]) -> tuple[list[str], str | None]:
    """Return Hydra's arguments, and the key to show: empty for the whole config, and None without `--cfg job`."""
    rest, kind = _without_option(arguments, "--cfg", "-c")
    if kind != "job":
        return list(arguments), None
    if {"-m", "--multirun"} & set(rest):
        raise UserError("--cfg job shows one run. Leave -m out, and give one trial's values.")
    rest, key = _without_option(rest, "--package", "-p")
    if key in (None, "_global_"):
        key = ""
    return [word for word in rest if word != "--resolve"], key


def _without_option(arguments: Sequence[str], long: str, short: str) -> tuple[list[str], str | None]:
    """Return the arguments without an option, and the option's value, which is None if it is not there."""
    for index, word in enumerate(arguments):
        if word.startswith(f"{long}="):
            return [*arguments[:index], *arguments[index + 1 :]], word.partition("=")[2]
        if word in (long, short) and index + 1 < len(arguments):
            return [*arguments[:index], *arguments[index + 2 :]], arguments[index + 1]
    return list(arguments), None


def show(key: str, config: Config, given: Collection[str]) -> None:
    """Print the config that a run would use. What depends on the machine or the data stays null."""
    config = with_counted_length(resolve_models(config, given), partial(print, file=sys.stderr))
    check_stages(config)
    values: Any = asdict(config)
    if str(config.data.path).endswith(f"/{NO_DATA}"):
        values["data"]["path"] = REQUIRED
    for name in key.split(".") if key else ():
        if not isinstance(values, dict) or name not in values:
            raise UserError(unknown_key(Config, key))
        values = values[name]
    if isinstance(values, dict | list):
        print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")
    else:
        print(spell(values))
