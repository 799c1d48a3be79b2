"""The n-grams of the items that a corpus should not have, and the search for them in a batch of its text."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.data.overlap.words import Words, batches_of

DEFAULT_NGRAM = 13
SHORTEST_PASSAGE = 5  # A passage of fewer words would be found by chance.
_FILTER_SLOTS_PER_NGRAM = 32


class Reference(NamedTuple):
    """A task, or some validation text. Each item has a label for messages, and passages that give it away."""

    name: str
    items: Iterable[tuple[str, Sequence[str]]]


class Matches(NamedTuple):
    """The places at which a batch of words has an n-gram of the index, in the order of the text."""

    first_words: np.ndarray
    ngrams: np.ndarray  # These are the n-grams' numbers in `NgramIndex.hashes`.
    lengths: np.ndarray


class NgramIndex:
    """Every run of `ngram` words of the items' passages. A shorter passage counts as one n-gram, if it is not tiny.

    Items are numbered through all references. The index takes about 60 bytes for each of their words.
    """

    def __init__(self, references: Sequence[Reference], ngram: int) -> None:
        self.names = [reference.name for reference in references]
        self.labels: list[str] = []
        self.first_items: list[int] = []  # This has each reference's first item, and then the number of all items.
        self._head = min(SHORTEST_PASSAGE, ngram)  # No n-gram has fewer words.

        hashes = [np.empty(0, np.uint64)]
        head_hashes = [np.empty(0, np.uint64)]
        items = [np.empty(0, np.int64)]
        lengths: set[int] = set()
        for batch in batches_of(self._passages(references)):
            words = Words(batch)
            positions = np.arange(len(words))
            pieces = words.pieces_of(positions)
            length = np.minimum(np.diff(words.first_words), ngram)[pieces]
            fits = (length >= self._head) & (positions + length <= words.first_words[pieces + 1])
            hashes.append(words.hashes(positions[fits], length[fits]))
            head_hashes.append(words.hashes(positions[fits], self._head))
            items.append(np.array([piece.owner for piece in batch])[pieces[fits]])
            lengths.update(np.unique(length[fits]).tolist())
        self._lengths = sorted(lengths)
        # Each n-gram is in `hashes` once. The two arrays of pairs say which items have it, in that order.
        self.hashes, ngrams = np.unique(np.concatenate(hashes), return_inverse=True)
        pairs = np.unique(ngrams * len(self.labels) + np.concatenate(items))
        self.pair_ngrams, self.pair_items = np.divmod(pairs, len(self.labels))

        # Few places of a corpus begin as some n-gram does, and this table tells them at the cost of one look-up.
        slot_bits = max((len(self.hashes) * _FILTER_SLOTS_PER_NGRAM).bit_length() - 1, 10)
        self._slot_shift = np.uint64(64 - slot_bits)
        self._has_head = np.zeros(1 << slot_bits, bool)
        self._has_head[np.concatenate(head_hashes) >> self._slot_shift] = True

    def _passages(self, references: Sequence[Reference]) -> Iterator[tuple[int, str]]:
        """Yield each passage with its item's number, and note the items' labels."""
        for reference in references:
            self.first_items.append(len(self.labels))
            for label, passages in reference.items:
                yield from ((len(self.labels), passage) for passage in passages)
                self.labels.append(label)
        self.first_items.append(len(self.labels))

    @property
    def digest(self) -> str:
        """A text that is equal for indexes which find the same documents."""
        return hashlib.sha256(self.hashes.astype("<u8").tobytes()).hexdigest()[:16]

    def search(self, words: Words) -> Matches:
        """Find the n-grams that lie within one of the batch's pieces."""
        positions = np.arange(max(len(words) - self._head + 1, 0))
        slots = (words.hashes(positions, self._head) >> self._slot_shift).view(np.int64)
        candidates = np.flatnonzero(self._has_head.take(slots))
        room = words.first_words[words.pieces_of(candidates) + 1] - candidates
        found = [np.empty((3, 0), np.int64)]
        for length in self._lengths:
            first_words = candidates[room >= length]
            hashes = words.hashes(first_words, length)
            ngrams = np.minimum(np.searchsorted(self.hashes, hashes), len(self.hashes) - 1)
            is_found = self.hashes[ngrams] == hashes
            found.append(np.stack([first_words[is_found], ngrams[is_found], np.full(is_found.sum(), length)]))
        matches = np.concatenate(found, 1)
        return Matches(*matches[:, np.argsort(matches[0], kind="stable")])
