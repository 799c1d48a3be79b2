"""Refusing a path on disk that leads nowhere, before any slow import and before any data is tokenized."""

from shardwright.conf.schema import Config, as_list
from shardwright.conf.stages import expand_stages
from shardwright.data.inputs import refuse_missing
from shardwright.data.tasks.entries import TaskEntry
from shardwright.stored.checkpoint import newest_checkpoint
from shardwright.training.start import run_folder


def refuse_missing_inputs(config: Config) -> None:
    """Check the paths that the run must read. A run that continues may have lost those of its finished stages."""
    is_continued = config.resume_from or newest_checkpoint(run_folder(config))
    stage_configs = expand_stages(config)
    paths = [path for stage in stage_configs[-1 if is_continued else 0 :] for path in as_list(stage.data.path)]
    paths += [*as_list(config.data.val_path), *as_list(config.data.tokenizer), *as_list(config.retrieval.path)]
    paths += [entry.source for entry in map(TaskEntry.parse, as_list(config.eval.tasks))]
    for path in paths:
        if path.startswith("/"):  # Anything else is a URL or a name.
            refuse_missing(path)
