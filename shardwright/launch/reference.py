"""The reference of config keys, for docs/reference.md and `--help KEY`. No torch here.

A key's description is the docstring under its field. A line that starts with `* ` is an item of a list.
"""

import ast
import difflib
import inspect
import re
import textwrap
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
_WIDTH = 100
_HEADING = """\
# Reference of config keys

```sh
python train.py --help optim.lr    # one key
python train.py --help optim       # a section
```

Set a key with `KEY=VALUE` on the command line, or in an [experiment file](configuration.md). The defaults below are the
schema's. A preset or an experiment may set others, and `--cfg job` prints the values of your command.

`make reference` writes this page from the descriptions in the source, so do not edit it.
"""


@dataclass(frozen=True)
class Key:
    name: str
    meaning: str
    values: str = ""  # empty for a section
    default: str = ""


@cache
def _descriptions(owner: type) -> dict[str, str]:
    found = {}
    for base in filter(is_dataclass, reversed(owner.__mro__)):
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split()).replace(" * ", "\n* ")
    return found


def _keys_of(owner: Any, prefix: str = "") -> Iterator[Key]:
    for each in fields(owner):
        name, meaning = prefix + each.name, _descriptions(owner).get(each.name, "")
        if is_dataclass(each.type):
            yield Key(name, meaning)
            yield from _keys_of(each.type, f"{name}.")
            continue
        if prefix == "model." and each.name in COMPUTATION_OPTIONS and meaning:
            meaning += " It may change on a resume."
        values = "a list of entries or null" if name in _LIST_ENTRIES else describe(each.type)
        yield Key(name, meaning, values, "required" if each.default is MISSING else spell(each.default))
        if name in _LIST_ENTRIES:
            yield from _keys_of(_LIST_ENTRIES[name], f"{name}.N.")
        yield from _options_under(name)


def _options_under(name: str) -> Iterator[Key]:
    for choice in (*PARTS, RECIPES, OPTIMIZERS):
        for chosen, entry in sorted(choice.items()) if choice.options_key == name else ():
            if entry.__module__.startswith("shardwright."):
                for key in _keys_of(entry, f"{name}."):
                    yield replace(key, meaning=key.meaning and f"With `{choice.key}={chosen}`. {key.meaning}")


def all_keys() -> list[Key]:
    """Every section and key, with the options of the parts that ship."""
    return list(_keys_of(Config))


def help_for(name: str) -> str:
    """The entry of a key, followed by those of the keys under it."""
    keys, wanted = all_keys(), re.sub(r"\.\d+\b", ".N", name.lstrip("+"))
    if found := [key for key in keys if f"{key.name}.".startswith(f"{wanted}.")]:
        return "\n\n".join(map(_as_text, found))
    word = re.compile(rf"\b{re.escape(wanted)}\b", re.IGNORECASE)
    near = [key.name for key in keys if key.name.endswith(f".{wanted.rpartition('.')[2]}")]
    near += difflib.get_close_matches(wanted, [key.name for key in keys], cutoff=0.7)
    near += [key.name for key in keys if word.search(f"{key.name.replace('_', ' ')} {key.meaning}")]
    hint = f"the nearest are {', '.join(list(dict.fromkeys(near))[:5])}" if near else "--help lists them all"
    raise UserError(f"there is no key {name}; {hint}")


def _as_text(key: Key) -> str:
    lines = [*key.meaning.splitlines(), *([f"Values: {key.values}", f"Default: {key.default}"] if key.values else [])]
    wrapped = (textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False) for line in lines)
    return key.name + "\n" + textwrap.indent("\n".join(wrapped), "    ")


def page() -> str:
    keys = all_keys()
    sections = {key.name: key.meaning for key in keys if not key.values}
    rows: dict[str, list[str]] = {name: [] for name in ("Top level", *sections)}
    for key in (key for key in keys if key.values):
        meaning = re.sub(r"docs/(\w+\.md)(#[\w-]+)?", r"[\1](\1\2)", key.meaning).replace("\n* ", "<br>• ")
        row = f"| `{key.name}` | {key.values} | {key.default} | {meaning} |\n"
        rows.get(key.name.partition(".")[0], rows["Top level"]).append(row)
    text = _HEADING
    for name, lines in rows.items():
        text += f"\n## {name}\n\n" + (f"{sections[name]}\n\n" if name in sections else "")
        text += "| Key | Values | Default | Meaning |\n|---|---|---|---|\n" + "".join(lines)
    return text


if __name__ == "__main__":
    print(page(), end="")
