"""What a config chooses by name, and the plugins that add to it. docs/plugins.md is the guide. No torch here."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

from shardwright.conf.advice import spell
from shardwright.conf.parse import parse
from shardwright.conf.schema import Config
from shardwright.errors import UserError

if TYPE_CHECKING:
    from shardwright.convert.families import Family
    from shardwright.models.activations import ActivationKind
    from shardwright.models.kinds import Architecture, AttentionKind, MlpKind, NormKind
    from shardwright.optim.rule import Rule
    from shardwright.recipes.pretrain import Recipe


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
    """Our own entries are added by `modules`, when the registry is first read."""

    def __init__(self, key: str, *modules: str) -> None:
        self.key, self._unread, self._entries = key, modules, dict[str, T]()

    def add(self, name: str, entry: T) -> None:
        if self._entries.setdefault(name, entry) is not entry:
            raise UserError(f"{self.key}={name} is registered twice. Give the new one another name.")

    def _all(self) -> dict[str, T]:
        for module in self._unread:
            importlib.import_module(f"shardwright.{module}")
        self._unread = ()
        return self._entries

    def __getitem__(self, name: str) -> T:
        return self._all()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())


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


ARCHITECTURES: Choice["Architecture"] = Choice("model.arch", "models.kinds", "models.retro.kind")
ATTENTIONS: Choice["AttentionKind"] = Choice("model.attention", "models.kinds", "models.mla.kind")
MLPS: Choice["MlpKind"] = Choice("model.mlp", "models.kinds")
NORMS: Choice["NormKind"] = Choice("model.normalization", "models.kinds")
ACTIVATIONS: Choice["ActivationKind"] = Choice("model.activation", "models.activations")
RECIPES: Choice["Recipe"] = Choice(
    "recipe", *(f"recipes.{name}" for name in ("pretrain", "finetune", "upcycle", "retrofit"))
)
OPTIMIZERS: Choice["Rule"] = Choice("optim.name", "optim.adamw", "optim.muon")
FAMILIES: Registry["Family"] = Registry("model_type", "convert.families")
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


def load_plugins(modules: Iterable[str] | None) -> None:
    """Import the modules that a user has named, from Python's path or else the working folder. Never a checkpoint's."""
    for module in modules or ():
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"there is no plugin {module} in {Path.cwd()} or on Python's path. Name it as `import` would: "
                "my.module for my/module.py."
            ) from None


def require_plugins(saved: Config, where: Path, with_recipe: bool = False) -> None:
    """Refuse a stored config that chooses what no loaded plugin has registered."""
    chosen = [(choice, choice.name_in(saved.model)) for choice in PARTS] + [(RECIPES, saved.recipe)] * with_recipe
    if lacking := [f"{choice.key}={name}" for choice, name in chosen if name not in choice]:
        modules = saved.plugins or ["MODULE"]
        raise UserError(
            f"{where} needs a plugin for {' and '.join(lacking)}, and never imports one by itself. If you trust it, "
            f"add plugins={spell(modules)} to train, verify or plan, or --plugins {' '.join(modules)} to other tools."
        )
