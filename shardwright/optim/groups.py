"""What `optim.groups` and the recipe say of each parameter: its learning rate, its decay, and whether it is trained."""

import difflib
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from shardwright.conf.schema import Config, OptimConfig
from shardwright.errors import UserError, refuse
from shardwright.models.init import width_multiplier
from shardwright.models.language_model import meta_model
from shardwright.parallel.adapters import is_adapter
from shardwright.parallel.placement import Declaration
from shardwright.registry import OPTIMIZERS, RECIPES


def _setting(optim: OptimConfig, name: str, key: str, default: Any) -> Any:
    """Return the value of `key` in the last entry of `optim.groups` that matches the parameter `name` and gives one."""
    for group in reversed(optim.groups or ()):
        if fnmatchcase(name, group.pattern) and getattr(group, key) is not None:
            return getattr(group, key)
    return default


def lr_scale_and_decay(config: Config, name: str, declared: Declaration) -> tuple[float, float]:
    """Return a parameter's factor on the learning rate, and its weight decay.

    Where muP lowers the learning rate it raises the decay, so that a step removes the same share at any width.
    """
    optim = config.optim
    mup_factor = 1.0
    if declared.scales_with_width(config.model.hidden_size):
        mup_factor = width_multiplier(config) ** OPTIMIZERS.of(optim).width_exponent(declared)
    is_decayed = declared.decay and (optim.decay_embeddings or not declared.is_embedding)
    lr_scale = _setting(optim, name, "lr_scale", 1.0)
    weight_decay = _setting(optim, name, "weight_decay", optim.weight_decay if is_decayed else 0.0)
    return lr_scale / mup_factor, weight_decay * mup_factor


def is_trained_by_name(config: Config) -> dict[str, bool]:
    """Tell for each parameter whether it is trained. It asks the whole model, so that stages agree on a shared one."""
    model = meta_model(config.model)
    trainable = {parameter for parameter in RECIPES.of(config).trainable(model) if parameter.requires_grad}
    if model.spec.has_adapters and any(p in trainable and not is_adapter(name) for name, p in model.named_parameters()):
        raise UserError(
            f"recipe={config.recipe} trains more than its LoRA adapters, and a checkpoint has only those. Go on with "
            "recipe=lora, or train the merged model with init_from=."
        )
    return {
        name: parameter in trainable and not _setting(config.optim, name, "freeze", False)
        for name, parameter in model.named_parameters()
    }


def frozen_names(config: Config) -> set[str]:
    return {name for name, is_trained in is_trained_by_name(config).items() if not is_trained}


def check_groups(config: Config) -> None:
    """Refuse entries of `optim.groups` that would have no effect on the model, or leave nothing to train."""
    if not config.optim.groups:
        return
    is_trained = is_trained_by_name(config)
    is_trainable = is_trained_by_name(replace(config, optim=replace(config.optim, groups=None)))
    problems = []
    for group in config.optim.groups:
        matched = [name for name in is_trained if fnmatchcase(name, group.pattern)]
        if not matched:
            containing = [name for name in is_trained if fnmatchcase(name, f"*{group.pattern}*")]
            nearest = containing[:3] or difflib.get_close_matches(group.pattern, is_trained, cutoff=0)
            problems.append(f"{group.pattern} matches no parameter's whole name; the nearest are {', '.join(nearest)}")
        elif config.base and not any(is_trainable[name] for name in matched):
            example = next(name for name in is_trainable if is_trainable[name])
            problems.append(f"{group.pattern} matches no adapter, and LoRA trains only those, such as {example}")
        elif not group.freeze and not any(is_trained[name] for name in matched):
            problems.append(f"{group.pattern} matches only parameters that are frozen, so its entry has no effect")
    refuse("optim.groups does not fit the model", problems)
    if not any(is_trained.values()):
        raise UserError("optim.groups freezes every parameter. Thaw some with a later entry that has freeze:false.")
