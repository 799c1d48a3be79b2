"""The registries of the classes that a config chooses by name, such as attentions, recipes and optimizers.

A class registers itself when `shardwright.plugins` imports its module. This module imports neither those modules nor
torch, so the entries are typed `Any` here, and get their types in `ModelSpec`. docs/plugins.md is the guide.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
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
    """A mapping from names to entries. `key` is the setting in which a user gives a name, such as `model.mlp`."""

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

    Below, a `section` is the dataclass that has both keys as fields, such as `config.model` for `model.mlp`.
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
        """Return the name of the class that `section` chooses."""
        return getattr(section, self.key.rpartition(".")[2])

    def options_in(self, section: object) -> dict[str, Any]:
        """Return the options that `section` sets. Registries that share an options key all get the same ones."""
        return getattr(section, self.options_key.rpartition(".")[2]) or {}

    def of(self, section: object) -> Any:
        """Return an instance of the class that `section` chooses, with its options."""
        return self.build(self.name_in(section), self.options_in(section))

    def build(self, name: str, options: Mapping[str, Any]) -> Any:
        """Return an instance of the class `name`, with those of `options` that are its fields.

        The other options may belong to another registry's class. `choice_problems` reports those that belong to none.
        """
        if name not in self:
            raise UserError(f"{self.key} must be {' or '.join(self)}, not {name!r}; plugins=[MODULE] can add others")
        known = {option.name for option in fields(self[name])}
        own_options = {key: value for key, value in options.items() if key in known}
        return parse(self[name], own_options, f"{self.options_key}.")


ARCHITECTURES = ClassRegistry("model.arch", "model.options")
ATTENTIONS = ClassRegistry("model.attention", "model.options")  # This has all token mixers, not only attentions.
MLPS = ClassRegistry("model.mlp", "model.options")
NORMS = ClassRegistry("model.normalization", "model.options")
ACTIVATIONS = ClassRegistry("model.activation", "model.options")
# A model chooses from each of these, and its choices share `model.options`.
PARTS = (ARCHITECTURES, ATTENTIONS, MLPS, NORMS, ACTIVATIONS)
RECIPES = ClassRegistry("recipe", "recipe_options")
OPTIMIZERS = ClassRegistry("optim.name", "optim.options")
FAMILIES: Registry[Any] = Registry("model_type")  # These are the Hugging Face model families that can be converted.


def choice_problems(section: object, *registries: ClassRegistry) -> list[str]:
    """Return a message for each unknown name or wrong option in `section`. The registries share one options key."""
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
    """Return the options in `section` with the chosen classes' defaults filled in, or None if there are no options.

    A run stores the result, so that it is not affected if a later release changes a default.
    """
    defaults = {}
    for registry in registries:
        # An unknown name has no defaults, and `choice_problems` reports it.
        chosen = registry.get(registry.name_in(section), Configurable)
        for option in fields(chosen):
            if option.default is not MISSING:
                defaults[option.name] = option.default
            elif option.default_factory is not MISSING:
                defaults[option.name] = option.default_factory()
    return (defaults | registries[0].options_in(section)) or None


def require_plugins(saved: Config, where: object, with_recipe: bool = False) -> None:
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
