"""What training needs of a corpus, whatever its format, and the part of it that a run uses."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Protocol

import numpy as np

from shardwright.data.indexed import IndexedCorpus, indexed_prefix
from shardwright.data.shards import ShardedCorpus, is_prepared
from shardwright.data.storage import forget_open_files

Ranges = Sequence[Sequence[int]]  # of tokens, each [start, stop), in order
_HELD_OUT_RUNS = 32


class Corpus(Protocol):
    """Documents laid end to end as one stream of tokens."""

    location: str
    identity: str  # of the contents, wherever they lie
    tokens: int
    documents: int

    def read(self, start: int, stop: int) -> np.ndarray: ...

    def document_start(self, document: int) -> int:
        """The position of a document's first token. One past the last document gives `tokens`."""


def open_corpus(location: str) -> Corpus | None:
    """The tokenized corpus at `location`, or None if that is something else."""
    forget_open_files()
    if is_prepared(location):
        return ShardedCorpus(location)
    prefix = indexed_prefix(location)
    return None if prefix is None else IndexedCorpus(prefix)


def document_at(corpus: Corpus, position: int) -> int:
    return bisect_right(range(corpus.documents), position, key=corpus.document_start) - 1


def spread_documents(corpus: Corpus, count: int) -> Ranges:
    """`count` whole documents, in runs spaced evenly through the corpus. No seed moves them."""
    runs, others = min(count, _HELD_OUT_RUNS), corpus.documents - count
    bounds = []
    for run in range(runs):
        passed_over = others * (2 * run + 1) // (2 * runs)
        bounds += [passed_over + count * run // runs, passed_over + count * (run + 1) // runs]
    with ThreadPoolExecutor(8) as pool:  # each is a request or two on an object store
        starts = list(pool.map(corpus.document_start, bounds))
    return [[start, stop] for start, stop in zip(starts[::2], starts[1::2], strict=True) if start < stop]


def all_but(corpus: Corpus, ranges: Ranges) -> Ranges:
    edges = [0, *(edge for pair in ranges for edge in pair), corpus.tokens]
    return [[start, stop] for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


class Excerpt:
    """Ranges of a corpus, joined into one stream."""

    def __init__(self, corpus: Corpus, ranges: Ranges) -> None:
        self.corpus, self._ranges = corpus, ranges
        *self._firsts, self.tokens = accumulate((stop - start for start, stop in ranges), initial=0)

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where these positions of the stream lie in the corpus."""
        number = bisect_right(self._firsts, start) - 1
        while start < stop:
            at = self._ranges[number][0] + start - self._firsts[number]
            end = min(self._ranges[number][1], at + stop - start)
            yield at, end
            start, number = start + end - at, number + 1

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [self.corpus.read(*span) for span in self.spans(start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
