"""The batches of a run's steps, for this data-parallel rank."""

from collections.abc import Generator, Iterable

import numpy as np

from shardwright.data.batch import Batch
from shardwright.data.dataset import Source
from shardwright.data.loader import Loader, Samples
from shardwright.registry import ARCHITECTURES
from shardwright.training.start import Start
from shardwright.training.trainer import Trainer


class Feed:
    """Maps step numbers to this rank's batches, for the steps that follow `start`."""

    def __init__(self, trainer: Trainer, start: Start) -> None:
        config = start.config
        counters = start.counters
        self._start = start
        self._start_step = counters.step
        self._start_samples = counters.samples
        self.loader = Loader(
            config.train.global_batch_size,
            config.train.micro_batch_size or 1,
            start.dataset.tokenizer.vocab_size,
            trainer.world.data_rank,
            trainer.world.data_size,
            config.data.workers,
            trainer.recipe.prepare,
        )
        self._samples = self.with_extras(trainer.recipe.training_samples(start.blend), start.dataset.training)

    def with_extras(self, samples: Samples, sources: list[Source]) -> Samples:
        """Add to the samples what the architecture reads beside their tokens, such as RETRO's neighbours."""
        config = self._start.config
        return ARCHITECTURES.of(config.model).with_extras(samples, sources, config, self._start.dataset)

    def samples_of(self, step: int) -> range:
        """Return the numbers of the samples in a step's global batch."""
        return self._start.config.train.samples_of(step, after=(self._start_step, self._start_samples))

    def batches(self, steps: Iterable[int]) -> Generator[Batch[np.ndarray], None, None]:
        """Yield this rank's batch for each of the steps."""
        return self.loader.batches(self._samples, map(self.samples_of, steps))
