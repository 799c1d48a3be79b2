"""Finding where a run starts: its checkpoint, its data, and whether they fit. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardwright.conf.advice import spell
from shardwright.conf.identity import changes, follows_the_device, other_rounding
from shardwright.conf.schema import Config, as_list, with_sizes
from shardwright.conf.stages import STAGED_KEYS, in_stages, name_of, stage_changes, stage_of, stages_of
from shardwright.convert.find import find_weights, is_foreign
from shardwright.convert.lineage import inherited_extras
from shardwright.data.blend import Blend
from shardwright.data.resolve import Dataset, relocated
from shardwright.data.storage import absolute
from shardwright.data.tasks import read_tasks
from shardwright.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from shardwright.errors import UserError, refuse
from shardwright.launch import continuation
from shardwright.launch.checks import check
from shardwright.launch.validation import cuts_alike, refuse_trained_validation, with_earlier_validation
from shardwright.registry import ARCHITECTURES, RECIPES
from shardwright.stored.checkpoint import Checkpoint, list_checkpoints, open_checkpoint
from shardwright.stored.migrations.runs import with_sources
from shardwright.stored.stretches import read_stretches
from shardwright.training.spikes import read_rollbacks, with_rollbacks
from shardwright.training.start import Start, data_identity, run_folder
from shardwright.training.validation_sources import is_gone


def starting_checkpoint(config: Config) -> Checkpoint | None:
    """The run's own newest checkpoint, else the one that it forks or takes its weights from."""
    origin = str(run_folder(config)) if list_checkpoints(run_folder(config)) else config.resume_from
    if origin is None:
        return find_weights(config.init_from, run_folder(config)) if config.init_from else None
    checkpoint = None if is_foreign(Path(origin)) else open_checkpoint(Path(origin))
    if checkpoint is None or not checkpoint.has_optimizer:
        raise UserError(
            f"{origin} holds only weights, and no optimizer state to go on with. Start a new run from it with "
            "init_from=."
        )
    return checkpoint


def plan_start(config: Config, say: Callable[[str], None]) -> Start:
    """Find the checkpoint and every stage's data, and refuse what does not fit. The run folder is only read."""
    folder = run_folder(config)
    checkpoint, is_resumed = starting_checkpoint(config), bool(list_checkpoints(folder))
    rollbacks = read_rollbacks(folder) if is_resumed else []
    configs = in_stages(with_rollbacks(config, rollbacks))
    step = checkpoint.counters.step if checkpoint and (is_resumed or config.resume_from) else 0
    stage = stage_of(configs[0], step + 1)
    if checkpoint and is_resumed:
        checkpoint = replace(checkpoint, config=with_rollbacks(checkpoint.config, rollbacks))
        past = stage_changes(checkpoint.config, configs[0], stage_of(checkpoint.config, step))
        refuse(f"{folder} has finished these stages. Keep them, or start another run with run.name=NAME", past)
    if checkpoint and stage:
        checkpoint = _with_finished_data(checkpoint, configs[:stage], is_resumed, say)
    ended = configs[stage - 1] if stage > stage_of(configs[0], step) else None
    start = plan_stage(configs[stage], checkpoint, is_resumed, say, stage, ended)
    shortest = min(stage_config.train.seq_length for stage_config in configs[stage:])
    tasks = read_tasks(as_list(config.eval.tasks), start.dataset.tokenizer, shortest)
    return replace(start, later=_plan_later(start, configs, say), rollbacks=rollbacks, tasks=tasks)


def _with_finished_data(
    checkpoint: Checkpoint, finished: list[Config], is_resumed: bool, say: Callable[[str], None]
) -> Checkpoint:
    """Find the validation text of the finished stages, where it has moved or has left the cache.

    Their files may be gone. In a run that resumes, another path must have the same text.
    """
    folder, tokenizer = run_folder(finished[0]), checkpoint.load_tokenizer()
    stretches = read_stretches(folder) if is_resumed else []
    for number, (config, old) in enumerate(zip(finished, stages_of(checkpoint.config), strict=False)):
        its = [stretch for stretch in stretches if stage_of(config, stretch["first_step"]) == number]
        has_moved = bool(its) and config.data.path != old["data"]["path"]
        if not has_moved and not any(is_gone(source, checkpoint.config) for source in checkpoint.validation):
            continue
        recipe = RECIPES.of(config)
        try:
            extras = recipe.extras(inherited_extras(checkpoint, True), config, tokenizer)
            dataset = recipe.dataset(config, tokenizer, extras, checkpoint, say)
        except UserError:
            if has_moved:
                raise
            continue
        if has_moved and [s.identity for s in dataset.training] != [s["identity"] for s in its[-1]["sources"]]:
            raise UserError(
                f"{folder} has finished {name_of(old, number)}, in which data.path was "
                f"{spell(old['data']['path'])}, and {spell(config.data.path)} has other text. Keep it, or start "
                "another run with run.name=NAME."
            )
        checkpoint = replace(checkpoint, validation=relocated(checkpoint.validation, dataset.validation))
    return checkpoint


def _plan_later(start: Start, configs: list[Config], say: Callable[[str], None]) -> list[tuple[Config, Dataset]]:
    later = [(start.config, start.dataset)]
    known, model = start.blend.known, start.config.model
    for number, config in enumerate(configs[start.stage + 1 :], start.stage + 1):
        before, earlier = later[-1]
        config = with_sizes(config, model.vocab_size, model.max_position_embeddings)
        config = replace(config, init_from=start.config.init_from, resume_from=start.config.resume_from)
        try:
            dataset = RECIPES.of(config).dataset(config, start.dataset.tokenizer, start.extras, start.continued, say)
            dataset = continuation.with_known_splits(dataset, known)
            dataset = with_earlier_validation(dataset, config, before, earlier.validation)
            config = _fit_model(config, dataset, None)
            refuse_trained_validation(config, dataset, known, earlier.validation, say)
            later.append(_with_extra_data(config, dataset, say))
        except UserError as error:
            raise UserError(f"in {name_of(stages_of(config)[number], number)}, {error}") from None
        known = [*known, *(source for source in dataset.training if not any(map(source.has_tokens_of, known)))]
    return later[1:]


def plan_stage(
    config: Config,
    checkpoint: Checkpoint | None,
    is_resumed: bool,
    say: Callable[[str], None],
    stage: int = 0,
    ended: Config | None = None,
) -> Start:
    """Plan the stage that has the next step. If the checkpoint is the last of the stage before, that is `ended`."""
    recipe = RECIPES.of(config)
    if checkpoint is None and recipe.needs_weights:
        raise UserError(f"recipe={config.recipe} starts from a trained model. Name its checkpoint with init_from=.")
    if checkpoint and is_resumed:
        config = _keep_origin(config, checkpoint.config)
    if checkpoint and not checkpoint.has_optimizer:
        from shardwright.convert.source import read_tensors

        read_tensors(checkpoint.path)  # which refuses bad weights before the run has a folder
    inherited = _tokenizer_of(checkpoint, config) if checkpoint else None
    goes_on = is_resumed or config.resume_from is not None
    if checkpoint and inherited and goes_on:
        checkpoint = with_sources(checkpoint, ended or config, inherited, say)
    continued = checkpoint if goes_on else None
    known = continued.known if continued else []
    extras = recipe.extras(inherited_extras(checkpoint, goes_on), config, inherited)
    if ended:
        extras = replace(extras, context=max(extras.context, ended.train.seq_length))
    dataset = recipe.dataset(config, inherited, extras, continued, say)
    dataset = continuation.with_known_splits(dataset, known)
    if continued and stage:
        dataset = with_earlier_validation(dataset, config, continued.config, continued.validation)
    config = _fit_model(config, dataset, checkpoint)
    if continued is None:
        refuse_trained_validation(config, dataset, [], [], say)
        return Start(*_with_extra_data(config, dataset, say), checkpoint, is_resumed, [], extras, stage)

    # The settings that the command gives to the checkpoint's own step.
    then = with_sizes(ended or config, config.model.vocab_size, config.model.max_position_embeddings)
    different = changes(continued.config, then)
    continuation.refuse_other_model(continued, different)
    continuation.refuse_missing_state(continued, config, different)
    start = Start(*_with_extra_data(config, dataset, say), checkpoint, is_resumed, [], extras, stage)
    listed = _accepted_changes(start, continued, then, different)
    is_unchanged = data_identity(dataset)["validation"] == continued.data["validation"]
    validated = dataset.validation if is_unchanged else continued.validation
    refuse_trained_validation(config, dataset, known, validated, say)
    if not ended:
        listed += continuation.describe_sources(continued.blend or Blend([], []), start.blend, start.counters.samples)
    listed += [f"{source.name} is gone or out of reach, so validation leaves it out" for source in dataset.gone]
    return replace(start, changes=listed)


def _accepted_changes(start: Start, checkpoint: Checkpoint, then: Config, different: dict[str, str]) -> list[str]:
    """Describe how the command departs from the checkpoint. Refuse that, unless the user has asked for it."""
    saved, config, step = checkpoint.config, start.config, checkpoint.counters.step
    noted = []
    unstaged = {key: text for key, text in different.items() if key not in STAGED_KEYS}
    if "train.precision" in unstaged and follows_the_device(saved, then):
        noted.append(f"{unstaged.pop('train.precision')}, which is this device's default")
    if saved.train.deterministic and (rounding := other_rounding(saved, then)):
        noted.append(f"{', '.join(rounding)}, so from here the run is the same only to rounding")
    # Stages that have not begun may change.
    listed = [*unstaged.values(), *stage_changes(saved, then, stage_of(saved, step) + 1)]
    if not any(key.startswith("data.") for key in different) and cuts_alike(then, config):
        for side, identity in data_identity(start.dataset).items():
            is_meant_to_stay = then.data == config.data or (side == "validation" and config.data.val_path)
            if is_meant_to_stay and identity != checkpoint.data[side]:
                listed.append(f"the {side} data has other contents")
    if start.is_resumed and not config.run.allow_changes:
        refuse(
            f"{start.folder} was trained with other settings. Start another run with run.name=NAME, or go on "
            "with these with run.allow_changes=true",
            listed,
        )
    if not start.is_resumed and step >= start.final_step:
        raise UserError(
            f"{checkpoint.path} is at step {step}, so a fork that ends at step {start.final_step} has nothing to do. "
            "Raise train.steps or train.stop_at."
        )
    return listed + noted


def _with_extra_data(config: Config, dataset: Dataset, say: Callable[[str], None]) -> tuple[Config, Dataset]:
    readable = replace(dataset, validation=dataset.readable_validation)
    config, extended = ARCHITECTURES.of(config.model).with_data(config, readable, say)
    return config, replace(extended, validation=dataset.validation)


def _tokenizer_of(checkpoint: Checkpoint, config: Config) -> Tokenizer | None:
    if not is_foreign(checkpoint.path) or has_tokenizer(str(checkpoint.path)):
        tokenizer = checkpoint.load_tokenizer()
        name = config.data.tokenizer
        # A Hugging Face name keeps the meaning that it had for the checkpoint, whatever has changed there since.
        is_kept_name = name and name == checkpoint.config.data.tokenizer and absolute(name) != name
        if name and not is_kept_name and load_tokenizer(name).digest != tokenizer.digest:
            raise UserError(f"data.tokenizer is not the tokenizer of {checkpoint.path}. Set data.tokenizer=null.")
        return tokenizer
    if config.data.tokenizer is None:
        raise UserError(f"{config.init_from} has no tokenizer.json. Name the model's with data.tokenizer=.")
    return None


def _keep_origin(config: Config, saved: Config) -> Config:
    """A run with checkpoints of its own goes on from those, so it cannot start from somewhere else."""
    for key in ("init_from", "resume_from"):
        if getattr(config, key) not in (None, getattr(saved, key)):
            raise UserError(
                f"{run_folder(config)} did not start from {key}={getattr(config, key)}, and has checkpoints of its "
                f"own. Leave {key} out to go on from those, or start from it in a new folder with run.name=NAME."
            )
    return replace(config, init_from=saved.init_from, resume_from=saved.resume_from)


def _fit_model(config: Config, dataset: Dataset, checkpoint: Checkpoint | None) -> Config:
    """Fill in the sizes that follow from the data, or that the weights already have."""
    model, needed, seq_length = config.model, dataset.tokenizer.vocab_size, config.train.seq_length
    saved = checkpoint.config.model if checkpoint else model
    vocab_size = model.vocab_size or saved.vocab_size or needed
    if vocab_size < needed:
        raise UserError(f"model.vocab_size={vocab_size} is below the tokenizer's {needed}. Set it to null.")
    for source in dataset.training:
        if source.tokens <= seq_length:
            raise UserError(
                f"{source.name} has {source.tokens} tokens to train on, and one sample needs {seq_length + 1}. "
                "Give more text, or lower train.seq_length."
            )
    longest = max(stage["train"]["seq_length"] for stage in stages_of(config))
    config = with_sizes(config, vocab_size, saved.max_position_embeddings or longest)
    check(config)
    if config.optim.groups:
        from shardwright.optim.groups import check_groups  # which takes seconds to import

        check_groups(config)
    return config
