"""Corpora made of others: several as one, and one whose documents get start and end tokens as they are read."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardwright.data.interface import Corpus, locate


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


class ConcatenatedCorpus:
    """Several corpora, one after another."""

    def __init__(self, location: str, parts: Sequence[Corpus]) -> None:
        self.location = location
        self.parts = parts
        self.identity = _digest([part.identity for part in parts])
        *self._first_tokens, self.tokens = accumulate((part.tokens for part in parts), initial=0)
        *self._first_documents, self.documents = accumulate((part.documents for part in parts), initial=0)

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            if start >= self.tokens:
                raise IndexError(f"token {start} of a corpus of {self.tokens}")
            number = bisect_right(self._first_tokens, start) - 1
            part = self.parts[number]
            part_start = self._first_tokens[number]
            pieces.append(part.read(start - part_start, min(stop - part_start, part.tokens)))
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def document_start(self, document: int) -> int:
        number = bisect_right(self._first_documents, document) - 1
        return self._first_tokens[number] + self.parts[number].document_start(document - self._first_documents[number])

    def documents_near(self, position: int, extra: int = 0) -> tuple[int, np.ndarray]:
        number, within = locate(self._first_tokens, self._first_documents, position, extra)
        first, starts = self.parts[number].documents_near(within, extra)
        return self._first_documents[number] + first, self._first_tokens[number] + starts


class Frame(NamedTuple):
    """How to change every document: drop its first `skipped` tokens, and put those `before` and `after` around it."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()
    skipped: int = 0


class FramedCorpus:
    """A corpus whose documents get a `Frame` as they are read."""

    def __init__(self, corpus: Corpus, frame: Frame) -> None:
        self._corpus = corpus
        self._frame = frame
        self._extra = len(frame.before) + len(frame.after) - frame.skipped  # A document gains this many tokens.
        self.location = corpus.location
        self.identity = _digest([corpus.identity, frame])
        self.documents = corpus.documents
        self.tokens = corpus.tokens + self._extra * corpus.documents

    def read(self, start: int, stop: int) -> np.ndarray:
        before, after, skipped = self._frame
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            first_document, edges = self.documents_near(start)
            positions = np.arange(start, min(stop, edges[-1]))
            documents = np.searchsorted(edges, positions, "right") - 1
            from_start = positions - edges[documents]
            from_end = positions - edges[documents + 1]  # This is negative.
            is_before = from_start < len(before)
            is_after = from_end >= -len(after)
            is_stored = ~(is_before | is_after)

            tokens = np.empty_like(positions)
            tokens[is_before] = np.array(before, np.int64)[from_start[is_before]]
            tokens[is_after] = np.array(after, np.int64)[from_end[is_after]]
            stored = (positions - self._extra * (first_document + documents) - len(before) + skipped)[is_stored]
            if len(stored):
                tokens[is_stored] = self._corpus.read(int(stored[0]), int(stored[-1]) + 1)[stored - stored[0]]
            pieces.append(tokens)
            start += len(tokens)
        return np.concatenate(pieces)

    def document_start(self, document: int) -> int:
        return self._corpus.document_start(document) + self._extra * document

    def documents_near(self, position: int, extra: int = 0) -> tuple[int, np.ndarray]:
        first, starts = self._corpus.documents_near(position, extra + self._extra)
        return first, starts + self._extra * np.arange(first, first + len(starts))


def parts_of(corpus: Corpus) -> Sequence[Corpus]:
    """Return the corpora that `corpus` concatenates, or else just itself."""
    return corpus.parts if isinstance(corpus, ConcatenatedCorpus) else [corpus]


def framed(corpus: Corpus, frames: Sequence[Frame]) -> Corpus:
    """Apply a frame to each part of the corpus. Without frames, return the corpus itself."""
    if not frames:
        return corpus
    parts = [
        FramedCorpus(part, frame) if any(frame) else part for part, frame in zip(parts_of(corpus), frames, strict=False)
    ]
    return ConcatenatedCorpus(corpus.location, parts) if len(parts) > 1 else parts[0]
