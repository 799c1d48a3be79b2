"""Finding where a run starts: its checkpoint, its data, and whether they fit. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardwright.conf.advice import spell
from shardwright.conf.checks import check
from shardwright.conf.identity import changes, follows_the_device, other_rounding
from shardwright.conf.schema import Config, as_list, with_sizes
from shardwright.conf.stages import KEYS, in_stages, name_of, stage_changes, stage_ends, stage_of
from shardwright.convert.find import find_weights, is_foreign
from shardwright.convert.lineage import inherited_extras
from shardwright.data.blend import Blend
from shardwright.data.resolve import Dataset
from shardwright.data.storage import absolute
from shardwright.data.tasks import read_tasks
from shardwright.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from shardwright.errors import UserError, refuse
from shardwright.launch import continuation
from shardwright.launch.migration import with_sources
from shardwright.registry import ARCHITECTURES, RECIPES
from shardwright.stored.checkpoint import Checkpoint, list_checkpoints, open_checkpoint
from shardwright.stored.stretches import read_stretches
from shardwright.training.spikes import read_rollbacks, with_rollbacks
from shardwright.training.start import Start, data_identity, run_folder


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
    checkpoint, is_resumed = starting_checkpoint(config), bool(list_checkpoints(run_folder(config)))
    rollbacks = read_rollbacks(run_folder(config)) if is_resumed else []
    configs = in_stages(with_rollbacks(config, rollbacks))
    step = checkpoint.counters.step if checkpoint and (is_resumed or config.resume_from) else 0
    if checkpoint and is_resumed:
        checkpoint = replace(checkpoint, config=with_rollbacks(checkpoint.config, rollbacks))
        past = stage_changes(checkpoint.config, configs[0], stage_of(checkpoint.config, step))
        refuse(
            f"{run_folder(config)} has finished these stages. Keep them, or start another run with run.name=NAME", past
        )
    stage = stage_of(configs[0], step)
    start = plan_stage(configs[stage], checkpoint, is_resumed, say)
    if checkpoint and is_resumed:
        _refuse_other_past_data(start, configs[:stage], say)
    start = replace(start, stage=stage, later=_plan_later(start, configs, stage, say), rollbacks=rollbacks)
    shortest = min(each.train.seq_length for each in configs[stage:])
    start = replace(start, tasks=read_tasks(as_list(config.eval.tasks), start.dataset.tokenizer, shortest))
    if start.continued and start.later and step == stage_ends(start.config)[stage]:
        return replace(start.next_stage(start.continued, is_resumed), changes=start.changes)
    return start


def _refuse_other_past_data(start: Start, finished: list[Config], say: Callable[[str], None]) -> None:
    """A finished stage's files may be gone, or have moved. Another path must have the same text."""
    assert start.checkpoint
    saved, stretches = start.checkpoint.config.stages or [], read_stretches(start.folder)
    for number, (config, old) in enumerate(zip(finished, saved, strict=False)):
        its = [each for each in stretches if stage_of(config, each["first_step"]) == number]
        if its and config.data.path != old["data"]["path"]:
            dataset = RECIPES.of(config).dataset(config, start.dataset.tokenizer, start.extras, start.continued, say)
            if [each.identity for each in dataset.training] != [each["identity"] for each in its[-1]["sources"]]:
                raise UserError(
                    f"{start.folder} has finished {name_of(old, number)}, in which data.path was "
                    f"{spell(old['data']['path'])}, and {spell(config.data.path)} has other text. Keep it, or start "
                    "another run with run.name=NAME."
                )


def _plan_later(
    start: Start, configs: list[Config], stage: int, say: Callable[[str], None]
) -> list[tuple[Config, Dataset]]:
    later, known, model = [], start.blend.known, start.config.model
    for number, config in enumerate(configs[stage + 1 :], stage + 1):
        config = with_sizes(config, model.vocab_size, model.max_position_embeddings)
        config = replace(config, init_from=start.config.init_from, resume_from=start.config.resume_from)
        try:
            dataset = RECIPES.of(config).dataset(config, start.dataset.tokenizer, start.extras, start.continued, say)
            dataset = continuation.with_known_splits(dataset, known)
            continuation.refuse_trained_validation(dataset, known)
            later.append(ARCHITECTURES.of(model).with_data(_fit_model(config, dataset, None), dataset, say))
        except UserError as error:
            raise UserError(f"in {name_of((config.stages or [])[number], number)}, {error}") from None
        known = [*known, *dataset.training]
    return later


def plan_stage(config: Config, checkpoint: Checkpoint | None, is_resumed: bool, say: Callable[[str], None]) -> Start:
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
        checkpoint = with_sources(checkpoint, config, inherited, say)
    continued = checkpoint if goes_on else None
    known = continued.known if continued else []
    extras = recipe.extras(inherited_extras(checkpoint, goes_on), config, inherited)
    dataset = recipe.dataset(config, inherited, extras, continued, say)
    dataset = continuation.with_known_splits(dataset, known)
    config = _fit_model(config, dataset, checkpoint)
    start = Start(config, dataset, checkpoint, is_resumed, [], extras)
    if checkpoint is None or start.takes_weights_only:
        return _with_extra_data(start, say)

    different = changes(checkpoint.config, config)
    continuation.refuse_other_model(checkpoint, different)
    continuation.refuse_missing_state(checkpoint, config, different)
    noted = []
    if "train.precision" in different and follows_the_device(checkpoint.config, config):
        noted.append(f"{different.pop('train.precision')}, which is this device's default")
    if checkpoint.config.train.deterministic and (rounding := other_rounding(checkpoint.config, config)):
        noted.append(f"{', '.join(rounding)}, so from here the run is the same only to rounding")
    listed = [*different.values()]
    if checkpoint.config.stages and config.stages:  # those that have not begun may change
        begun = stage_of(checkpoint.config, checkpoint.counters.step) + 1
        staged = {f"{section}.{key}" for section, keys in KEYS.items() for key in keys} - {"train.micro_batch_size"}
        listed = [text for key, text in different.items() if key not in (*staged, "train.steps")]
        listed += stage_changes(checkpoint.config, config, begun)
    start = _with_extra_data(start, say)
    if not any(key.startswith("data.") for key in different):
        now = data_identity(start.dataset)
        listed += [f"the {side} data has other contents" for side in now if now[side] != checkpoint.data[side]]
    if is_resumed and not config.run.allow_changes:
        refuse(
            f"{start.folder} was trained with other settings. Start another run with run.name=NAME, or go on "
            "with these with run.allow_changes=true",
            listed,
        )
    if not is_resumed and checkpoint.counters.step >= start.final_step:
        raise UserError(
            f"{checkpoint.path} is at step {checkpoint.counters.step}, so a fork that ends at step "
            f"{start.final_step} has nothing to do. Raise train.steps or train.stop_at."
        )
    continuation.refuse_trained_validation(dataset, known)
    noted += continuation.describe_sources(checkpoint.blend or Blend([], []), start.blend, start.counters.samples)
    return replace(start, changes=listed + noted)


def _with_extra_data(start: Start, say: Callable[[str], None]) -> Start:
    config, dataset = ARCHITECTURES.of(start.config.model).with_data(start.config, start.dataset, say)
    return replace(start, config=config, dataset=dataset)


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
    longest = max([seq_length, *(stage["train"]["seq_length"] for stage in config.stages or ())])
    config = with_sizes(config, vocab_size, saved.max_position_embeddings or longest)
    check(config)
    if config.optim.groups:
        from shardwright.optim.groups import check_groups  # which takes seconds to import

        check_groups(config)
    return config
