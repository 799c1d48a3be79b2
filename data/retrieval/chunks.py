"""Cutting text into chunks: a document's for the records, and a stream's for the queries."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwright.data.batch import PADDING
from shardwright.data.corpus import Excerpt
from shardwright.data.dataset import check_vocabulary
from shardwright.data.interface import Corpus, document_at
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError


class Document(NamedTuple):
    """A document's number and positions in its corpus."""

    corpus: Corpus
    number: int
    start: int
    stop: int

    def tokens(self, tokenizer: Tokenizer) -> np.ndarray:
        """Read the document, and refuse it if it lacks the end token."""
        tokens = check_vocabulary(self.corpus.read(self.start, self.stop), self.corpus, tokenizer.vocab_size)
        if tokens[-1] != tokenizer.end_id:
            raise UserError(
                f"document {self.number} of {self.corpus.location} does not end with {tokenizer.end_token}, by which "
                "a retrieval model keeps a document from reading itself. Tokenize it with --append-eod."
            )
        return tokens


def _documents(corpus: Corpus, start: int, stop: int) -> Iterator[Document]:
    """Yield the documents that have tokens at these positions of the corpus."""
    number = document_at(corpus, start)
    document_start = corpus.document_start(number)
    while document_start < stop:
        document_stop = corpus.document_start(number + 1)
        if document_start < document_stop:
            yield Document(corpus, number, document_start, document_stop)
        number += 1
        document_start = document_stop


def documents_from(excerpt: Excerpt, start: int, stop: int) -> Iterator[tuple[Document, slice]]:
    """Yield the documents that enter the stream at these positions, each with the slice of it that the stream has.

    That is all of a document, unless the validation split has cut it apart.
    """
    for span_start, span_stop in excerpt.spans(start, stop):
        range_start, range_stop = next((first, last) for first, last in excerpt.ranges if first <= span_start < last)
        for document in _documents(excerpt.corpus, span_start, span_stop):
            entry = max(document.start, range_start)
            if entry >= span_start:
                yield document, slice(entry - document.start, min(document.stop, range_stop) - document.start)


def record_rows(tokens: np.ndarray, label: int, row_type: np.dtype) -> np.ndarray:
    """Cut a document's tokens into rows of `DatabaseLayout.row_type`."""
    (chunk_size,) = row_type["tokens"].shape
    rows = np.empty(-(-len(tokens) // chunk_size), row_type)
    rows["document"] = label
    rows["length"] = np.minimum(len(tokens) - chunk_size * np.arange(len(rows)), 2 * chunk_size)
    rows["tokens"] = np.pad(tokens, (0, -len(tokens) % chunk_size)).reshape(-1, chunk_size)
    return rows


def record_keys(rows: np.ndarray) -> np.ndarray:
    """Return the tokens by which records are found: their first chunk, padded, as `[records, chunk size]`."""
    tokens = rows["tokens"].astype(np.int64)
    return np.where(np.arange(tokens.shape[1]) < rows["length"][:, None], tokens, PADDING)


def query_keys(tokens: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Return the tokens with which chunks search. All three arrays are `[chunks, chunk size]`.

    A chunk belongs to the document of its last token, and the tokens of other documents become padding.
    """
    return np.where(documents == documents[:, -1:], tokens, PADDING)


class Queries(NamedTuple):
    """Consecutive chunks of a stream, ready to be searched with."""

    keys: np.ndarray  # `[chunks, chunk size]`
    documents: list[Document]
    # This is `[chunks, any]` indexes into `documents`: that of a chunk, and those of the next chunk, which it predicts.
    excluded: np.ndarray


def stream_queries(
    excerpt: Excerpt, is_validation: bool, first: int, count: int, chunk_size: int, tokenizer: Tokenizer
) -> Queries:
    """Return the queries of `count` chunks of a stream, from chunk `first` on. They are the chunks of its samples.

    Validation's samples start one token early, with the stream's last.
    """
    start = first * chunk_size - 1 if is_validation else first * chunk_size
    spans = [*excerpt.spans(excerpt.tokens - 1, excerpt.tokens)] if start < 0 else []
    spans += excerpt.spans(max(start, 0), min(start + (count + 1) * chunk_size, excerpt.tokens))
    tokens = np.concatenate([excerpt.corpus.read(*span) for span in spans]).astype(np.int64)

    documents = []
    lengths = []
    for span_start, span_stop in spans:
        for document in _documents(excerpt.corpus, span_start, span_stop):
            documents.append(document)
            lengths.append(min(document.stop, span_stop) - max(document.start, span_start))
    owners = np.repeat(np.arange(len(documents)), lengths)  # This has every token's index into `documents`.
    lacks_end_token = (np.diff(owners) > 0) & (tokens[:-1] != tokenizer.end_id)
    for owner in owners[:-1][lacks_end_token]:
        documents[owner].tokens(tokenizer)  # This refuses the document, unless validation has only cut it apart.

    last_tokens = np.arange(1, count + 1) * chunk_size - 1
    first_excluded = owners[last_tokens]
    last_excluded = owners[np.minimum(last_tokens + chunk_size, len(owners) - 1)]
    most_excluded = (last_excluded - first_excluded).max() + 1
    excluded = np.minimum(first_excluded[:, None] + np.arange(most_excluded), last_excluded[:, None])
    size = count * chunk_size
    keys = query_keys(tokens[:size].reshape(count, chunk_size), owners[:size].reshape(count, chunk_size))
    return Queries(keys, documents, excluded)
