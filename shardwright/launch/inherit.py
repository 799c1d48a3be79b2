"""Taking the `model` section from the checkpoint that a run gets its weights from."""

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
from shardwright.launch.added_tokens import with_grown_vocabulary
from shardwright.launch.origin import starting_checkpoint
from shardwright.launch.recipe_models import with_recipe_models
from shardwright.models.mixers.mla import Mla
from shardwright.models.spec import model_spec
from shardwright.registry import RECIPES, require_plugins
from shardwright.stored.checkpoint import Checkpoint, newest_checkpoint
from shardwright.stored.migrations.runs import with_first_experiment_settings
from shardwright.training.start import run_folder


def resolve_models(config: Config, given: Collection[str]) -> Config:
    """Fill in the model that the run takes from a checkpoint, and what its recipe makes of it or adds to it."""
    for key in ("companions", "base"):
        if any(name.partition(".")[0] == key for name in given):
            raise UserError(f"a run fills in `{key}` by itself, as its recipe asks. Leave the key out.")
    checkpoint = starting_checkpoint(config)
    is_continued = bool(config.resume_from or newest_checkpoint(run_folder(config)))
    if checkpoint:
        config = _inherit_model(config, checkpoint, given)
    config = with_grown_vocabulary(config, checkpoint, is_continued)
    return with_recipe_models(config, checkpoint if is_continued else None)


def _inherit_model(config: Config, checkpoint: Checkpoint, given: Collection[str]) -> Config:
    """Take the model's shape from `init_from`. The keys that the user has `given` must agree with it.

    A fork does the same if its presets have another shape, since its origin may have had its own from `init_from`.
    """
    is_resumed = bool(newest_checkpoint(run_folder(config)))
    continues = is_resumed or bool(config.resume_from)
    require_plugins(checkpoint.config, checkpoint.path, with_recipe=continues)
    if continues:
        config = with_first_experiment_settings(config, checkpoint, given)
    if not (config.init_from or config.resume_from):
        return config

    requested = config.model
    saved = checkpoint.config.model
    if continues and checkpoint.config.stages and config.stages:
        # Later stages may have changed the saved model. The first stage has the one to compare with.
        saved = replace(saved, **checkpoint.config.stages[0]["model"])
    if config.resume_from and _has_same_shape(requested, saved):
        return config

    addition = RECIPES.of(config).adds
    if addition:
        requested = replace(requested, **addition.implied)
    if config.init_from:
        _check_additions(config, requested, checkpoint, saved, is_resumed)
    model = replace(saved, **{name: getattr(requested, name) for name in _options_kept(config, requested, given)})
    if not continues and RECIPES.of(config).reshapes:
        _require_new_shape(config, given)
        model = _with_head_size_of(saved, model)
    if continues and config.data.new_tokens:  # The command has the size that the vocabulary had before it grew.
        requested = replace(requested, vocab_size=None)
    conflicts = _conflicts(requested, model, given)
    refuse(f"the model's shape is that of {checkpoint.path}, so leave these out", conflicts)
    return replace(config, model=model)


def _options_kept(config: Config, requested: ModelConfig, given: Collection[str]) -> list[str]:
    """Return the options in which the run keeps the `requested` values in place of the checkpoint's."""
    names = [*COMPUTATION_OPTIONS, *TRAINING_OPTIONS]
    # The weights were trained for their own tunable options, so only the user may replace those, and no preset.
    names += [name for name in TUNABLE_OPTIONS if _is_given(name, given)]
    if config.init_from:
        if _is_given("mtp_num_layers", given) and not requested.mtp_num_layers:
            names += ["mtp_num_layers", "mtp_loss_scaling_factor"]  # The rest of the model works without MTP.
        addition = RECIPES.of(config).adds
        if addition:
            names += addition.options
        names += _reshaped_options(config, given)
    return names


def _reshaped_options(config: Config, given: Collection[str]) -> list[str]:
    """Return the options in which the user gives the model another shape, by key or by a `model=` preset."""
    return [name for name in RECIPES.of(config).reshapes if f"model.{name}" in given or "model" in given]


def _require_new_shape(config: Config, given: Collection[str]) -> None:
    if not _reshaped_options(config, given):
        keys = ", ".join(f"model.{name}" for name in RECIPES.of(config).reshapes)
        raise UserError(f"recipe={config.recipe} needs the model's new shape. Set one or more of {keys}.")


def _with_head_size_of(saved: ModelConfig, model: ModelConfig) -> ModelConfig:
    """Keep the size of a head, which by default would follow the new hidden size and number of heads."""
    # MLA has head sizes of its own, and refuses this key.
    reads_head_size = any(not isinstance(layer.mixer, Mla) for layer in model_spec(saved).layers)
    if reads_head_size and model.head_size != saved.head_size:
        return replace(model, kv_channels=saved.head_size)
    return model


def _check_additions(
    config: Config, requested: ModelConfig, checkpoint: Checkpoint, saved: ModelConfig, is_resumed: bool
) -> None:
    """Check the parts that recipes add to a trained model, as upcycling adds experts.

    The chosen recipe must not add what the checkpoint has, and the model must not ask for what another recipe adds.
    """
    chosen_addition = RECIPES.of(config).adds
    for name, recipe in RECIPES.items():
        addition = recipe.adds
        if not addition:
            continue
        if addition is chosen_addition:
            if addition.is_in(saved) and not is_resumed:
                raise UserError(f"{checkpoint.path} is {addition.result} already. Leave recipe={name} out.")
        elif addition.is_in(requested) and not addition.is_in(saved):
            raise UserError(f"{checkpoint.path} is not {addition.result}. To make one of it, add recipe={name}.")


def _conflicts(requested: ModelConfig, inherited: ModelConfig, given: Collection[str]) -> list[str]:
    """Describe the options that the user has set, by key or by preset, to other values than the inherited ones."""
    if _is_padded(requested.vocab_size, inherited.vocab_size):
        requested = replace(requested, vocab_size=inherited.vocab_size)
    inherited_values = flatten(asdict(inherited))
    conflicts = []
    for name, value in flatten(asdict(requested)).items():
        is_from_given_preset = "model" in given and name not in TUNABLE_OPTIONS
        if (_is_given(name, given) or is_from_given_preset) and value not in (inherited_values.get(name), None):
            conflicts.append(f"model.{name} is {spell(inherited_values.get(name))} there")
    return conflicts


def _is_padded(size: int | None, stored_size: int | None) -> bool:
    """Tell whether Megatron-LM may have padded the vocabulary `size` of its launch script to `stored_size`."""
    return size is not None and any(round_up(size, 128 * ranks) == stored_size for ranks in (1, 2, 4, 8, 16))


def _has_same_shape(requested: ModelConfig, saved: ModelConfig) -> bool:
    free_options = (*COMPUTATION_OPTIONS, *TRAINING_OPTIONS, *TUNABLE_OPTIONS)
    derived_sizes = [name for name in ("vocab_size", "max_position_embeddings") if getattr(requested, name) is None]
    return replace(requested, **{name: getattr(saved, name) for name in (*free_options, *derived_sizes)}) == saved


def _is_given(option: str, given: Collection[str]) -> bool:
    return f"model.{option}" in given or ("moe" in given and option in MOE_OPTIONS)
