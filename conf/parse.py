"""From plain dictionaries to typed dataclasses, with every mistake reported at once."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from shardwright.errors import refuse

T = TypeVar("T")
REQUIRED = "???"  # Hydra's spelling of a value that must be given
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
_types_of = cache(partial(get_type_hints, include_extras=True))  # which may be written as text


@dataclass(frozen=True)
class Rule:
    """A condition on a field's value, attached with `Annotated`."""

    holds: Callable[[Any], bool]
    text: str


Count = Annotated[int, Rule(lambda n: n >= 1, "at least 1")]
Natural = Annotated[int, Rule(lambda n: n >= 0, "at least 0")]
Positive = Annotated[float, Rule(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda x: x >= 0, "at least 0")]
Probability = Annotated[float, Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")]
Share = Annotated[float, Rule(lambda x: 0 <= x <= 1, "from 0 to 1")]


def number_range(entry: int | str) -> range:
    """The numbers that `7` or `"7-9"` stands for; none if it is malformed."""
    match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", str(entry))
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


def as_sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parse(schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build the dataclass `schema`, or raise a `UserError` that lists all that is wrong."""
    problems: list[str] = []
    result = _section(schema, values, prefix, schema, problems)
    refuse("the config is not valid", problems)
    return result


def defaults(schema: Any) -> dict[str, Any]:
    """The nested dictionary of all keys of `schema` and their defaults."""
    plain = {f.name: REQUIRED if f.default is MISSING else f.default for f in fields(schema)}
    return plain | {f.name: defaults(f.type) for f in fields(schema) if is_dataclass(f.type)}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def list_keys(schema: Any) -> list[str]:
    """The keys that may hold a list."""
    keys = []
    for name, kind in _types_of(schema).items():
        if is_dataclass(kind):
            keys += [f"{name}.{key}" for key in list_keys(kind)]
        elif any(get_origin(each) is list for each in (kind, *get_args(kind))):
            keys.append(name)
    return keys


def unknown_key(schema: Any, key: str) -> str:
    """The message for a key that `schema` lacks, with the nearest one that it has."""
    known = [*flatten(defaults(schema)), *defaults(schema)]
    leaf = key.rpartition(".")[2]

    def likeness(other: str) -> tuple[bool, float]:
        return other.rpartition(".")[2] == leaf, difflib.SequenceMatcher(None, key, other).ratio()

    nearest = max(known, key=likeness)
    hint = f"the nearest is {nearest}" if likeness(nearest) >= (False, 0.5) else "--help lists them all"
    return f"there is no key {key}; {hint}"


def _section(schema: Any, values: Mapping[str, Any], prefix: str, root: Any, problems: list[str]) -> Any:
    known = {f.name: f for f in fields(schema)}
    problems += [unknown_key(root, f"{prefix}{key}") for key in values if key not in known]
    result = {}
    for name, f in known.items():
        key = prefix + name
        if is_dataclass(f.type):
            section = values.get(name, {})
            if isinstance(section, Mapping):
                result[name] = _section(f.type, section, f"{key}.", root, problems)
            else:
                problems.append(
                    f"{key} holds keys, not the value {section!r}; in a file, choose a preset with "
                    f"`defaults: [override /{key}: NAME]`"
                )
        elif name not in values and f.default_factory is not MISSING:
            continue
        elif (value := values.get(name, f.default)) is MISSING or str(value).partition(" ")[0] == REQUIRED:
            problems.append(f"{key} has no value; add {key}=... to the command")
        else:
            try:
                result[name] = _convert(_types_of(schema)[name], value)
            except TypeError:
                problems.append(f"{key} must be {describe(_types_of(schema)[name])}, not {value!r}")
    return None if problems else schema(**result)


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for option in arguments:
            try:
                return _convert(option, value)
            except TypeError:
                continue
    elif origin is Annotated:
        value = _convert(arguments[0], value)
        if arguments[1].holds(value):
            return value
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is list:
        if isinstance(value, list) and value:
            return [_convert(arguments[0], item) for item in value]
    elif is_dataclass(kind):
        if isinstance(value, Mapping) and (result := _section(kind, value, "", kind, [])):
            return result
    elif kind in (int, float):
        # Hydra reads 1e3 as a float, and users write steps that way.
        if type(value) in (int, float) and math.isfinite(value) and (kind is float or value == int(value)):
            return kind(value)
    elif type(value) is (origin or kind) and value != "":
        return value
    elif kind is str and type(value) is int:
        return str(value)
    raise TypeError


def describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(map(describe, arguments))
    if origin is Annotated:
        return f"{describe(arguments[0])} ({arguments[1].text})"
    if origin is Literal:
        return " or ".join(dict.fromkeys(map(str, arguments)))
    if origin is list:
        return f"a list [a,b] with each entry {describe(arguments[0])}"
    if is_dataclass(kind):
        return "{" + ", ".join(f"{each.name}: {describe(each.type)}" for each in fields(kind)) + "}"
    return _TYPE_NAMES.get(kind, "a mapping" if origin is dict else str(kind))
