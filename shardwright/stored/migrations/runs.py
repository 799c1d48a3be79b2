"""What a checkpoint of version 1 does not say of its run, and a later one does. Nothing here imports torch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from shardwright.conf.schema import Config
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source, identity_of
from shardwright.data.resolve import resolve
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.stretches import read_stretches

# They had sequences of 4,096 without document masks, and no context parallelism.
_CHANGED_EXPERIMENTS = {"exp=llama_1b", "exp=llama_8b", "exp=llama_70b"}


def with_sources(
    checkpoint: Checkpoint, config: Config, tokenizer: Tokenizer, say: Callable[[str], None]
) -> Checkpoint:
    """It has only their digest. They are those of its own config, of the new one, or of its run folder that fit it."""
    if checkpoint.blend:
        return checkpoint
    saved = checkpoint.config

    def candidates() -> Iterator[tuple[list[Source], list[Source]]]:
        moved = replace(
            saved.data, path=config.data.path, val_path=config.data.val_path, cache_dir=config.data.cache_dir
        )
        for data in (saved.data, moved):
            with suppress(UserError, ValueError):
                dataset = resolve(replace(data, tokenizer=None), None, tokenizer, say, rules=1)
                yield dataset.training, dataset.validation
        for stretch in read_stretches(checkpoint.path.parent.parent):
            yield [Source(**source) for source in stretch["sources"]], []

    for training, validation in candidates():
        if identity_of(training) == checkpoint.data["training"]:
            blend = Blend.begin(training, saved.train.seq_length, saved.seed)
            return replace(checkpoint, blend=blend, validation=validation)
    return checkpoint


def with_first_recipe(config: Config, checkpoint: Checkpoint, given: Collection[str]) -> Config:
    """A run that began with an earlier form of a shipped experiment goes on with that."""
    began_before = not checkpoint.blend or any(source.rules == 1 for source in checkpoint.blend.known)
    if not began_before or _CHANGED_EXPERIMENTS.isdisjoint(given):
        return config
    kept = {"train": ("seq_length", "global_batch_size"), "model": ("reset_attention_mask",)}
    for section, names in kept.items():
        saved = getattr(checkpoint.config, section)
        values = {name: getattr(saved, name) for name in names if f"{section}.{name}" not in given}
        config = replace(config, **{section: replace(getattr(config, section), **values)})
    if "parallel.context" not in given:
        config = replace(config, parallel=replace(config.parallel, context=1))
    return config
