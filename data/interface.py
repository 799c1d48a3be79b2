"""What training needs of a corpus, whatever its format."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Corpus(Protocol):
    """Documents laid end to end as one stream of tokens."""

    location: str
    identity: str  # This is a digest of the contents, which does not depend on where they are stored.
    tokens: int
    documents: int

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read the tokens from position `start` up to `stop`."""

    def document_start(self, document: int) -> int:
        """Return the position of a document's first token. One past the last document gives `tokens`."""

    def documents_near(self, position: int, extra: int = 0) -> tuple[int, np.ndarray]:
        """Find some consecutive documents, one of which would hold `position` if all had `extra` more tokens.

        Return the number of the first, and their edges: their starts, followed by the end of the last.
        """


def document_at(corpus: Corpus, position: int) -> int:
    """Return the number of the document that holds the token at `position`."""
    first, edges = corpus.documents_near(position)
    return first + int(np.searchsorted(edges, position, "right")) - 1


def locate(first_tokens: Sequence[int], first_documents: Sequence[int], position: int, extra: int) -> tuple[int, int]:
    """Find the part of a corpus, such as a shard, that would hold `position` if every document had `extra` more tokens.

    The parts begin at `first_tokens` and `first_documents`. Return the part's number, and the position within it.
    """

    def start_of(part: int) -> int:
        return first_tokens[part] + extra * first_documents[part]

    part = bisect_right(range(len(first_tokens)), position, key=start_of) - 1
    return part, position - start_of(part)
