"""Deriving `train.steps` from `train.epochs` or `train.tokens`, which needs the data and the steps done so far."""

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
from shardwright.stored.checkpoint import newest_checkpoint, open_checkpoint
from shardwright.stored.migrations.configs import stored_train_config
from shardwright.stored.stretches import read_stretches
from shardwright.training.start import run_folder


def with_counted_length(config: Config, say: Callable[[str], None]) -> Config:
    """Return the config with the `train.steps` at which the run has read its tokens or epochs, if it is given those."""
    train = config.train
    tokens = train.tokens if train.epochs is None else _tokens_in_epochs(config, say)
    if tokens is None:
        return config
    key = "train." if train.epochs is None else "train.epochs, with "
    steps = length_in_steps(train.steps, max(tokens - _tokens_ahead(config), 1), train, key)
    return replace(config, train=replace(train, steps=steps))


def _tokens_in_epochs(config: Config, say: Callable[[str], None]) -> int:
    """Count the tokens of the samples in `train.epochs`. This tokenizes raw text."""
    train = config.train
    # Other mistakes show first. Until the length is known, no step lies past it.
    check(replace(config, train=replace(train, steps=2**62)))
    refuse_missing_inputs(config)
    point = find_starting_point(config)
    check_origin(config, point.checkpoint)
    sources = resolve_data(config, point.checkpoint, point.is_resumed, 0, None, say).dataset.training
    epoch_samples = sum((source.tokens - 1) // train.seq_length for source in sources)
    return math.ceil(Fraction(str(train.epochs)) * epoch_samples) * train.seq_length


def _tokens_ahead(config: Config) -> int:
    """Count how many more tokens a run has read than its steps so far would have at the present batch size and length.

    The steps before a fork count as if they had the fork's first settings.
    """
    folder = run_folder(config)
    path = newest_checkpoint(folder)
    if path is None:
        return 0
    step = open_checkpoint(path).counters.step
    stretches = [stretch for stretch in read_stretches(folder) if stretch["first_step"] <= step]
    edges = [0, *(stretch["first_step"] - 1 for stretch in stretches[1:]), step]
    ahead = 0
    for stretch, before, last in zip(stretches, edges, edges[1:], strict=False):
        then, now = (
            (train.samples_through(last) - train.samples_through(before)) * train.seq_length
            for train in (stored_train_config(stretch["train"]), config.train)
        )
        ahead += then - now
    return ahead
