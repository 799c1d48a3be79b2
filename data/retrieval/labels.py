"""The labels by which a search passes over the records of a query's own document."""

import hashlib
from collections.abc import Sequence

import numpy as np

from shardwright.data.dataset import Source
from shardwright.data.retrieval.chunks import Document
from shardwright.data.tokenizer import Tokenizer

NO_DOCUMENT = -1  # No record has this label.


def fingerprint(tokens: np.ndarray) -> int:
    """Hash a document's tokens to a label below `NO_DOCUMENT`, which is the same in any corpus."""
    return -2 - (int.from_bytes(hashlib.blake2b(tokens.astype("<u4").tobytes(), digest_size=8).digest()) >> 2)


class DocumentLabels:
    """Labels that are the documents' fingerprints, so that a query passes over the copies of its document too.

    `stored/migrations/databases.py` supplies the labels of a database that has others.
    """

    def record_label(self, source: Source, document: Document, tokens: np.ndarray) -> int:
        """Return the label for the records of a document with these tokens."""
        return fingerprint(tokens)

    def recognizes_copies(self, source: Source) -> bool:
        """Tell whether the source's documents have the same labels as their copies elsewhere."""
        return True

    def query_labels(self, source: Source, documents: Sequence[Document], tokenizer: Tokenizer) -> list[list[int]]:
        """Return all labels that the records of these documents may have, as `[kinds of label, documents]`."""
        return [[fingerprint(document.tokens(tokenizer)) for document in documents]]

    def manifest_fields(self) -> dict[str, object]:
        """Return what the manifest's `index` says about the labels. Fingerprints need no table."""
        return {"first_documents": {}}
