"""Filling in what format version 1 did not store about a run. Nothing here imports torch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwright.conf.schema import Config
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source, identity_of
from shardwright.data.order import Cursor
from shardwright.data.resolve import resolve
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.migrations.corpora import FIRST_RULES
from shardwright.stored.stretches import read_stretches

# Under version 1, these had sequences of 4,096 without document masks, and no context parallelism.
_CHANGED_EXPERIMENTS = {"exp=llama_1b", "exp=llama_8b", "exp=llama_70b"}


def with_sources(
    checkpoint: Checkpoint, config: Config, tokenizer: Tokenizer, say: Callable[[str], None]
) -> Checkpoint:
    """Return the checkpoint with its blend and validation sources, of which version 1 stored only a digest.

    The sources are those that fit the digest: of the checkpoint's own config, of the new one, or of its run folder.
    """
    if checkpoint.blend:
        return checkpoint
    saved = checkpoint.config

    def candidates() -> Iterator[tuple[list[Source], list[Source]]]:
        moved = replace(
            saved.data, path=config.data.path, val_path=config.data.val_path, cache_dir=config.data.cache_dir
        )
        for data in (saved.data, moved):
            with suppress(UserError, ValueError):
                dataset = resolve(replace(data, tokenizer=None), None, tokenizer, say, rules=FIRST_RULES)
                yield dataset.training, dataset.validation
        for stretch in read_stretches(checkpoint.path.parent.parent):
            yield [Source.parse(source) for source in stretch["sources"]], []

    for training, validation in candidates():
        if identity_of(training) == checkpoint.data["training"]:
            blend = Blend.begin(training, saved.train.seq_length, saved.seed)
            return replace(checkpoint, blend=blend, validation=validation)
    return checkpoint


def stored_blend(stretch: dict[str, Any], sources: list[Source], seq_length: int) -> Blend:
    """Return the blend of an entry of data.json. Version 1 stored no cursors, and began the blend at every start."""
    if "cursors" not in stretch:
        return Blend.begin(sources, seq_length, stretch["seed"])
    return Blend(sources, [Cursor(**cursor) for cursor in stretch["cursors"]], stretch["blend_start"])


def with_first_experiment_settings(config: Config, checkpoint: Checkpoint, given: Collection[str]) -> Config:
    """Return `config` with the settings that a shipped experiment had under version 1, if the run began then.

    `given` has the keys and presets of the command line. A key that the user has given keeps its value.
    """
    began_with_version_1 = not checkpoint.blend or any(source.data_rules == FIRST_RULES for source in checkpoint.known)
    if not began_with_version_1 or _CHANGED_EXPERIMENTS.isdisjoint(given):
        return config
    kept = {"train": ("seq_length", "global_batch_size"), "model": ("reset_attention_mask",)}
    for section, names in kept.items():
        saved = getattr(checkpoint.config, section)
        values = {name: getattr(saved, name) for name in names if f"{section}.{name}" not in given}
        config = replace(config, **{section: replace(getattr(config, section), **values)})
    if "parallel.context" not in given:
        config = replace(config, parallel=replace(config.parallel, context=1))
    return config
