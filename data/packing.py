"""Packing whole examples into samples in which they do not see each other, and reading those from the cache."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwright.data.batch import IGNORED, PADDING, Batch
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.errors import UserError

# These are the files of a source in the cache. `data/examples.py` writes them.
TOKENS = "tokens.bin"
INDEX = "index.npz"


class ExampleSpan(NamedTuple):
    """A row of the index's array `examples`."""

    start: int  # This is an offset into the file of tokens.
    length: int
    record: int  # This is the number of the record that the example was rendered from.


def pack(lengths: np.ndarray, numbers: range, seq_length: int) -> list[list[int]]:
    """Pack the examples with these numbers into samples by best fit: each goes into the fullest that has room."""
    samples: list[list[int]] = []
    # This sorted list pairs each sample's count of free tokens with the sample's number.
    free_space: list[tuple[int, int]] = []
    for number in numbers:
        length = int(lengths[number])
        best = bisect_left(free_space, (length, 0))
        if best == len(free_space):
            free_space.append((seq_length, len(samples)))
            samples.append([])
        free_tokens, sample = free_space.pop(best)
        samples[sample].append(number)
        insort(free_space, (free_tokens - length, sample))
    return samples


def packed_sample(examples: Sequence[np.ndarray], seq_length: int) -> Batch[np.ndarray]:
    """Make one sample from the `Chat.marked_ids` of its examples."""
    tokens = np.zeros(seq_length, int)
    labels = np.full(seq_length, IGNORED)
    documents = np.full(seq_length, PADDING)
    start = 0
    for number, ids in enumerate(example for example in examples if len(example)):
        stop = start + len(ids)
        tokens[start:stop] = np.where(ids < 0, ~ids, ids)
        labels[start : stop - 1] = np.where(ids[1:] < 0, IGNORED, ids[1:])
        documents[start:stop] = number
        start = stop
    return Batch(tokens, labels, documents)


class PackedSamples:
    """A source's packed samples in order, and then padding."""

    def __init__(self, source: Source, seq_length: int) -> None:
        folder = Path(source.location)
        if not (folder / INDEX).exists():
            raise UserError(
                f"the examples of {source.name} are no longer cached. The run's command prepares them again."
            )
        ((start, stop),) = source.ranges
        with np.load(folder / INDEX) as index:
            self._examples = index["examples"]
            self._first_examples = index["firsts"][start // seq_length :]
        self._tokens = np.memmap(folder / TOKENS, "<i4", "r")
        self._seq_length = seq_length
        self.count = stop // seq_length - start // seq_length

    def examples(self, index: int) -> list[ExampleSpan]:
        """Return the examples that a sample is packed from."""
        if index >= self.count:
            return []
        rows = self._examples[self._first_examples[index] : self._first_examples[index + 1]]
        return [ExampleSpan(*row) for row in rows.tolist()]

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        examples = [self._tokens[span.start : span.start + span.length] for span in self.examples(index)]
        return packed_sample(examples, self._seq_length)


class PackedTrainingSamples:
    """The packed samples of a blend, by their number in the run."""

    def __init__(self, blend: Blend) -> None:
        self._blend = blend
        self._seq_length = blend.cursors[0].seq_length
        self._sources = [PackedSamples(source, self._seq_length) for source in blend.sources]

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        source, _, start = self._blend.place(index)
        return self._sources[source].sample(start // self._seq_length, vocab_size)

    def documents(self, index: int) -> list[int]:
        """Return the numbers that a sample's records have in their source, from 0."""
        source, _, start = self._blend.place(index)
        return [span.record for span in self._sources[source].examples(start // self._seq_length)]
