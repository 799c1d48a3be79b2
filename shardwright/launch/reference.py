"""The reference of config keys, for docs/reference.md and `--help KEY`. Nothing here imports torch.

A key's description is the docstring under its field. A line that starts with `* ` is an item of a list.
"""

import ast
import difflib
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import shardwright.plugins  # noqa: F401
from shardwright.conf.advice import spell
from shardwright.conf.model_schema import COMPUTATION_OPTIONS
from shardwright.conf.parse import describe
from shardwright.conf.schema import Config, ParameterGroup, StageLength
from shardwright.errors import UserError
from shardwright.registry import OPTIMIZERS, PARTS, RECIPES

_LIST_ENTRIES = {"stages": StageLength, "optim.groups": ParameterGroup}
# A run writes the contents of these, so the reference omits their keys.
_FILLED_IN = ("companions", "base", "model.transforms")
_WIDTH = 100
_HEADING = """\
# Reference of config keys

```sh
shardwright train --help optim.lr    # one key
shardwright train --help optim       # a section
```

Set a key with `KEY=VALUE` on the command line, or in an [experiment file](configuration.md). The defaults below are the
schema's. A preset or an experiment may set others, and `--cfg job` prints the values of your command.

`make reference` writes this page from the descriptions in the source, so do not edit it.
"""


@dataclass(frozen=True)
class KeyDescription:
    """The reference's entry for a config key, or for a section, which has neither `values` nor a `default`."""

    name: str
    meaning: str
    values: str = ""
    default: str = ""


@cache
def _field_docstrings(schema: type) -> dict[str, str]:
    """Read the docstring under each field of a dataclass from its source, since Python does not keep them."""
    docstrings = {}
    for base in filter(is_dataclass, reversed(schema.__mro__)):
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statements in pairwise(definition.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = " ".join(text.split()).replace(" * ", "\n* ")
    return docstrings


def _keys_of(schema: Any, prefix: str = "") -> Iterator[KeyDescription]:
    """Describe each field of a dataclass, followed by the keys that lie under it."""
    for field in fields(schema):
        name = prefix + field.name
        meaning = _field_docstrings(schema).get(field.name, "")
        if is_dataclass(field.type):
            yield KeyDescription(name, meaning)
            yield from _keys_of(field.type, f"{name}.")
            continue
        if prefix == "model." and field.name in COMPUTATION_OPTIONS and meaning:
            meaning += " It may change on a resume."
        values = "a list of entries or null" if name in (*_LIST_ENTRIES, *_FILLED_IN) else describe(field.type)
        if name == "base":
            values = "a mapping or null"
        default = "required" if field.default is MISSING else spell(field.default)
        yield KeyDescription(name, meaning, values, default)
        if name in _LIST_ENTRIES:
            yield from _keys_of(_LIST_ENTRIES[name], f"{name}.N.")
        yield from _options_under(name)


def _options_under(name: str) -> Iterator[KeyDescription]:
    """Describe the options of the built-in model parts, recipes or optimizers, if `name` is the key that holds them."""
    for registry in (*PARTS, RECIPES, OPTIMIZERS):
        if registry.options_key != name:
            continue
        entries_by_option: dict[KeyDescription, list[str]] = defaultdict(list)
        for entry_name, entry in sorted(registry.items()):
            if entry.__module__.startswith("shardwright."):
                for key in _keys_of(entry, f"{name}."):
                    entries_by_option[key].append(f"`{registry.key}={entry_name}`")
        for key, entries in entries_by_option.items():
            yield replace(key, meaning=f"With {' or '.join(entries)}. {key.meaning}" if key.meaning else "")


def all_keys() -> list[KeyDescription]:
    """Return every section and key, with the options of the parts that ship."""
    return list(_keys_of(Config))


def help_for(name: str) -> str:
    """Return the text of `--help NAME`: the entry of that key, followed by those of the keys under it."""
    keys = all_keys()
    query = re.sub(r"\.\d+\b", ".N", name.lstrip("+"))
    matches = [key for key in keys if f"{key.name}.".startswith(f"{query}.")]
    if matches:
        return "\n\n".join(map(_as_text, matches))
    suggestions = _similar_names(query, keys)
    hint = f"the nearest are {', '.join(suggestions[:5])}" if suggestions else "--help lists them all"
    raise UserError(f"there is no key {name}; {hint}")


def _similar_names(query: str, keys: list[KeyDescription]) -> list[str]:
    """Return the keys with the same last name, then those that are spelled alike, then those that mention `query`."""
    names = [key.name for key in keys if key.name.endswith(f".{query.rpartition('.')[2]}")]
    names += difflib.get_close_matches(query, [key.name for key in keys], cutoff=0.7)
    word = re.compile(rf"\b{re.escape(query)}\b", re.IGNORECASE)
    names += [key.name for key in keys if word.search(f"{key.name.replace('_', ' ')} {key.meaning}")]
    return list(dict.fromkeys(names))


def _as_text(key: KeyDescription) -> str:
    lines = key.meaning.splitlines()
    if key.values:
        lines += [f"Values: {key.values}", f"Default: {key.default}"]
    wrapped = (textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False) for line in lines)
    return key.name + "\n" + textwrap.indent("\n".join(wrapped), "    ")


def page() -> str:
    """Return docs/reference.md, which has a table for the top-level keys and one for each section."""
    keys = all_keys()
    section_meanings = {key.name: key.meaning for key in keys if not key.values}
    tables: dict[str, list[str]] = {title: [] for title in ("Top level", *section_meanings)}
    for key in keys:
        if key.values:
            section = key.name.partition(".")[0]
            tables[section if section in tables else "Top level"].append(_as_table_row(key))
    text = _HEADING
    for title, rows in tables.items():
        text += f"\n## {title}\n\n"
        if title in section_meanings:
            text += f"{section_meanings[title]}\n\n"
        text += "| Key | Values | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows)
    return text


def _as_table_row(key: KeyDescription) -> str:
    with_links = re.sub(r"docs/(\w+\.md)(#[\w-]+)?", r"[\1](\1\2)", key.meaning)
    meaning = with_links.replace("\n* ", "<br>• ")
    return f"| `{key.name}` | {key.values} | {key.default} | {meaning} |\n"


if __name__ == "__main__":
    print(page(), end="")
