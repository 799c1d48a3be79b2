"""Rewording Hydra's errors so that they name the cause and the fix."""

import re
import sys
from collections.abc import Iterator, Sequence

from shardwright.conf.parse import defaults, flatten, list_keys, unknown_key
from shardwright.conf.schema import Config
from shardwright.errors import UserError, refuse
from shardwright.registry import OPTIMIZERS, PARTS, RECIPES

_PLAIN_OVERRIDE = re.compile(r"(?!hydra\b)(\w[\w.]*)=")  # It has no + or ~, so its key must exist already.


def key_of(override: str) -> str:
    """Return the key of an override, such as `optim.lr` for `+optim.lr=0.1`."""
    return override.lstrip("+~").partition("=")[0]


def refuse_named_entries(overrides: Sequence[str]) -> None:
    """Refuse a list's entry that is given by anything but its number, for which Hydra would print a traceback."""
    for list_key in list_keys(Config):
        for key in map(key_of, overrides):
            named_entry = re.match(rf"{re.escape(list_key)}\.(?!-?\d+(\.|$))[^.]*", key)
            if named_entry:
                example = f"{list_key}.0{key[named_entry.end() :]}"
                raise UserError(f"{list_key} is a list, so name an entry by its number from 0, as in {example}")


def explain(error: Exception) -> str:
    """Return the message for an error from composing the config. For unknown keys, raise one that lists them all."""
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
    if text.startswith("Error merging"):
        text += f": {error.__cause__}"
    return re.sub(r"\n+", "\n", text)


def _absent_keys(complaint: str) -> Iterator[str]:
    """Describe every key of the command line that the config lacks. Hydra's `complaint` names only the first."""
    known_keys = {*flatten(defaults(Config)), *defaults(Config)}
    # What lies below these keys depends on the experiment, so only Hydra knows whether it is there.
    options_keys = [registry.options_key for registry in (*PARTS, RECIPES, OPTIMIZERS)]
    open_prefixes = tuple(f"{key}." for key in (*options_keys, *list_keys(Config)))
    for argument in sys.argv[1:]:
        if not _PLAIN_OVERRIDE.match(argument):
            continue
        key = key_of(argument)
        if key.startswith(open_prefixes):
            if f"'{key}'" in complaint:
                yield f"the experiment does not set {key}, so add it with a plus sign: +{key}=VALUE"
        elif key not in known_keys:
            yield unknown_key(Config, key)
