"""The parts that a config chooses by name. docs/plugins.md is the guide. Nothing here imports torch.

A part adds itself when its module is imported, which `shardwright.plugins` does. This module imports none of them, so
the entries are typed `Any` here, and get their types in `ModelSpec`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, dataclass_transform

from shardwright.conf.advice import spell
from shardwright.conf.parse import parse
from shardwright.conf.schema import Config
from shardwright.errors import UserError

T = TypeVar("T")
C = TypeVar("C", bound=type)


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True)
class Configurable:
    """The base of all classes that a config can choose. A subclass is a dataclass, whose fields are its options."""

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            default = getattr(cls, name, None)
            if isinstance(default, list):  # A dataclass would refuse a mutable default.
                setattr(cls, name, field(default_factory=default.copy))
        dataclass(frozen=True, kw_only=True)(cls)


class Registry(Mapping[str, T]):
    """Entries by name. `key` is what the name is called where a user gives it."""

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


class ClassRegistry(Registry[Any]):
    """The classes among which the config key `key` chooses. The key `options_key` holds the chosen one's options.

    Below, a `section` is the part of a config that has both keys.
    """

    def __init__(self, key: str, options_key: str) -> None:
        super().__init__(key)
        self.options_key = options_key

    def register(self, *names: str) -> Callable[[C], C]:
        """Return a class decorator that adds the class under these names."""

        def add(entry: C) -> C:
            for name in names:
                self.add(name, entry)
            return entry

        return add

    def name_in(self, section: object) -> str:
        return getattr(section, self.key.rpartition(".")[2])

    def options_in(self, section: object) -> dict[str, Any]:
        return getattr(section, self.options_key.rpartition(".")[2]) or {}

    def of(self, section: object) -> Any:
        """Return an instance of the class that `section` chooses, with its options."""
        return self.build(self.name_in(section), self.options_in(section))

    def build(self, name: str, options: Mapping[str, Any]) -> Any:
        """Return an instance of the class `name`. Options that it does not have are another part's, and are ignored."""
        if name not in self:
            raise UserError(f"{self.key} must be {' or '.join(self)}, not {name!r}; plugins=[MODULE] can add others")
        known = {option.name for option in fields(self[name])}
        return parse(self[name], {key: value for key, value in options.items() if key in known}, f"{self.options_key}.")


ARCHITECTURES = ClassRegistry("model.arch", "model.options")
ATTENTIONS = ClassRegistry("model.attention", "model.options")  # It has every kind of mixer.
MLPS = ClassRegistry("model.mlp", "model.options")
NORMS = ClassRegistry("model.normalization", "model.options")
ACTIVATIONS = ClassRegistry("model.activation", "model.options")
PARTS = (ARCHITECTURES, ATTENTIONS, MLPS, NORMS, ACTIVATIONS)
RECIPES = ClassRegistry("recipe", "recipe_options")
OPTIMIZERS = ClassRegistry("optim.name", "optim.options")
FAMILIES: Registry[Any] = Registry("model_type")


def choice_problems(section: object, *registries: ClassRegistry) -> list[str]:
    """Return the unknown names and wrong options in `section`, for registries that share their options key."""
    problems = []
    known = []
    for registry in registries:
        try:
            known += [option.name for option in fields(registry.of(section))]
        except UserError as error:
            problems += error.problems
    if problems:
        return problems
    offer = f"its options are {', '.join(known)}" if known else "it has no options"
    unknown = [name for name in registries[0].options_in(section) if name not in known]
    return [f"what you have chosen has no {registries[0].options_key}.{name}; {offer}" for name in unknown]


def with_defaults(section: object, *registries: ClassRegistry) -> dict[str, Any] | None:
    """Return all options of the chosen classes. A run stores them, so a later change of a default cannot change it."""
    defaults = {}
    for registry in registries:
        for option in fields(registry.get(registry.name_in(section), Configurable)):
            if option.default is not MISSING:
                defaults[option.name] = option.default
            elif option.default_factory is not MISSING:
                defaults[option.name] = option.default_factory()
    return defaults | registries[0].options_in(section) or None


def require_plugins(saved: Config, where: Path, with_recipe: bool = False) -> None:
    """Refuse a stored config that chooses something which no loaded plugin has registered."""
    model = saved.model
    chosen = [(registry, registry.name_in(model)) for registry in PARTS]
    chosen += [(ATTENTIONS, entry.get("attention", model.attention)) for entry in model.pattern_entries]
    chosen += [(RECIPES, transform.recipe) for transform in model.transforms or ()]
    if with_recipe:
        chosen.append((RECIPES, saved.recipe))
    lacking = dict.fromkeys(f"{registry.key}={name}" for registry, name in chosen if name not in registry)
    if lacking:
        modules = saved.plugins or ["MODULE"]
        raise UserError(
            f"{where} needs a plugin for {' and '.join(lacking)}, and never imports one by itself. If you trust it, "
            f"add plugins={spell(modules)} to train, verify or plan, or --plugins {' '.join(modules)} to other tools."
        )
