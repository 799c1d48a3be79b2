"""Packing whole examples into samples in which they do not see each other, and reading those from the cache."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardwright.data.batch import IGNORED, PADDING, Batch
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.errors import UserError

TOKENS, INDEX = "tokens.bin", "index.npz"  # of a source in the cache


def pack(lengths: np.ndarray, numbers: range, length: int) -> list[list[int]]:
    """Each example goes into the fullest row that has room for it."""
    rows, rooms = list[list[int]](), list[tuple[int, int]]()
    for number in numbers:
        size = int(lengths[number])
        if (at := bisect_left(rooms, (size, 0))) == len(rooms):
            rooms.append((length, len(rows)))
            rows.append([])
        room, row = rooms.pop(at)
        rows[row].append(number)
        insort(rooms, (room - size, row))
    return rows


def packed_sample(examples: Sequence[np.ndarray], length: int) -> Batch[np.ndarray]:
    """One sample, from the `marked_ids` of its examples."""
    tokens, labels, documents, at = np.zeros(length, int), np.full(length, IGNORED), np.full(length, PADDING), 0
    for number, ids in enumerate(example for example in examples if len(example)):
        stop = at + len(ids)
        tokens[at:stop], documents[at:stop] = np.where(ids < 0, ~ids, ids), number
        labels[at : stop - 1], at = np.where(ids[1:] < 0, IGNORED, ids[1:]), stop
    return Batch(tokens, labels, documents)


class Rows:
    """A source's packed samples in order, and then padding."""

    def __init__(self, source: Source, length: int) -> None:
        folder, ((start, stop),) = Path(source.location), source.ranges
        if not (folder / INDEX).exists():
            raise UserError(
                f"the examples of {source.name} are no longer cached. The run's command prepares them again."
            )
        with np.load(folder / INDEX) as index:
            self._examples, self._firsts = index["examples"], index["firsts"][start // length :]
        self._tokens = np.memmap(folder / TOKENS, "<i4", "r")
        self._length, self.count = length, stop // length - start // length

    def examples(self, row: int) -> list[list[int]]:
        return self._examples[self._firsts[row] : self._firsts[row + 1]].tolist() if row < self.count else []

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        return packed_sample([self._tokens[at : at + size] for at, size, _ in self.examples(index)], self._length)


class TrainingRows:
    def __init__(self, blend: Blend) -> None:
        self._blend, self._length = blend, blend.cursors[0].seq_length
        self._sources = [Rows(source, self._length) for source in blend.sources]

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        source, _, start = self._blend.place(index)
        return self._sources[source].sample(start // self._length, vocab_size)

    def documents(self, index: int) -> list[int]:
        """The numbers of its records in their source, from 0."""
        source, _, start = self._blend.place(index)
        return [record for *_, record in self._sources[source].examples(start // self._length)]
