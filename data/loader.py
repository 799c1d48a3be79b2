"""A data-parallel rank's share of each batch, read ahead in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shardwright.data.batch import Batch, stacked

_BATCHES_AHEAD = 2


class Samples(Protocol):
    """Samples that can be read in any order, by their number."""

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        """Return a sample. This must be a pure function of `index`, and several threads call it."""


@dataclass(frozen=True)
class Loader:
    """A reader of one data-parallel rank's micro-batches. Every sample passes through the recipe's `prepare`.

    `data_size` is the number of data-parallel ranks, and `workers` is the number of threads that read.
    """

    global_batch_size: int
    micro_batch_size: int
    vocab_size: int
    data_rank: int = 0
    data_size: int = 1
    workers: int = 1
    prepare: Callable[[Batch[np.ndarray]], Batch[np.ndarray]] = lambda sample: sample

    def numbers(self, global_batch: int | range) -> np.ndarray:
        """Return the numbers of this rank's samples in a global batch, with a row for each micro-batch.

        `global_batch` is the range of the batch's sample numbers, or just the first if it has `global_batch_size`. It
        is cut into micro-batches before those are dealt to the ranks, so a micro-batch is the same on any layout.
        """
        if not isinstance(global_batch, range):
            global_batch = range(global_batch, global_batch + self.global_batch_size)
        micro_batches = np.arange(global_batch.start, global_batch.stop).reshape(-1, self.micro_batch_size)
        return micro_batches[self.data_rank :: self.data_size]

    def batches(
        self, samples: Samples, global_batches: Iterable[int | range]
    ) -> Generator[Batch[np.ndarray], None, None]:
        """Yield this rank's micro-batches for each global batch, which is a range of samples or its first sample."""

        def read(numbers: np.ndarray) -> list[Batch[np.ndarray]]:
            return [self.prepare(samples.sample(number, self.vocab_size)) for number in numbers.tolist()]

        def collate(tasks: list[Future[list[Batch[np.ndarray]]]]) -> Batch[np.ndarray]:
            return stacked([sample for task in tasks for sample in task.result()], self.micro_batch_size)

        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="loader")
        ahead: deque[Future[Batch[np.ndarray]]] = deque()
        try:
            for global_batch in global_batches:
                numbers = self.numbers(global_batch).ravel()
                parts = np.array_split(numbers, min(self.workers, numbers.size))
                tasks = [pool.submit(read, part) for part in parts]
                # This cannot deadlock: `collate` is queued behind its reads, so it never takes a thread that they need.
                ahead.append(pool.submit(collate, tasks))
                if len(ahead) > _BATCHES_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
