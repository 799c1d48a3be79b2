"""A run's data, as plain values that every rank can be given, and the samples that they stand for."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from shardwright.data.batch import PADDING, Batch, next_token_sample
from shardwright.data.corpus import Excerpt, Ranges, length_of, open_corpus
from shardwright.data.interface import Corpus
from shardwright.data.rules import PRESENT_RULES, DataRules
from shardwright.data.streams import Frame, framed, parts_of
from shardwright.errors import UserError
from shardwright.stored.migrations.corpora import rules_numbered, upgrade_source

_MARKED_TOKENS = 256


@dataclass(frozen=True)
class Source:
    """The tokens that a run takes from one corpus. Checkpoints, data.json and retrieval databases store its fields."""

    name: str
    location: str
    identity: str  # This is a digest of the corpus and of its frames.
    ranges: Ranges
    weight: int
    rules: int = PRESENT_RULES.number  # This is the number of the source's `data_rules`.
    # These say what is added to the documents of each part of the corpus as they are read.
    frames: Sequence[Frame] = ()
    # These digests of some of its text identify the source after it has grown or been regrouped.
    marks: Sequence[str] = ()

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        """Make a source from its stored JSON."""
        return cls(**upgrade_source(stored))

    @property
    def data_rules(self) -> DataRules:
        """The rules by which its files are read and its samples are ordered."""
        return rules_numbered(self.rules)

    @property
    def tokens(self) -> int:
        return length_of(self.ranges)

    def has_tokens_of(self, source: "Source") -> bool:
        """Tell whether both are the same ranges of the same corpus, wherever that lies."""
        return (self.identity, self.ranges) == (source.identity, source.ranges)

    def is_remade_of(self, source: "Source") -> bool:
        """Tell whether this is another corpus with some of the same text, as when that has grown or been regrouped."""
        return self.identity != source.identity and not set(self.marks).isdisjoint(source.marks)

    def overlaps(self, source: "Source") -> bool:
        """Tell whether both take some of the same tokens from one corpus."""
        return self.identity == source.identity and any(
            start < other_stop and other_start < stop
            for (start, stop), (other_start, other_stop) in itertools.product(self.ranges, source.ranges)
        )

    def open(self) -> Excerpt:
        """Open the source's stream of tokens, and refuse a corpus that has changed."""
        corpus = open_corpus(self.location, self.data_rules)
        if corpus is not None:
            corpus = framed(corpus, [Frame(*frame) for frame in self.frames])  # JSON has them as lists.
        if corpus is None or corpus.identity != self.identity:
            raise UserError(
                f"the corpus of {self.name} at {self.location} is gone or has changed. Put it back; if it was "
                "raw text in the cache, the command that started the run prepares it again."
            )
        return Excerpt(corpus, self.ranges)


def marks_of(corpus: Corpus) -> list[str]:
    """Return digests of the first tokens of each part of the corpus, and of its last tokens."""

    def mark(part: Corpus, start: int) -> str:
        tokens = part.read(start, min(start + _MARKED_TOKENS, part.tokens))
        return hashlib.sha256(tokens.astype("<i8").tobytes()).hexdigest()[:12]

    with ThreadPoolExecutor(16) as pool:  # A mark takes a request on an object store.
        futures = [pool.submit(mark, part, 0) for part in parts_of(corpus) if part.tokens]
        if corpus.tokens:
            futures.append(pool.submit(mark, corpus, max(corpus.tokens - _MARKED_TOKENS, 0)))
        return [future.result() for future in futures]


def identity_of(sources: Sequence[Source]) -> str:
    """Return a digest that is equal for sources that give the same samples, wherever their files lie."""
    facts = [(source.identity, source.ranges, source.weight) for source in sources]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class SamplePosition(NamedTuple):
    """Where a sample comes from."""

    source: int
    epoch: int  # Epochs are counted from 0.
    start: int  # This is the position of the sample's first token in the source's stream.


class ValidationSamples:
    """A source's stream in order, with each token a label once. Samples past its end are padding."""

    def __init__(self, source: Source, seq_length: int) -> None:
        self.seq_length = seq_length
        self._excerpt = source.open()
        self.count = math.ceil(source.tokens / seq_length)

    def place(self, index: int) -> SamplePosition:
        return SamplePosition(0, 0, index * self.seq_length)

    def read(self, index: int, vocab_size: int) -> np.ndarray:
        """Read the `seq_length` + 1 tokens of a sample."""
        excerpt = self._excerpt
        start = self.place(index).start
        sample = np.full(self.seq_length + 1, PADDING, np.int64)
        if index < self.count:
            stop = min(start + self.seq_length, excerpt.tokens)
            # The first token follows the stream's last, which is mostly the end of a document.
            before = (start or excerpt.tokens) - 1
            sample[:1] = read_checked(excerpt, before, before + 1, vocab_size)
            sample[1 : 1 + stop - start] = read_checked(excerpt, start, stop, vocab_size)
        return sample

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        return next_token_sample(self.read(index, vocab_size))


def read_checked(excerpt: Excerpt, start: int, stop: int, vocab_size: int) -> np.ndarray:
    """Read tokens, and refuse any that are outside the vocabulary."""
    return check_vocabulary(excerpt.read(start, stop), excerpt.corpus, vocab_size)


def check_vocabulary(tokens: np.ndarray, corpus: Corpus, vocab_size: int) -> np.ndarray:
    """Return the tokens if all are in the vocabulary.

    Here the error can name the corpus, while a GPU would only fail an assertion.
    """
    if tokens.max() >= vocab_size or (tokens.dtype.kind == "i" and tokens.min() < 0):
        stray = tokens[(tokens < 0) | (tokens >= vocab_size)][0]
        raise UserError(
            f"{corpus.location} holds token {stray}, outside the vocabulary of {vocab_size}. It is "
            "damaged, or data.tokenizer is not the tokenizer that made it."
        )
    return tokens
