"""The n-grams of the items that a corpus should not have, and the search for them in a batch of its text."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.data.overlap.words import Words, batches_of

DEFAULT_NGRAM = 13
SHORTEST_PASSAGE = 5  # A passage of fewer words would be found by chance.
_FILTER_SLOTS_PER_NGRAM = 64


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

    Items are numbered through all references. The index takes about 100 bytes for each of their words.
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
        self._lengths = np.array(sorted(lengths), np.int64)
        # Each n-gram is in `hashes` once. The two arrays of pairs say which items have it, in that order.
        self.hashes, ngrams = np.unique(np.concatenate(hashes), return_inverse=True)
        pairs = np.sort(ngrams * len(self.labels) + np.concatenate(items))
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # This is many times faster than `np.unique`.
        self.pair_ngrams, self.pair_items = np.divmod(pairs, len(self.labels))

        # This Bloom filter has the n-grams and their first words, and so rules out most places with one look-up.
        slot_bits = max((len(self.hashes) * _FILTER_SLOTS_PER_NGRAM).bit_length() - 1, 10)
        self._slot_shift = np.uint64(64 - slot_bits)
        self._filter = np.zeros(1 << slot_bits, bool)
        self._filter[np.concatenate([*head_hashes, self.hashes]) >> self._slot_shift] = True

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
        candidates = np.flatnonzero(self._may_have(words.hashes(positions, self._head)))
        room = words.first_words[words.pieces_of(candidates) + 1] - candidates
        # Each candidate is tried at each length for which its piece has room.
        rows, columns = np.nonzero(room[:, None] >= self._lengths)
        first_words = candidates[rows]
        lengths = self._lengths[columns]
        hashes = words.hashes(first_words, lengths)

        likely = np.flatnonzero(self._may_have(hashes))
        ngrams = np.minimum(np.searchsorted(self.hashes, hashes[likely]), len(self.hashes) - 1)
        is_found = self.hashes[ngrams] == hashes[likely]
        return Matches(first_words[likely[is_found]], ngrams[is_found], lengths[likely[is_found]])

    def _may_have(self, hashes: np.ndarray) -> np.ndarray:
        return self._filter.take((hashes >> self._slot_shift).view(np.int64))
