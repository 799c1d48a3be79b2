"""Comparing a command with the checkpoint that it continues: which changes are refused, and which are announced."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from shardwright.conf.advice import spell
from shardwright.conf.identity import changes, flat_settings, rounding_changes
from shardwright.conf.model_schema import TRAINING_OPTIONS, TUNABLE_OPTIONS, ModelConfig
from shardwright.conf.schema import DEFAULT_PRECISIONS, Config, with_sizes
from shardwright.conf.stages import STAGED_KEYS, stage_changes, stage_of
from shardwright.data.blend import Blend
from shardwright.errors import UserError, refuse
from shardwright.launch.validation import makes_same_sources, refuse_trained_validation
from shardwright.models.spec import LayerSpec, model_spec
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.migrations.resuming import stored_device
from shardwright.training.start import Start, data_identity

_FREEZING_PREFIXES = ("recipe", "optim.groups", "model.freeze_embedding")  # Keys that start so can freeze weights.


def check_state_fits(start: Start, ended_stage: Config | None) -> None:
    """Refuse a config that the continued checkpoint's weights or optimizer state cannot serve."""
    checkpoint = start.continued
    assert checkpoint is not None
    changed = changes(checkpoint.config, _config_at_checkpoint(start, ended_stage))
    _refuse_other_shape(checkpoint, start.config, changed)
    _refuse_missing_optimizer_state(checkpoint, start.config, changed)


def review_changes(start: Start, ended_stage: Config | None, say: Callable[[str], None]) -> list[str]:
    """Describe how the command departs from the continued checkpoint, and refuse what the user has not allowed."""
    checkpoint = start.continued
    if checkpoint is None:
        return []
    dataset = start.dataset
    descriptions = _review_settings(start, checkpoint, _config_at_checkpoint(start, ended_stage))

    step = checkpoint.counters.step
    if not start.is_resumed and step >= start.final_step:
        raise UserError(
            f"{checkpoint.path} is at step {step}, so a fork that ends at step {start.final_step} has nothing to do. "
            "Raise train.steps or train.stop_at."
        )

    has_same_validation = data_identity(dataset)["validation"] == checkpoint.data["validation"]
    validated_on = dataset.validation if has_same_validation else checkpoint.validation
    refuse_trained_validation(start.config, dataset, checkpoint.known, validated_on, say)

    if not ended_stage:  # New sources are no news at the start of a stage.
        descriptions += _describe_source_changes(checkpoint.blend or Blend([], []), start.blend, start.counters.samples)
    descriptions += [f"{source.name} is gone or out of reach, so validation leaves it out" for source in dataset.gone]
    return descriptions


def _config_at_checkpoint(start: Start, ended_stage: Config | None) -> Config:
    """Return the settings that the command gives to the checkpoint's own step, which may lie in the previous stage."""
    model = start.config.model
    return with_sizes(ended_stage or start.config, model.vocab_size, model.max_position_embeddings)


def _refuse_other_shape(checkpoint: Checkpoint, config: Config, changed: dict[str, str]) -> None:
    free_keys = {f"model.{name}" for name in (*TRAINING_OPTIONS, *TUNABLE_OPTIONS)}
    saved = checkpoint.config.model
    if "model.transforms" in changed and _layers(saved) == _layers(replace(saved, transforms=config.model.transforms)):
        free_keys.add("model.transforms")  # The recipe's changed options do not concern its transform.
    problems = [text for key, text in changed.items() if key.startswith("model.") and key not in free_keys]
    recipe_changes = [text for key, text in changed.items() if key.startswith("recipe")]
    if changed.get("model.transforms") in problems and recipe_changes:  # These say the same in the user's own keys.
        problems.remove(changed["model.transforms"])
        problems += recipe_changes
    refuse(f"the weights of {checkpoint.path} do not fit this model", problems)


def _layers(model: ModelConfig) -> list[LayerSpec]:
    """Return a model's layers, without the record of how they came about."""
    return [replace(layer, model=replace(layer.model, transforms=None)) for layer in model_spec(model).all_layers]


def _refuse_missing_optimizer_state(checkpoint: Checkpoint, config: Config, changed: Collection[str]) -> None:
    """Refuse another optimizer, and training a weight that was frozen, since the checkpoint has no state for either."""
    saved = checkpoint.config
    start_anew = f"start a new run from its weights with init_from={checkpoint.path} run.name=NAME"
    if saved.optim.name != config.optim.name:
        raise UserError(
            f"{checkpoint.path} has the state of optim.name={saved.optim.name}, and not of {config.optim.name}. Keep "
            f"that optimizer, or {start_anew}"
        )
    freezing_keys = [key for key in changed if key.startswith(_FREEZING_PREFIXES)]
    if not freezing_keys:
        return
    from shardwright.optim.groups import frozen_names  # This import takes seconds.

    unfrozen = sorted(frozen_names(saved) - frozen_names(config))
    if unfrozen:
        more = f", like {len(unfrozen) - 1} more" if len(unfrozen) > 1 else ""
        saved_values = flat_settings(saved)
        settings = " ".join(f"{key}={spell(saved_values[key])}" for key in freezing_keys)
        raise UserError(
            f"{unfrozen[0]} was frozen in {checkpoint.path}{more}, so it has no optimizer state to go on with. That "
            f"run goes on only with {settings}. To train other weights, {start_anew}"
        )


def _review_settings(start: Start, checkpoint: Checkpoint, current: Config) -> list[str]:
    """Describe the changed settings and data. A resumed run needs `run.allow_changes` for all but the mere notes."""
    saved = checkpoint.config
    changed = changes(saved, current)
    unstaged = {key: text for key, text in changed.items() if key not in STAGED_KEYS}

    notes = []
    if "train.precision" in unstaged and _precision_follows_device(saved, current):
        precision_change = unstaged.pop("train.precision")
        notes.append(f"{precision_change}, which is this device's default")
    rounding = rounding_changes(saved, current) if saved.train.deterministic else []
    if rounding:
        notes.append(f"{', '.join(rounding)}, so from here the run is the same only to rounding")

    begun_stages = stage_of(saved, checkpoint.counters.step) + 1  # Stages that have not begun may change freely.
    differences = [*unstaged.values(), *stage_changes(saved, current, begun_stages)]
    if not any(key.startswith("data.") for key in changed):
        differences += _changed_contents(start, checkpoint, current)
    if start.is_resumed and not start.config.run.allow_changes:
        refuse(
            f"{start.folder} was trained with other settings. Start another run with run.name=NAME, or go on "
            "with these with run.allow_changes=true",
            differences,
        )
    return differences + notes


def _precision_follows_device(saved: Config, current: Config) -> bool:
    """Tell whether each config has the default precision of its kind of device."""
    was_default = saved.train.precision == DEFAULT_PRECISIONS[stored_device(saved, current)]
    is_default = current.train.precision == DEFAULT_PRECISIONS.get(current.run.device or "")
    return was_default and is_default


def _changed_contents(start: Start, checkpoint: Checkpoint, at_checkpoint: Config) -> Iterator[str]:
    """Describe the data whose contents differ from the checkpoint's although the config asks for no other data."""
    config = start.config
    if not makes_same_sources(at_checkpoint, config):
        return
    for role, identity in data_identity(start.dataset).items():
        should_stay = at_checkpoint.data == config.data or (role == "validation" and config.data.val_path)
        if should_stay and identity != checkpoint.data[role]:
            yield f"the {role} data has other contents"


def _describe_source_changes(old: Blend, new: Blend, sample: int) -> Iterator[str]:
    """Describe the sources of the `new` blend that do not simply go on from where the `old` one is at `sample`."""
    resting_cursors = [cursor for _, cursor in old.resting]
    old_cursors = {cursor.stream: cursor for cursor in [*old.cursors_at(sample), *resting_cursors]}
    for source, cursor in zip(new.sources, new.cursors_at(sample), strict=True):
        old_cursor = old_cursors.get(cursor.stream)
        if old_cursor is None:
            repeats = ", so it repeats text" if any(map(source.is_remade_of, old.known)) else ""
            yield f"{source.name} is new to this run, and starts at its first sample{repeats}"
        elif cursor.epoch > old_cursor.epoch:
            yield (
                f"{source.name} leaves epoch {old_cursor.epoch + 1} after {old_cursor.epochs % 1:.0%} and starts the "
                "next, since the rest cannot be ordered for this sequence length and seed"
            )
