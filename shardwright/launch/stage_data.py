"""Resolving the tokenizer and the data of a run's stages, and the sizes of the model that follow from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shardwright.conf.advice import spell
from shardwright.conf.schema import Config, as_list, with_sizes
from shardwright.conf.stages import describe_stage, stage_of, stages_of
from shardwright.convert.chat_template import with_default_template
from shardwright.convert.lineage import inherited_extras
from shardwright.data.cache import cache_folder
from shardwright.data.dataset import Source
from shardwright.data.resolve import Dataset, relocated
from shardwright.data.tasks.find import FoundTasks, find_tasks
from shardwright.data.tasks.scores import tokenize_task
from shardwright.data.tokenizer_training import TURN_END, TURN_START
from shardwright.errors import UserError
from shardwright.launch.added_tokens import inherited_tokenizer
from shardwright.launch.checks import check
from shardwright.launch.origin import StartingPoint
from shardwright.launch.recipe_models import companion_tokenizer
from shardwright.launch.validation import not_among, refuse_trained_validation, with_earlier_validation
from shardwright.registry import ARCHITECTURES, RECIPES
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.migrations.runs import with_sources
from shardwright.stored.stretches import read_stretches
from shardwright.training.start import Start, run_folder
from shardwright.training.validation_sources import is_gone


def relocate_finished_stages(point: StartingPoint, say: Callable[[str], None]) -> Checkpoint | None:
    """Return the checkpoint with the finished stages' validation text found again, if it has moved or left the cache.

    Their files may also be gone for good. In a run that resumes, a new path must have the same text as the old one.
    """
    checkpoint = point.checkpoint
    finished_configs = point.stage_configs[: point.stage]
    if checkpoint is None or not finished_configs:
        return checkpoint
    folder = run_folder(point.config)
    tokenizer = checkpoint.load_tokenizer()
    stretches = read_stretches(folder) if point.is_resumed else []
    for number, (config, saved_stage) in enumerate(zip(finished_configs, stages_of(checkpoint.config), strict=False)):
        stage_stretches = [stretch for stretch in stretches if stage_of(config, stretch["first_step"]) == number]
        saved_path = saved_stage["data"]["path"]
        has_moved = bool(stage_stretches) and config.data.path != saved_path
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
        if has_moved:
            trained_identities = [source["identity"] for source in stage_stretches[-1]["sources"]]
            if [source.identity for source in dataset.training] != trained_identities:
                raise UserError(
                    f"{folder} has finished {describe_stage(saved_stage, number)}, in which data.path was "
                    f"{spell(saved_path)}, and {spell(config.data.path)} has other text. Keep it, or start "
                    "another run with run.name=NAME."
                )
        checkpoint = replace(checkpoint, validation=relocated(checkpoint.validation, dataset.validation))
    return checkpoint


def resolve_data(
    config: Config,
    checkpoint: Checkpoint | None,
    is_resumed: bool,
    stage: int,
    ended_stage: Config | None,
    say: Callable[[str], None],
) -> Start:
    """Have the recipe open or tokenize a stage's data. Return a first `Start`, which nothing has checked yet."""
    recipe = RECIPES.of(config)
    continues = is_resumed or config.resume_from is not None
    if checkpoint:
        tokenizer, new_ids = inherited_tokenizer(checkpoint, config, continues)
    else:
        tokenizer, new_ids = companion_tokenizer(config), range(0)
    if checkpoint and tokenizer and continues:
        checkpoint = with_sources(checkpoint, ended_stage or config, tokenizer, say)
    continued = checkpoint if continues else None

    extras = inherited_extras(checkpoint, continues)
    if tokenizer and new_ids and {TURN_START, TURN_END} & {*config.data.new_tokens}:
        extras = with_default_template(extras, tokenizer)
    extras = recipe.extras(extras, config, tokenizer)
    if ended_stage:
        extras = replace(extras, context=max(extras.context, ended_stage.train.seq_length))
    dataset = recipe.dataset(config, tokenizer, extras, continued, say)
    dataset = _with_known_splits(dataset, continued.known if continued else [])
    if continued and stage:
        dataset = with_earlier_validation(dataset, config, continued.config, continued.validation)
    if checkpoint is None and recipe.reads_corpora:
        extras = with_default_template(extras, dataset.tokenizer)
    return Start(config, dataset, checkpoint, is_resumed, changes=[], extras=extras, stage=stage, new_ids=new_ids)


def fit_model_to_data(config: Config, dataset: Dataset, checkpoint: Checkpoint | None) -> Config:
    """Fill in the model's sizes that follow from the data or from the checkpoint's weights, and check the result."""
    saved_model = checkpoint.config.model if checkpoint else config.model
    tokenizer_size = dataset.tokenizer.vocab_size
    vocab_size = config.model.vocab_size or saved_model.vocab_size or tokenizer_size
    if vocab_size < tokenizer_size:
        raise UserError(f"model.vocab_size={vocab_size} is below the tokenizer's {tokenizer_size}. Set it to null.")
    seq_length = config.train.seq_length
    for source in dataset.training:
        if source.tokens <= seq_length:
            raise UserError(
                f"{source.name} has {source.tokens} tokens to train on, and one sample needs {seq_length + 1}. "
                "Give more text, or lower train.seq_length."
            )
    longest_sequence = max(stage["train"]["seq_length"] for stage in stages_of(config))
    config = with_sizes(config, vocab_size, saved_model.max_position_embeddings or longest_sequence)
    check(config)
    if config.optim.groups:
        from shardwright.optim.groups import check_groups  # This import takes seconds.

        check_groups(config)
    return config


def with_architecture_data(config: Config, dataset: Dataset, say: Callable[[str], None]) -> tuple[Config, Dataset]:
    """Have the architecture find or build what it reads beside the tokens, such as RETRO's database."""
    readable = replace(dataset, validation=dataset.readable_validation)
    config, extended = ARCHITECTURES.of(config.model).with_data(config, readable, say)
    return config, replace(extended, validation=dataset.validation)


def find_eval_tasks(config: Config, say: Callable[[str], None]) -> FoundTasks:
    return find_tasks(as_list(config.eval.tasks), cache_folder(config.data), say, run_folder(config))


def with_eval_tasks(start: Start, found: FoundTasks, stage_configs: list[Config], say: Callable[[str], None]) -> Start:
    """Add the tasks of `eval.tasks`, tokenized for the shortest sequence length among the stages that are left."""
    shortest_sequence = min(config.train.seq_length for config in stage_configs[start.stage :])
    tokenizer = start.dataset.tokenizer
    tasks = [tokenize_task(questions, tokenizer, shortest_sequence, say) for questions in found.question_sets]
    return replace(start, tasks=tasks, fetched_tasks=found.fetched)


def plan_later_stages(
    start: Start, stage_configs: list[Config], say: Callable[[str], None]
) -> list[tuple[Config, Dataset]]:
    """Resolve and check the data of each stage after that of `start`. Return each one's config and dataset."""
    planned = []
    model = start.config.model
    previous_config = start.config
    previous_dataset = start.dataset
    trained_on = start.blend.known
    for number in range(start.stage + 1, len(stage_configs)):
        config = with_sizes(stage_configs[number], model.vocab_size, model.max_position_embeddings)
        config = replace(config, init_from=start.config.init_from, resume_from=start.config.resume_from)
        try:
            dataset = RECIPES.of(config).dataset(config, start.dataset.tokenizer, start.extras, start.continued, say)
            dataset = _with_known_splits(dataset, trained_on)
            dataset = with_earlier_validation(dataset, config, previous_config, previous_dataset.validation)
            config = fit_model_to_data(config, dataset, checkpoint=None)
            refuse_trained_validation(config, dataset, trained_on, previous_dataset.validation, say)
            config, dataset = with_architecture_data(config, dataset, say)
        except UserError as error:
            raise UserError(f"in {describe_stage(stages_of(config)[number], number)}, {error}") from None
        planned.append((config, dataset))
        previous_config = config
        previous_dataset = dataset
        trained_on = [*trained_on, *not_among(dataset.training, trained_on)]
    return planned


def _with_known_splits(dataset: Dataset, trained_on: Sequence[Source]) -> Dataset:
    """Keep the training split of each source that the run has trained on.

    What was held out then stays held out, and the run's position in the rest stays valid.
    """
    ranges = {source.identity: source.ranges for source in trained_on}
    training = [replace(source, ranges=ranges.get(source.identity, source.ranges)) for source in dataset.training]
    return replace(dataset, training=training)
