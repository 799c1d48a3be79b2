"""The wording that all checks share: values as the command line spells them, and the nearest ones that work."""

from collections.abc import Iterator
from typing import Any


def spell(value: Any) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(each)}" for key, each in value.items() if each is not None) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def without_effect(section: Any, key: str, cause: str) -> Iterator[str]:
    """Refuse a value that `cause` leaves without effect, so that no option is silently ignored."""
    name = key.rpartition(".")[2]
    default = getattr(type(section), name)
    if getattr(section, name) != default:
        yield f"{key} has no effect with {cause}; set {key}={spell(default)}"


def nearest_divisors(size: int, *totals: int) -> str:
    divisors = [n for n in range(1, 4 * size) if all(total % n == 0 for total in totals)]
    return _suggest(max((n for n in divisors if n < size), default=0), next((n for n in divisors if n > size), 0))


def nearest_multiples(size: int, unit: int) -> str:
    return _suggest(size // unit * unit, (size // unit + 1) * unit)


def _suggest(below: int, above: int) -> str:
    return f"{' or '.join(str(size) for size in (below, above) if size)} would work"
