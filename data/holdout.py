"""Which tokens of a corpus are for validation. They are spread evenly through it, and no seed moves them."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwright.conf.schema import DataConfig
from shardwright.data.corpus import Ranges, length_of
from shardwright.data.interface import Corpus
from shardwright.data.rules import DataRules

_MOST_RANGES = 32
_SHORTEST_CUT_RANGE = 4096  # This is in tokens.
_TOLERANCE = 0.1  # Whole documents may miss the number of tokens to hold out by this fraction.


def held_out(corpus: Corpus, data: DataConfig, rules: DataRules) -> Ranges:
    """Choose the validation tokens of a corpus in `data.path`."""
    if data.val_path or data.val_fraction == 0:
        return []
    share = min(data.val_fraction, data.val_tokens / max(corpus.tokens, 1))
    documents = min(max(round(share * corpus.documents), 1), corpus.documents - 1)
    return _choose(corpus, share, documents, rules)


def validated(corpus: Corpus, data: DataConfig, rules: DataRules) -> Ranges:
    """Choose the validation tokens of a corpus in `data.val_path`."""
    share = min(data.val_tokens / max(corpus.tokens, 1), 1)
    return _choose(corpus, share, math.ceil(corpus.documents * share), rules)


def _choose(corpus: Corpus, share: float, documents: int, rules: DataRules) -> Ranges:
    """Choose about that share of the tokens. Whole documents come first, since the rest of a cut one is trained on."""
    target = math.ceil(share * corpus.tokens)
    ranges = _documents_by_count(corpus, documents)
    if rules.holds_out_by_tokens:
        for choose in (_documents_by_length, _cut_ranges):
            if abs(length_of(ranges) - target) > _TOLERANCE * target:
                ranges = choose(corpus, target)
    return ranges


def _documents_by_count(corpus: Corpus, count: int) -> Ranges:
    """Choose `count` documents, in evenly spaced runs."""
    runs = min(count, _MOST_RANGES)
    training_documents = corpus.documents - count
    bounds = []
    for run in range(runs):
        passed_over = training_documents * (2 * run + 1) // (2 * runs)
        bounds += [passed_over + count * run // runs, passed_over + count * (run + 1) // runs]
    with ThreadPoolExecutor(8) as pool:  # A bound takes a request or two on an object store.
        starts = list(pool.map(corpus.document_start, bounds))
    return [[start, stop] for start, stop in zip(starts[::2], starts[1::2], strict=True) if start < stop]


def _documents_by_length(corpus: Corpus, target: int) -> Ranges:
    """Choose runs of documents with about `target` tokens. A run makes up for the error of those before it."""

    def nearest_edge(position: int) -> int:
        _, edges = corpus.documents_near(min(position, corpus.tokens - 1))
        return int(edges[np.abs(edges - position).argmin()])

    ranges = []
    held_tokens = previous_stop = 0
    for run in range(_MOST_RANGES):
        passed_over = (corpus.tokens - target) * (2 * run + 1) // (2 * _MOST_RANGES)
        start = nearest_edge(max(passed_over + held_tokens, previous_stop))
        missing_tokens = max(target * (run + 1) // _MOST_RANGES - held_tokens, 0)
        stop = nearest_edge(start + missing_tokens)
        if start < stop:
            ranges.append([start, stop])
            held_tokens += stop - start
            previous_stop = stop
    return ranges


def _cut_ranges(corpus: Corpus, target: int) -> Ranges:
    """Choose exactly `target` tokens, whatever the documents. The last range ends where the corpus does."""
    runs = min(max(target // _SHORTEST_CUT_RANGE, 1), _MOST_RANGES)
    ranges = []
    for run in range(runs):
        passed_over = (corpus.tokens - target) * (run + 1) // runs
        ranges.append([passed_over + target * run // runs, passed_over + target * (run + 1) // runs])
    return ranges
