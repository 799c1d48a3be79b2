"""What `optim.groups` and the recipe say of each parameter: its rate, its decay, and whether it is trained."""

import difflib
from fnmatch import fnmatchcase
from typing import Any

from shardwright.conf.schema import Config, OptimConfig
from shardwright.errors import UserError, refuse
from shardwright.models.init import widening
from shardwright.models.language_model import without_memory
from shardwright.parallel.placement import Declaration
from shardwright.registry import OPTIMIZERS, RECIPES


def _setting(optim: OptimConfig, name: str, key: str, default: Any) -> Any:
    """The last of the entries that match `name` and give `key` counts."""
    given = (getattr(group, key) for group in reversed(optim.groups or ()) if fnmatchcase(name, group.pattern))
    return next((value for value in given if value is not None), default)


def lr_scale_and_decay(config: Config, name: str, declared: Declaration) -> tuple[float, float]:
    """Where muP lowers a rate it raises the decay, so that a step takes the same share of the weight at any width."""
    optim, is_decayed = config.optim, declared.decay and (config.optim.decay_embeddings or not declared.is_embedding)
    exponent = OPTIMIZERS.of(optim).width_exponent(declared) * declared.reads(config.model.hidden_size)
    factor = widening(config) ** exponent
    lr_scale = _setting(optim, name, "lr_scale", 1.0)
    return lr_scale / factor, _setting(optim, name, "weight_decay", optim.weight_decay * is_decayed) * factor


def trained(config: Config) -> dict[str, bool]:
    """By each parameter's name. It asks the whole model, so that all stages agree on a weight that they share."""
    whole = without_memory(config.model)
    wanted = {each for each in RECIPES.of(config).trainable(whole) if each.requires_grad}
    return {
        name: parameter in wanted and not _setting(config.optim, name, "freeze", False)
        for name, parameter in whole.named_parameters()
    }


def frozen_names(config: Config) -> set[str]:
    return {name for name, is_trained in trained(config).items() if not is_trained}


def check_groups(config: Config) -> None:
    """Refuse entries of `optim.groups` that would have no effect on the model, or leave nothing to train."""
    if not config.optim.groups:
        return
    names, problems = trained(config), []
    for group in config.optim.groups:
        if not (matched := {name for name in names if fnmatchcase(name, group.pattern)}):
            containing = [name for name in names if fnmatchcase(name, f"*{group.pattern}*")]
            nearest = containing[:3] or difflib.get_close_matches(group.pattern, names, cutoff=0)
            problems.append(f"{group.pattern} matches no parameter's whole name; the nearest are {', '.join(nearest)}")
        elif not group.freeze and not any(names[name] for name in matched):
            problems.append(f"{group.pattern} matches only parameters that are frozen, so its entry has no effect")
    refuse("optim.groups does not fit the model", problems)
    if not any(names.values()):
        raise UserError("optim.groups freezes every parameter. Thaw some with a later entry that has freeze:false.")
