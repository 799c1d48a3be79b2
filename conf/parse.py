"""Parsing plain dictionaries into typed dataclasses, with every mistake reported at once."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from shardwright.errors import refuse

T = TypeVar("T")
REQUIRED = "???"  # This is Hydra's spelling of a value that must be given.
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


@dataclass(frozen=True)
class Constraint:
    """A condition on a field's value, attached with `Annotated`. `text` describes it in errors and the reference."""

    holds: Callable[[Any], bool]
    text: str


Count = Annotated[int, Constraint(lambda n: n >= 1, "at least 1")]
Natural = Annotated[int, Constraint(lambda n: n >= 0, "at least 0")]
Positive = Annotated[float, Constraint(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Constraint(lambda x: x >= 0, "at least 0")]
Probability = Annotated[float, Constraint(lambda x: 0 <= x < 1, "at least 0 and below 1")]
Share = Annotated[float, Constraint(lambda x: 0 <= x <= 1, "from 0 to 1")]


def number_range(entry: int | str) -> range:
    """Return the numbers that `7` or `"7-9"` stands for. The range is empty if `entry` is malformed."""
    match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", str(entry))
    if not match:
        return range(0)
    first, last = match.groups()
    return range(int(first), int(last or first) + 1)


def as_sequence(value: Any) -> list[Any]:
    """Wrap any value but a list in a list."""
    return value if isinstance(value, list) else [value]


def parse(schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build the dataclass `schema`, or raise a `UserError` that lists every problem, with `prefix` before its key."""
    problems: list[str] = []
    result = _parse_section(schema, values, prefix, schema, problems)
    refuse("the config is not valid", problems)
    return result


def defaults(schema: Any) -> dict[str, Any]:
    """Return a nested dictionary of all keys of `schema` with their defaults."""
    values: dict[str, Any] = {}
    for field in fields(schema):
        if is_dataclass(field.type):
            values[field.name] = defaults(field.type)
        else:
            values[field.name] = REQUIRED if field.default is MISSING else field.default
    return values


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn `{"a": {"b": 1}}` into `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def list_keys(schema: Any) -> list[str]:
    """Return the keys of `schema` that may hold a list."""
    keys = []
    for name, annotation in _annotations_of(schema).items():
        if is_dataclass(annotation):
            keys += [f"{name}.{key}" for key in list_keys(annotation)]
        elif any(get_origin(option) is list for option in (annotation, *get_args(annotation))):
            keys.append(name)
    return keys


def unknown_key(schema: Any, key: str) -> str:
    """Return the message for a key that `schema` lacks. It suggests the nearest key that exists."""
    known = [*flatten(defaults(schema)), *defaults(schema)]
    leaf = key.rpartition(".")[2]

    def similarity(candidate: str) -> tuple[bool, float]:
        """Rank the same name in another section above any similar spelling."""
        has_same_leaf = candidate.rpartition(".")[2] == leaf
        return has_same_leaf, difflib.SequenceMatcher(None, key, candidate).ratio()

    nearest = max(known, key=similarity)
    hint = f"the nearest is {nearest}" if similarity(nearest) >= (False, 0.5) else "--help lists them all"
    return f"there is no key {key}; {hint}"


@cache
def _annotations_of(schema: Any) -> dict[str, Any]:
    """Return the type of each field, also where the annotation is written as a string."""
    return get_type_hints(schema, include_extras=True)


def _parse_section(schema: Any, values: Mapping[str, Any], prefix: str, root: Any, problems: list[str]) -> Any:
    """Build one dataclass within the schema `root`, and append to `problems`. Return None if there are any."""
    known = {field.name: field for field in fields(schema)}
    problems += [unknown_key(root, f"{prefix}{key}") for key in values if key not in known]
    arguments = {}
    for name, field in known.items():
        key = prefix + name
        if is_dataclass(field.type):
            section = values.get(name, {})
            if isinstance(section, Mapping):
                arguments[name] = _parse_section(field.type, section, f"{key}.", root, problems)
            else:
                problems.append(
                    f"{key} holds keys, not the value {section!r}; in a file, choose a preset with "
                    f"`defaults: [override /{key}: NAME]`"
                )
            continue
        if name not in values and field.default_factory is not MISSING:
            continue
        value = values.get(name, field.default)
        if value is MISSING or str(value).partition(" ")[0] == REQUIRED:
            plus = "+" if "options." in key else ""  # Hydra needs it for a key that no config file has.
            problems.append(f"{key} has no value; add {plus}{key}=... to the command")
            continue
        annotation = _annotations_of(schema)[name]
        try:
            arguments[name] = _convert(annotation, value)
        except TypeError:
            problems.append(f"{key} must be {describe(annotation)}, not {value!r}")
    return None if problems else schema(**arguments)


def _convert(annotation: Any, value: Any) -> Any:
    """Convert `value` to the annotated type, or raise a `TypeError` if it does not fit."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        for option in arguments:
            try:
                return _convert(option, value)
            except TypeError:
                continue
    elif origin is Annotated:
        base_type, rule, *_ = arguments
        value = _convert(base_type, value)
        if rule.holds(value):
            return value
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is list:
        if isinstance(value, list) and value:
            return [_convert(arguments[0], item) for item in value]
    elif is_dataclass(annotation):
        if isinstance(value, Mapping):
            section = _parse_section(annotation, value, "", annotation, [])
            if section:
                return section
    elif annotation in (int, float):
        is_number = type(value) in (int, float) and math.isfinite(value)
        # Hydra reads 1e3 as a float, and users write steps that way.
        if is_number and (annotation is float or value == int(value)):
            return annotation(value)
    elif type(value) is (origin or annotation) and value != "":
        return value
    elif annotation is str and type(value) is int:
        return str(value)
    raise TypeError


def describe(annotation: Any) -> str:
    """Describe in words the values that an annotated type allows."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(map(describe, arguments))
    if origin is Annotated:
        base_type, rule, *_ = arguments
        return f"{describe(base_type)} ({rule.text})"
    if origin is Literal:
        return " or ".join(dict.fromkeys(map(str, arguments)))
    if origin is list:
        return f"a list [a,b] with each entry {describe(arguments[0])}"
    if origin is dict:
        return "a mapping"
    if is_dataclass(annotation):
        return "{" + ", ".join(f"{field.name}: {describe(field.type)}" for field in fields(annotation)) + "}"
    return _TYPE_NAMES.get(annotation, str(annotation))
