"""Deriving `train.steps` from `train.epochs`, which needs the size of the data."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from shardwright.conf.schema import Config
from shardwright.conf.stages import length_in_steps
from shardwright.launch.checks import check
from shardwright.launch.input_paths import refuse_missing_inputs
from shardwright.launch.origin import check_origin, find_starting_point
from shardwright.launch.stage_data import resolve_data


def with_epochs(config: Config, say: Callable[[str], None]) -> Config:
    """Return the config with the `train.steps` of its `train.epochs`, if it has them. This tokenizes raw text."""
    train = config.train
    if train.epochs is None:
        return config
    # Other mistakes show first. Until the length is known, no step lies past it.
    check(replace(config, train=replace(train, steps=2**62)))
    refuse_missing_inputs(config)
    point = find_starting_point(config)
    check_origin(config, point.checkpoint)
    sources = resolve_data(config, point.checkpoint, point.is_resumed, 0, None, say).dataset.training
    epoch_samples = sum((source.tokens - 1) // train.seq_length for source in sources)
    samples = max(math.ceil(Fraction(str(train.epochs)) * epoch_samples), 1)
    steps = length_in_steps(train.steps, samples * train.seq_length, train, "train.epochs, with ")
    return replace(config, train=replace(train, steps=steps))
