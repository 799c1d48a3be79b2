"""The wording that all config checks share: values as the command line spells them, and the nearest valid sizes."""

from collections.abc import Iterator
from typing import Any


def spell(value: Any) -> str:
    """Format a value as it is written on the command line."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    return str(value)


def without_effect(section: Any, key: str, cause: str) -> Iterator[str]:
    """Yield a problem if `key` is set although `cause` makes it useless, so that no option is silently ignored."""
    name = key.rpartition(".")[2]
    default = getattr(type(section), name)
    if getattr(section, name) != default:
        yield f"{key} has no effect with {cause}; set {key}={spell(default)}"


def nearest_divisors(size: int, *totals: int) -> str:
    """Suggest the sizes just below and above `size` that divide all `totals`."""
    divisors = [n for n in range(1, 4 * size) if all(total % n == 0 for total in totals)]
    below = max((n for n in divisors if n < size), default=0)
    above = min((n for n in divisors if n > size), default=0)
    return _suggest(below, above)


def nearest_multiples(size: int, unit: int) -> str:
    """Suggest the multiples of `unit` just below and above `size`."""
    below = size // unit * unit
    return _suggest(below, below + unit)


def _suggest(below: int, above: int) -> str:
    """Word a suggestion. A size of 0 means that there is none on that side."""
    return f"{' or '.join(str(size) for size in (below, above) if size)} would work"
