"""A weighted mix of sources: how far each has been read, and so which tokens a sample has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from shardwright.data.batch import Batch, next_token_sample
from shardwright.data.dataset import SamplePosition, Source, identity_of, read_checked
from shardwright.data.interface import document_at
from shardwright.data.order import Cursor, counts, pick


@dataclass(frozen=True)
class Blend:
    """A run's sources with their cursors. Sample i, from `first_sample` on, is a pure function of these and i."""

    sources: list[Source]
    cursors: list[Cursor]  # Each says where its source stands before `first_sample`.
    first_sample: int = 0
    # These sources have left the blend, and may come back.
    resting: list[tuple[Source, Cursor]] = field(default_factory=list)

    @classmethod
    def begin(cls, sources: Sequence[Source], seq_length: int, seed: int) -> Self:
        """Make the blend of a new run."""
        return cls([], []).continued(0, sources, seq_length, seed)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Make a blend from its stored JSON."""
        return cls(
            [Source.parse(source) for source in values["sources"]],
            [Cursor(**cursor) for cursor in values["cursors"]],
            values["first_sample"],
            [(Source.parse(source), Cursor(**cursor)) for source, cursor in values["resting"]],
        )

    @property
    def known(self) -> list[Source]:
        """All sources that the run has trained on."""
        return [*self.sources, *(source for source, _ in self.resting)]

    def cursors_at(self, sample: int) -> list[Cursor]:
        """Return where each source stands before that sample of the run."""
        taken = counts(sample - self.first_sample, [source.weight for source in self.sources]) if self.sources else []
        return [cursor.after(count) for cursor, count in zip(self.cursors, taken, strict=True)]

    def place(self, sample: int) -> SamplePosition:
        """Return where that sample of the run comes from."""
        source, count = pick(sample - self.first_sample, [source.weight for source in self.sources])
        cursor = self.cursors[source].after(count)
        return SamplePosition(source, cursor.epoch, cursor.start)

    def continued(self, sample: int, sources: Sequence[Source], seq_length: int, seed: int) -> Self:
        """Return the blend with these settings from `sample` on. A source that the run knows goes on where it stood."""
        has_same_order = all((cursor.seq_length, cursor.seed) == (seq_length, seed) for cursor in self.cursors)
        if has_same_order and identity_of(sources) == identity_of(self.sources):
            return replace(self, sources=list(sources))  # Their files may have moved.
        resting = [*zip(self.sources, self.cursors_at(sample), strict=True), *self.resting]
        next_stream = len(resting)
        cursors = []
        for source in sources:
            for known_source, cursor in resting:
                if known_source.has_tokens_of(source):
                    resting.remove((known_source, cursor))
                    cursors.append(cursor.adapted(seq_length, seed))
                    break
            else:
                has_pools = source.data_rules.shuffles_in_pools
                cursors.append(Cursor(source.tokens, seq_length, seed, next_stream, has_pools=has_pools))
                next_stream += 1
        return type(self)(list(sources), cursors, sample, resting)


class TrainingSamples:
    """The samples of a blend of corpora, by their number in the run."""

    def __init__(self, blend: Blend) -> None:
        self._blend = blend
        self.seq_length = blend.cursors[0].seq_length
        self.excerpts = [source.open() for source in blend.sources]

    def place(self, index: int) -> SamplePosition:
        return self._blend.place(index)

    def read(self, index: int, vocab_size: int) -> np.ndarray:
        """Read the `seq_length` + 1 tokens of a sample."""
        source, _, start = self.place(index)
        return read_checked(self.excerpts[source], start, start + self.seq_length + 1, vocab_size)

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        return next_token_sample(self.read(index, vocab_size))

    def documents(self, index: int) -> list[int]:
        """Return the numbers, in their corpus, of the documents that a sample has tokens of."""
        source, _, start = self.place(index)
        excerpt = self.excerpts[source]
        numbers: list[int] = []
        for span_start, span_stop in excerpt.spans(start, start + self.seq_length + 1):
            numbers += range(document_at(excerpt.corpus, span_start), document_at(excerpt.corpus, span_stop - 1) + 1)
        return numbers
