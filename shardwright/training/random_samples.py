"""Made-up samples like those of a run, for the tools that read no data."""

from dataclasses import replace

import numpy as np

from shardwright.conf.schema import Config
from shardwright.data.batch import Batch, stacked
from shardwright.registry import ARCHITECTURES, RECIPES


def random_batch(config: Config, numbers: np.ndarray) -> Batch[np.ndarray]:
    """Make up the samples that have these `[micro-batches, batch]` numbers. Their end token is 0."""
    recipe = RECIPES.of(config)
    architecture = ARCHITECTURES.of(config.model)
    samples = []
    for number in numbers.flat:
        random = np.random.default_rng([config.seed, number])
        sample = recipe.random_sample(config, random)
        extras = {**sample.extras, **architecture.random_extras(config, random)}
        samples.append(recipe.prepare(replace(sample, extras=extras)))
    return stacked(samples, numbers.shape[1])
