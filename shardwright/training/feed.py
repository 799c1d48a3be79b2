"""The batches of a run's steps, for this data rank."""

from collections.abc import Generator, Iterable

import numpy as np

from shardwright.data.batch import Batch
from shardwright.data.dataset import Source
from shardwright.data.loader import Loader, Samples
from shardwright.registry import ARCHITECTURES
from shardwright.training.start import Start
from shardwright.training.trainer import Trainer


class Feed:
    def __init__(self, trainer: Trainer, start: Start) -> None:
        config, recipe, world, counters = start.config, trainer.recipe, trainer.world, start.counters
        self._start, self._after = start, (counters.step, counters.samples)
        self.loader = Loader(
            config.train.global_batch_size,
            config.train.micro_batch_size or 1,
            start.dataset.tokenizer.vocab_size,
            world.data_rank,
            world.data_size,
            config.data.workers,
            recipe.prepare,
        )
        self._samples = self.with_extras(recipe.training_samples(start.blend), start.dataset.training)

    def with_extras(self, samples: Samples, sources: list[Source]) -> Samples:
        config = self._start.config
        return ARCHITECTURES.of(config.model).with_extras(samples, sources, config, self._start.dataset)

    def samples_of(self, step: int) -> range:
        return self._start.config.train.samples_of(step, self._after)

    def batches(self, steps: Iterable[int]) -> Generator[Batch[np.ndarray], None, None]:
        return self.loader.batches(self._samples, map(self.samples_of, steps))
