"""Building, searching and training with a retrieval database of format version 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwright.conf.schema import Config
from shardwright.data.dataset import Source
from shardwright.data.retrieval.chunks import Document
from shardwright.data.retrieval.database import Database, DatabaseLayout
from shardwright.data.retrieval.labels import DocumentLabels
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.stored.migrations.corpora import FIRST_RULES


@dataclass(frozen=True)
class _NumberedLabels(DocumentLabels):
    """Version 1 labelled the documents of the stored training corpora with numbers, one corpus after another."""

    first_documents: dict[str, int]  # This maps the identity of each such corpus to the number of its first document.
    has_other_corpora: bool  # Other stored corpora have fingerprints as labels.

    def record_label(self, source: Source, document: Document, tokens: np.ndarray) -> int:
        if source.identity in self.first_documents:
            return self.first_documents[source.identity] + document.number
        return super().record_label(source, document, tokens)

    def recognizes_copies(self, source: Source) -> bool:
        return source.identity not in self.first_documents

    def query_labels(self, source: Source, documents: Sequence[Document], tokenizer: Tokenizer) -> list[list[int]]:
        labels = []
        if source.identity in self.first_documents:
            labels.append([self.first_documents[source.identity] + document.number for document in documents])
        if self.has_other_corpora:
            labels += super().query_labels(source, documents, tokenizer)
        return labels

    def manifest_fields(self) -> dict[str, object]:
        return {"first_documents": self.first_documents}


def labels_to_build(layout: DatabaseLayout) -> DocumentLabels:
    """Return the labels for a new database. A run that began with version 1 rebuilds its database as it was."""
    if layout.data_rules != FIRST_RULES:
        return DocumentLabels()
    trained = {source.identity for source in layout.training}
    first_documents = {}
    document_count = 0
    for source in layout.stored:
        if source.identity in trained:
            first_documents[source.identity] = document_count
            document_count += source.open().corpus.documents
    return _labels(layout, first_documents)


def stored_labels(database: Database) -> DocumentLabels:
    """Return the labels that a finished database was built with."""
    return _labels(database.layout, database.index["first_documents"])


def _labels(layout: DatabaseLayout, first_documents: dict[str, int]) -> DocumentLabels:
    if not first_documents:
        return DocumentLabels()
    return _NumberedLabels(first_documents, has_other_corpora=len(first_documents) < len(layout.stored))


def under_first_rules(
    config: Config, tokenizer: Tokenizer | None, earlier: list[Source]
) -> tuple[Tokenizer | None, list[Source]]:
    """Return the tokenizer and the earlier sources with which to resolve the data of a run that has a database.

    A database of version 1 fits only sources that are read as they were then. Other runs get their arguments back.
    """
    if not config.retrieval.path:
        return tokenizer, earlier
    layout = Database(config.retrieval.path).layout
    if layout.data_rules != FIRST_RULES:
        return tokenizer, earlier
    tokenizer = tokenizer or load_tokenizer(config.retrieval.path)
    return tokenizer.with_start([]), [*earlier, *layout.training, *layout.validation]
