"""Cutting text into words whatever its case, spacing and punctuation, and hashing any run of them in constant time."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

LONGEST_NGRAM = 100
_PIECE_CHARACTERS = 1 << 16  # Arrays of about this length stay in a core's cache.
_SHARED_CHARACTERS = 1 << 12  # The pieces of a long text overlap by so much, which holds any n-gram of real words.
_LONGEST_WORD = 256
_BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse modulo 2 to the power of 64.
_SEPARATOR, _LETTER, _IDEOGRAPH = range(3)
_CLASSIFIED_CHARACTERS = 0x33480  # Unicode has no letter beyond these.


class Piece(NamedTuple, Generic[T]):
    """A text in lower case, or a part of a long one, with what it belongs to."""

    owner: T
    text: str


def batches_of(texts: Iterable[tuple[T, str]]) -> Iterator[list[Piece[T]]]:
    """Group short texts, and cut up long ones, so that each batch suits one `Words`."""
    batch: list[Piece[T]] = []
    size = 0
    for owner, text in texts:
        text = unicodedata.normalize("NFC", text).casefold()
        for start in range(0, max(len(text) - _SHARED_CHARACTERS, 1), _PIECE_CHARACTERS):
            stop = start + _PIECE_CHARACTERS + _SHARED_CHARACTERS
            batch.append(Piece(owner, text[_cut_near(text, start) : _cut_near(text, stop)]))
            size += len(batch[-1].text) + 1
            if size >= _PIECE_CHARACTERS:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch


def _cut_near(text: str, position: int) -> int:
    """Move a cut within a text back to a space, if one is near, so that it makes no half words."""
    space = text.rfind(" ", position - _LONGEST_WORD, position) if 0 < position < len(text) else -1
    return position if space < 0 else space


@cache
def _character_kinds() -> np.ndarray:
    """Classify every character. Chinese and Japanese have no spaces, so each of their characters is a word."""
    kinds = np.zeros(0x110000, np.uint8)
    for code, character in enumerate(map(chr, range(_CLASSIFIED_CHARACTERS))):
        category = unicodedata.category(character)
        if category[0] in "LNM":
            is_hangul = "\uac00" <= character <= "\ud7a3"
            is_ideograph = category == "Lo" and unicodedata.east_asian_width(character) == "W" and not is_hangul
            kinds[code] = _IDEOGRAPH if is_ideograph else _LETTER
    return kinds


@cache
def _powers(base: int) -> np.ndarray:
    """Return base, base², and so on, modulo 2 to the power of 64, for the longest batch."""
    return np.cumprod(np.full(3 * _PIECE_CHARACTERS, base, np.uint64))


class Words:
    """The words of a batch of pieces, numbered through. A word is a run of letters and digits.

    The hash of some words is a polynomial of their letters. It is a difference of two prefix sums, moved to the origin.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._text = "\n".join(piece.text for piece in pieces)
        codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), "<u4")
        kinds = _character_kinds().take(codes)
        is_letter = kinds != _SEPARATOR
        begins_word = is_letter.copy()
        begins_word[1:] &= (kinds[1:] != _LETTER) | (kinds[:-1] != _LETTER)
        self._starts = np.flatnonzero(begins_word)

        letters = codes[is_letter]
        first_letters = np.append(np.flatnonzero(begins_word[is_letter]), len(letters))
        sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(letters * _powers(_BASE)[: len(letters)], out=sums[1:])
        self._sums = sums[first_letters]
        self._shifts = _powers(pow(_BASE, -1, 2**64))[first_letters] * np.uint64(_BASE)

        piece_starts = np.cumsum([0, *(len(piece.text) + 1 for piece in pieces)])
        # This has the number of each piece's first word, and then the number of all words.
        self.first_words = np.searchsorted(self._starts, piece_starts)

    def __len__(self) -> int:
        return len(self._starts)

    def hashes(self, first_words: np.ndarray, count: int | np.ndarray) -> np.ndarray:
        """Hash the `count` words from each of the `first_words` on."""
        return (self._sums[first_words + count] - self._sums[first_words]) * self._shifts[first_words]

    def pieces_of(self, words: np.ndarray) -> np.ndarray:
        """Return the number of the piece that each word is in."""
        return np.searchsorted(self.first_words, words, "right") - 1

    def quote(self, first_word: int, count: int) -> str:
        """Return the text of some words, with single spaces."""
        kinds = _character_kinds()
        stop = int(self._starts[first_word + count - 1]) + 1
        while stop < len(self._text) and kinds[ord(self._text[stop - 1])] == kinds[ord(self._text[stop])] == _LETTER:
            stop += 1
        return " ".join(self._text[self._starts[first_word] : stop].split())
