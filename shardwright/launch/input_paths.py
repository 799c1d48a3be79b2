"""Refusing a path on disk that leads nowhere, before any slow import and before any data is tokenized."""

from shardwright.conf.schema import Config, as_list
from shardwright.conf.stages import describe_stage, expand_stages, stages_of
from shardwright.data.inputs import refuse_missing
from shardwright.data.tasks.entries import TaskEntry
from shardwright.errors import UserError
from shardwright.stored.checkpoint import newest_checkpoint
from shardwright.training.start import run_folder


def refuse_missing_inputs(config: Config) -> None:
    """Check the paths that the run must read. A run that continues may have lost those of its finished stages."""
    is_continued = config.resume_from or newest_checkpoint(run_folder(config))
    for number, stage in list(enumerate(expand_stages(config)))[-1 if is_continued else 0 :]:
        try:
            _refuse_any_missing(as_list(stage.data.path))
        except UserError as error:
            place = f"in {describe_stage(stages_of(stage)[number], number)}, " if number else ""
            raise UserError(f"{place}{error}") from None
    _refuse_any_missing(
        [*as_list(config.data.val_path), *as_list(config.data.tokenizer), *as_list(config.retrieval.path)]
    )
    _refuse_any_missing([entry.source for entry in map(TaskEntry.parse, as_list(config.eval.tasks))])


def _refuse_any_missing(paths: list[str]) -> None:
    for path in paths:
        if path.startswith("/"):  # Anything else is a URL or a name.
            refuse_missing(path)
