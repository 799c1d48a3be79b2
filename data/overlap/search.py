"""Searching a corpus for an index's items, and keeping what a report needs."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwright.data.overlap.index import NgramIndex
from shardwright.data.overlap.texts import Document
from shardwright.data.overlap.words import Words, batches_of


class FoundItem(NamedTuple):
    """An item that the corpus has. `overlap --json` prints these fields."""

    item: str
    share: float  # The corpus has this share of the item's n-grams.
    document: str  # This is the first document that has one of them.
    text: str  # This is the n-gram, as that document has it, in lower case.


class ReferenceOverlap(NamedTuple):
    name: str
    items: int
    too_short: int  # So many of the items have too few words to be searched for.
    found: list[FoundItem]


class OverlapSearch:
    """What the documents so far have of an index's items. Its size depends only on the index."""

    def __init__(self, index: NgramIndex) -> None:
        self.documents = 0
        self.overlapping_documents = 0
        self._index = index
        self._is_seen = np.zeros(len(index.hashes), bool)
        self._first_sightings: dict[int, tuple[str, str]] = {}  # This maps an item to a document's place and a quote.
        self._first_pairs = np.append(0, np.cumsum(np.bincount(index.pair_ngrams)))

    def scan(self, documents: Iterable[Document]) -> Iterator[float]:
        """Search the documents of a corpus, and yield now and then the share of it that is done."""
        previous = previous_overlapping = None
        for batch in batches_of((document, document.text) for document in documents):
            words = Words(batch)
            matches = self._index.search(words)
            pieces = words.pieces_of(matches.first_words)
            for match in np.flatnonzero(~self._is_seen[matches.ngrams]).tolist():
                for item in self._items_with(matches.ngrams[match]):
                    if item not in self._first_sightings:
                        quote = words.quote(matches.first_words[match], matches.lengths[match])
                        self._first_sightings[item] = batch[pieces[match]].owner.place, quote
            self._is_seen[matches.ngrams] = True

            # A long document has several pieces, one after another.
            for piece in batch:
                self.documents += piece.owner is not previous
                previous = piece.owner
            for number in np.unique(pieces):
                self.overlapping_documents += batch[number].owner is not previous_overlapping
                previous_overlapping = batch[number].owner
            yield batch[-1].owner.share_read

    def _items_with(self, ngram: int) -> list[int]:
        return self._index.pair_items[self._first_pairs[ngram] : self._first_pairs[ngram + 1]].tolist()

    def overlaps(self) -> list[ReferenceOverlap]:
        """Return the result for each reference of the index."""
        index = self._index
        ngrams = np.bincount(index.pair_items, minlength=len(index.labels))
        seen = np.bincount(index.pair_items, self._is_seen[index.pair_ngrams], len(index.labels))
        overlaps = []
        for name, (first, stop) in zip(index.names, pairwise(index.first_items), strict=True):
            found = [
                FoundItem(index.labels[item], float(seen[item] / ngrams[item]), *self._first_sightings[item])
                for item in range(first, stop)
                if seen[item]
            ]
            overlaps.append(ReferenceOverlap(name, stop - first, int((ngrams[first:stop] == 0).sum()), found))
        return overlaps
