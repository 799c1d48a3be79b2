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
    """A reader of one data-parallel rank's micro-batches. Every sample passes through `prepare`."""

    global_batch_size: int
    micro_batch_size: int
    vocab_size: int
    data_rank: int = 0
    data_size: int = 1
    workers: int = 1
    prepare: Callable[[Batch[np.ndarray]], Batch[np.ndarray]] = lambda sample: sample

    def numbers(self, first: int | range) -> np.ndarray:
        """Return the numbers of this rank's samples in a global batch, as `[micro-batches, batch]`.

        `first` is the global batch's first sample, or the range of all its samples. The batch is cut into micro-batches
        before those are dealt to the ranks, so a micro-batch is the same on any layout.
        """
        samples = first if isinstance(first, range) else range(first, first + self.global_batch_size)
        batch = np.arange(samples.start, samples.stop).reshape(-1, self.micro_batch_size)
        return batch[self.data_rank :: self.data_size]

    def batches(self, samples: Samples, firsts: Iterable[int | range]) -> Generator[Batch[np.ndarray], None, None]:
        """Yield this rank's micro-batches for each global batch, which `firsts` gives as `numbers` takes it."""

        def read(numbers: np.ndarray) -> list[Batch[np.ndarray]]:
            return [self.prepare(samples.sample(number, self.vocab_size)) for number in numbers.tolist()]

        def join(tasks: list[Future[list[Batch[np.ndarray]]]]) -> Batch[np.ndarray]:
            return stacked([sample for task in tasks for sample in task.result()], self.micro_batch_size)

        pool = ThreadPoolExecutor(self.workers, thread_name_prefix="loader")
        ahead: deque[Future[Batch[np.ndarray]]] = deque()
        try:
            for first in firsts:
                numbers = self.numbers(first).ravel()
                tasks = [pool.submit(read, part) for part in np.array_split(numbers, min(self.workers, numbers.size))]
                # The join is behind the reads in the queue, so it never takes a thread that one of them needs.
                ahead.append(pool.submit(join, tasks))
                if len(ahead) > _BATCHES_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
