"""Finding the neighbours of any chunk: while a database is built, in evaluation, and in generation."""

from pathlib import Path

import numpy as np

from shardwright.data.corpus import Excerpt
from shardwright.data.dataset import Source
from shardwright.data.retrieval.chunks import stream_queries
from shardwright.data.retrieval.database import DOCUMENTS, INDEX, Database, DatabaseLayout
from shardwright.data.retrieval.embedders import Embedder, load_embedder
from shardwright.data.retrieval.index import faiss_module, nearest
from shardwright.data.retrieval.labels import NO_DOCUMENT, DocumentLabels
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.stored.migrations.databases import stored_labels
from shardwright.urls import is_url


class Searcher:
    """A database's index. A record is labelled with its document, and a query from that document passes over it."""

    def __init__(
        self, folder: Path, layout: DatabaseLayout, labels: DocumentLabels, embedder: Embedder, tokenizer: Tokenizer
    ) -> None:
        self._chunk_size = layout.chunk_size
        self._labels = labels
        self._embedder = embedder
        self._tokenizer = tokenizer
        self._last_opened: tuple[Source, Excerpt] | None = None  # Opening a source reads its corpus's manifest.
        try:
            self._index = faiss_module().read_index(str(folder / INDEX))
            self._record_labels = np.load(folder / DOCUMENTS, mmap_mode="r")
        except (RuntimeError, ValueError, EOFError, FileNotFoundError):
            raise UserError(f"{INDEX} or {DOCUMENTS} of {folder} is missing or damaged. Copy them again.") from None
        if self._index.d != embedder.size:
            raise UserError(f"{folder} was built with another model than {layout.embedder} is now. Build it again.")

    def search(self, keys: np.ndarray, k: int, excluded: np.ndarray | None = None) -> np.ndarray:
        """Return the nearest records' numbers, `[chunks, k]`, for the tokens `keys`, `[chunks, chunk size]`.

        `excluded` has the labels that each chunk passes over, as `[chunks, any]`.
        """
        if excluded is None:
            excluded = np.full((len(keys), 1), NO_DOCUMENT)
        return nearest(self._index, self._record_labels, self._embedder(keys), excluded, k)

    def search_source(self, source: Source, is_validation: bool, first: int, count: int, k: int) -> np.ndarray:
        """Search for `count` chunks of a source's samples, from chunk `first` on, in other documents than theirs."""
        if self._last_opened is None or self._last_opened[0] != source:
            self._last_opened = source, source.open()
        _, excerpt = self._last_opened
        queries = stream_queries(excerpt, is_validation, first, count, self._chunk_size, self._tokenizer)
        labels = [[NO_DOCUMENT] * len(queries.documents)]
        labels += self._labels.query_labels(source, queries.documents, self._tokenizer)
        excluded = np.concatenate([np.array(row)[queries.excluded] for row in labels], axis=1)
        return self.search(queries.keys, k, excluded)


def open_searcher(database: Database, tokenizer: Tokenizer) -> Searcher:
    """Load the index and the embedder of a finished database."""
    if is_url(database.location):
        raise UserError(f"searching needs {database.location} on disk. Copy it, and name the copy with --database.")
    embedder = load_embedder(database.layout.embedder, tokenizer)
    return Searcher(Path(database.location), database.layout, stored_labels(database), embedder, tokenizer)
