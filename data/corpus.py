"""Opening a tokenized corpus of any format, and the ranges of it that a run uses."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from shardwright.data.indexed import open_pairs
from shardwright.data.interface import Corpus
from shardwright.data.rules import PRESENT_RULES, DataRules
from shardwright.data.shards import ShardedCorpus, is_prepared
from shardwright.data.storage import forget_open_files
from shardwright.data.streams import ConcatenatedCorpus

Ranges = Sequence[Sequence[int]]  # These are ranges of tokens as [start, stop), in order.


def open_corpus(location: str, rules: DataRules = PRESENT_RULES) -> Corpus | None:
    """Open the tokenized corpus at `location`, or return None if something else is there."""
    forget_open_files()
    if is_prepared(location):
        return ShardedCorpus(location)
    pairs = open_pairs(location, rules.repairs_document_index)
    if len(pairs) > 1:
        return ConcatenatedCorpus(location, pairs)
    return pairs[0] if pairs else None


def complement(corpus: Corpus, ranges: Ranges) -> Ranges:
    """Return the ranges of the corpus's tokens that lie outside `ranges`."""
    edges = [0, *(edge for pair in ranges for edge in pair), corpus.tokens]
    return [[start, stop] for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def length_of(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


class Excerpt:
    """Ranges of a corpus, joined into one stream."""

    def __init__(self, corpus: Corpus, ranges: Ranges) -> None:
        self.corpus = corpus
        self.ranges = ranges
        *self._stream_starts, self.tokens = accumulate((stop - start for start, stop in ranges), initial=0)

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges of the corpus that hold the stream's positions from `start` up to `stop`."""
        number = bisect_right(self._stream_starts, start) - 1
        while start < stop:
            range_start, range_stop = self.ranges[number]
            span_start = range_start + start - self._stream_starts[number]
            span_stop = min(range_stop, span_start + stop - start)
            yield span_start, span_stop
            start += span_stop - span_start
            number += 1

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [self.corpus.read(*span) for span in self.spans(start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
