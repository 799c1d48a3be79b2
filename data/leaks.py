"""Finding validation text that another source has among its training text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwright.data.dataset import Source
from shardwright.data.interface import Corpus
from shardwright.data.packing import INDEX
from shardwright.errors import UserError

MOST_SEARCHED_TOKENS = 200_000_000  # This holds for training and for validation text, and takes some seconds.
_HEAD_TOKENS = 1024  # Two documents are taken for copies if they have one length and begin with so many equal tokens.


class Leak(NamedTuple):
    """A validation source of which a training source has some text."""

    validation: Source
    training: Source
    share: float  # This fraction of the validation source has leaked.


class _Passage(NamedTuple):
    """The part of a document that a source validates on."""

    source: int
    start: int  # This is counted from the start of the document.
    stop: int


# The keys are the length of a passage's document, and then that document's hash.
_Passages = dict[int, dict[int, list[_Passage]]]


def find_leaks(validation: Sequence[Source], training: Sequence[Source]) -> Iterator[Leak]:
    """Compare the documents of different corpora. Large corpora are passed over, and so are those that are gone."""
    searched = _smallest(_of_other_corpora(validation, training))
    if not searched:
        return
    passages, totals = _passages_of(validation)
    for source in searched:
        shared = [0] * len(validation)
        try:
            trained = _trained_passages(source, passages)
        except UserError:
            continue  # A finished stage's corpus may have been removed.
        for passage in trained:
            shared[passage.source] += passage.stop - passage.start
        for validated, tokens, total in zip(validation, shared, totals, strict=True):
            if tokens and validated.identity != source.identity:
                yield Leak(validated, source, tokens / total)


def find_example_leaks(validation: Sequence[Source], training: Sequence[Source]) -> Iterator[Leak]:
    """Compare the hashes of fine-tuning examples, which the index in each source's folder lists.

    A source that has left the cache is known by its marks: the hashes that would be the first to be held out.
    """
    if not validation:
        return

    def hashes(source: Source, array_name: str) -> np.ndarray:
        with suppress(FileNotFoundError, KeyError), np.load(Path(source.location) / INDEX) as index:
            return np.asarray(index[array_name])
        return np.array([int(mark) for mark in source.marks], np.int64)

    validation_hashes = [hashes(source, "held") for source in validation]
    for source in training:
        training_hashes = hashes(source, "trained_keys")
        for validated, held_hashes in zip(validation, validation_hashes, strict=True):
            if shared := int(np.isin(held_hashes, training_hashes).sum()):
                yield Leak(validated, source, shared / len(held_hashes))


def too_large_to_search(validation: Sequence[Source], training: Sequence[Source]) -> list[Source]:
    """Return the training sources that `find_leaks` passes over for their size."""
    candidates = _of_other_corpora(validation, training)
    searched = _smallest(candidates)
    return [source for source in candidates if source not in searched]


def _of_other_corpora(validation: Sequence[Source], training: Sequence[Source]) -> list[Source]:
    return [source for source in training if any(held.identity != source.identity for held in validation)]


def _smallest(sources: Sequence[Source]) -> list[Source]:
    """Return the smallest sources that together stay within `MOST_SEARCHED_TOKENS`."""
    chosen = []
    tokens = 0
    for source in sorted(sources, key=lambda source: source.tokens):
        tokens += source.tokens
        if tokens <= MOST_SEARCHED_TOKENS:
            chosen.append(source)
    return chosen


def _passages_of(validation: Sequence[Source]) -> tuple[_Passages, list[int]]:
    """Return the passages of the validation sources, and how many tokens of each source they cover."""
    passages: _Passages = defaultdict(lambda: defaultdict(list))
    totals = [0] * len(validation)
    for number, source in enumerate(validation):
        corpus = source.open().corpus
        for start, stop in source.ranges:
            if totals[number] * len(validation) > MOST_SEARCHED_TOKENS:
                break
            for first, length, digest in _documents(corpus, start, stop):
                passages[length][digest].append(_Passage(number, max(start - first, 0), min(stop - first, length)))
            totals[number] += stop - start
    return passages, totals


def _trained_passages(source: Source, passages: _Passages) -> list[_Passage]:
    """Return those of the validation `passages` that the source trains on."""
    corpus = source.open().corpus
    trained: dict[tuple[int, int, int], _Passage] = {}  # A passage counts once, however many copies there are.
    for start, stop in source.ranges:
        for first, length, digest in _documents(corpus, start, stop):
            for number, passage in enumerate(passages.get(length, {}).get(digest, ())):
                if first + passage.start < stop and start < first + passage.stop:
                    trained[length, digest, number] = passage
    return list(trained.values())


def _documents(corpus: Corpus, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the first position, the length and a hash of each document that has some of these tokens."""
    while start < stop:
        _, edges = corpus.documents_near(start)
        edges = edges[np.searchsorted(edges, start, "right") - 1 : np.searchsorted(edges, stop) + 1].tolist()
        tokens = corpus.read(edges[0], min(edges[-2] + _HEAD_TOKENS, edges[-1])).astype(np.uint32)
        for first, end in pairwise(edges):
            head = tokens[first - edges[0] : min(first + _HEAD_TOKENS, end) - edges[0]]
            yield first, end - first, hash(head.tobytes())
        start = edges[-1]
