"""What a config chooses by name, and the plugins that add to it. docs/plugins.md is the guide. No torch here."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar, dataclass_transform

from shardwright.conf.advice import spell
from shardwright.conf.parse import parse
from shardwright.conf.schema import Config
from shardwright.errors import UserError


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True)
class Entry:
    """A subclass is a dataclass, whose fields are its own options."""

    keys: ClassVar[tuple[str, ...]] = ()  # the flat `model.*` keys that act only with the entries which name them

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            if isinstance(default := getattr(cls, name, None), list):  # which a dataclass would refuse
                setattr(cls, name, field(default_factory=default.copy))
        dataclass(frozen=True, kw_only=True)(cls)


T = TypeVar("T")
E = TypeVar("E", bound=Entry)
C = TypeVar("C", bound=type)


class Registry(Mapping[str, T]):
    """Entries by name. They add themselves when their modules are imported, which `shardwright.plugins` does."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._entries: dict[str, T] = {}

    def add(self, name: str, entry: T) -> None:
        if self._entries.setdefault(name, entry) is not entry:
            raise UserError(f"{self.key}={name} is registered twice. Give the new one another name.")

    def __getitem__(self, name: str) -> T:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Choice(Registry[type[E]]):
    """The classes among which a config key chooses. A `section` is the part of the config that has that key."""

    @property
    def options_key(self) -> str:
        return f"{self.key.partition('.')[0]}.options" if "." in self.key else f"{self.key}_options"

    def register(self, *names: str) -> Callable[[C], C]:
        def add(entry: Any) -> Any:
            for name in names:
                self.add(name, entry)
            return entry

        return add

    def name_in(self, section: object) -> str:
        return getattr(section, self.key.rpartition(".")[2])

    def options_in(self, section: object) -> dict[str, Any]:
        return getattr(section, self.options_key.rpartition(".")[2]) or {}

    def of(self, section: object) -> E:
        """The chosen entry, with its options."""
        if (name := self.name_in(section)) not in self:
            raise UserError(f"{self.key} must be {' or '.join(self)}, not {name!r}; plugins=[MODULE] can add others")
        own = {option.name for option in fields(self[name])}
        options = {key: value for key, value in self.options_in(section).items() if key in own}
        return parse(self[name], options, f"{self.options_key}.")


ARCHITECTURES: Choice[Any] = Choice("model.arch")
ATTENTIONS: Choice[Any] = Choice("model.attention")
MLPS: Choice[Any] = Choice("model.mlp")
NORMS: Choice[Any] = Choice("model.normalization")
ACTIVATIONS: Choice[Any] = Choice("model.activation")
RECIPES: Choice[Any] = Choice("recipe")
OPTIMIZERS: Choice[Any] = Choice("optim.name")
FAMILIES: Registry[Any] = Registry("model_type")
PARTS: tuple[Choice[Any], ...] = (ARCHITECTURES, ATTENTIONS, MLPS, NORMS, ACTIVATIONS)


def choice_problems(section: object, *choices: Choice[Any]) -> list[str]:
    """Unknown names, wrong options, and options that none of the chosen entries has."""
    problems, known = [], []
    for choice in choices:
        try:
            known += [option.name for option in fields(choice.of(section))]
        except UserError as error:
            problems += error.problems
    offer = f"its options are {', '.join(known)}" if known else "it has no options"
    unknown = [name for name in choices[0].options_in(section) if name not in known]
    return problems or [f"what you have chosen has no {choices[0].options_key}.{name}; {offer}" for name in unknown]


def with_defaults(section: object, *choices: Choice[Any]) -> dict[str, Any] | None:
    """All options of the chosen entries. A run stores them, so a default that changes later cannot change the run."""
    options = [each for choice in choices for each in fields(choice.get(choice.name_in(section), Entry))]
    defaults = {each.name: each.default for each in options if each.default is not MISSING}
    defaults |= {each.name: each.default_factory() for each in options if each.default_factory is not MISSING}
    return defaults | choices[0].options_in(section) or None


def require_plugins(saved: Config, where: Path, with_recipe: bool = False) -> None:
    """Refuse a stored config that chooses what no loaded plugin has registered."""
    chosen = [(choice, choice.name_in(saved.model)) for choice in PARTS] + [(RECIPES, saved.recipe)] * with_recipe
    if lacking := [f"{choice.key}={name}" for choice, name in chosen if name not in choice]:
        modules = saved.plugins or ["MODULE"]
        raise UserError(
            f"{where} needs a plugin for {' and '.join(lacking)}, and never imports one by itself. If you trust it, "
            f"add plugins={spell(modules)} to train, verify or plan, or --plugins {' '.join(modules)} to other tools."
        )
