"""The validation sources that a stage can read. A finished stage's corpus may be removed at any time."""

from typing import Any

from shardwright.conf.schema import Config
from shardwright.data.dataset import Source
from shardwright.errors import UserError
from shardwright.registry import RECIPES


def samples_unless_gone(source: Source, config: Config) -> Any | None:
    """Open a source's validation samples, or return None if it is gone.

    A source whose server does not answer counts as gone too, since the run can train without it.
    """
    try:
        return RECIPES.of(config).validation_samples(source, config.train.seq_length)
    except UserError:
        return None


def is_gone(source: Source, config: Config) -> bool:
    return samples_unless_gone(source, config) is None
