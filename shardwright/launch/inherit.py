"""The model of a run that takes its weights from another."""

from collections.abc import Collection
from dataclasses import asdict, replace

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import (
    COMPUTATION_OPTIONS,
    MOE_OPTIONS,
    TRAINING_OPTIONS,
    TUNABLE_OPTIONS,
    ModelConfig,
)
from shardwright.conf.parse import flatten
from shardwright.conf.schema import Config, round_up
from shardwright.errors import UserError, refuse
from shardwright.launch.start import starting_checkpoint
from shardwright.registry import RECIPES, require_plugins
from shardwright.stored.checkpoint import list_checkpoints
from shardwright.stored.migrations.runs import with_first_recipe
from shardwright.training.start import run_folder


def inherit_model(config: Config, given: Collection[str]) -> Config:
    """With `init_from`, take the model's shape from there. The keys `given` by the user must agree with it.

    A fork does the same if its presets have another shape: its origin may have had its own from `init_from`.
    """
    checkpoint = starting_checkpoint(config)
    goes_on = bool(config.resume_from or list_checkpoints(run_folder(config)))
    if checkpoint:
        require_plugins(checkpoint.config, checkpoint.path, with_recipe=goes_on)
    if checkpoint and goes_on:
        config = with_first_recipe(config, checkpoint, given)
    if checkpoint is None or not (config.init_from or config.resume_from):
        return config
    wanted, theirs = config.model, checkpoint.config.model
    if goes_on and checkpoint.config.stages and config.stages:  # whose first has the run's own model
        theirs = replace(theirs, **checkpoint.config.stages[0]["model"])
    if config.resume_from and _has_shape_of(wanted, theirs):
        return config
    if adds := RECIPES.of(config).adds:
        wanted = replace(wanted, **adds.implied)
    # The weights were trained for their own tunable options, so those of our presets must not replace those.
    own = [*COMPUTATION_OPTIONS, *TRAINING_OPTIONS, *(name for name in TUNABLE_OPTIONS if _is_given(name, given))]
    if config.init_from and _is_given("mtp_num_layers", given) and not wanted.mtp_num_layers:  # the rest needs none
        own += ["mtp_num_layers", "mtp_loss_scaling_factor"]
    for recipe, addition in [(name, each.adds) for name, each in RECIPES.items() if each.adds and config.init_from]:
        if addition is adds:
            if addition.is_in(theirs) and not list_checkpoints(run_folder(config)):
                raise UserError(f"{checkpoint.path} is {addition.result} already. Leave recipe={recipe} out.")
            own += addition.options
        elif addition.is_in(wanted) and not addition.is_in(theirs):
            raise UserError(f"{checkpoint.path} is not {addition.result}. To make one of it, add recipe={recipe}.")
    model = replace(theirs, **{name: getattr(wanted, name) for name in own})
    if _is_padded(wanted.vocab_size, theirs.vocab_size):
        wanted = replace(wanted, vocab_size=theirs.vocab_size)
    ours, there = flatten(asdict(wanted)), flatten(asdict(model))
    conflicts = [
        f"model.{name} is {spell(there.get(name))} there"
        for name, value in ours.items()
        if (_is_given(name, given) or ("model" in given and name not in TUNABLE_OPTIONS))
        and value not in (there.get(name), None)
    ]
    refuse(f"the model's shape is that of {checkpoint.path}, so leave these out", conflicts)
    return replace(config, model=model)


def _is_padded(size: int | None, stored: int | None) -> bool:
    """Whether Megatron-LM may have stored a vocabulary of this size as that one. Its launch script has the former."""
    return size is not None and any(round_up(size, 128 * ranks) == stored for ranks in (1, 2, 4, 8, 16))


def _has_shape_of(wanted: ModelConfig, theirs: ModelConfig) -> bool:
    free = (*COMPUTATION_OPTIONS, *TRAINING_OPTIONS, *TUNABLE_OPTIONS)
    derived = [name for name in ("vocab_size", "max_position_embeddings") if getattr(wanted, name) is None]
    return replace(wanted, **{name: getattr(theirs, name) for name in (*free, *derived)}) == theirs


def _is_given(option: str, given: Collection[str]) -> bool:
    return f"model.{option}" in given or ("moe" in given and option in MOE_OPTIONS)
