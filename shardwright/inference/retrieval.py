"""A retrieval model's database at inference, and generating with it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwright.convert.source import StoredModel
from shardwright.data.retrieval.chunks import query_keys
from shardwright.data.retrieval.database import Database
from shardwright.data.retrieval.samples import NEIGHBORS
from shardwright.data.retrieval.search import open_searcher
from shardwright.data.storage import absolute
from shardwright.errors import UserError
from shardwright.inference.generation import NextLogits
from shardwright.models.language_model import LanguageModel
from shardwright.models.scope import KeyValueCache


class Retriever:
    """A model's database with its index, which finds `k` neighbours for any chunk."""

    def __init__(self, stored: StoredModel, location: str, k: int) -> None:
        self.k = k
        self.chunk_size = stored.model.chunk_size
        self.database = Database(location)
        self.database.expect(stored.tokenizer.digest, self.chunk_size)
        self.searcher = open_searcher(self.database, stored.tokenizer)
        self._end_id = stored.tokenizer.end_id
        self._decoder = stored.tokenizer.decoder()

    def retrieve(self, chunks: np.ndarray) -> np.ndarray:
        """Retrieve padded records, `[chunks, k, 2 × chunk size]`, for tokens of the shape `[chunks, chunk size]`."""
        is_end = chunks == self._end_id
        documents = is_end.cumsum(1) - is_end
        return self.database.tokens(self.searcher.search(query_keys(chunks, documents), self.k))

    def text(self, record: np.ndarray) -> str:
        """Decode a padded record."""
        return self._decoder.decode(record[record >= 0].tolist(), skip_special_tokens=False)


def open_retriever(stored: StoredModel, database: str | None, neighbors: int | None) -> Retriever | None:
    """Open a model's retriever, or return None for a transformer or with `neighbors=0`.

    The database and the number of neighbours are by default those of the model's run.
    """
    defaults = stored.checkpoint.config.retrieval
    if not stored.spec.retrieval_layers:
        if (database, neighbors) != (None, None):
            raise UserError("--database and --neighbors apply only to a retrieval model, and this is a transformer.")
        return None
    if neighbors == 0:
        if database:
            raise UserError("--database has no effect with --neighbors 0.")
        return None
    location = absolute(database) if database else defaults.path
    if location is None:
        raise UserError("this model has no database of its own. Name one with --database, or add --neighbors 0.")
    return Retriever(stored, location, neighbors or defaults.neighbors)


def retrieving_logits(
    module: LanguageModel, device: torch.device, retriever: Retriever, retrieved_texts: list[list[str]]
) -> NextLogits:
    """Return a retrieval model's `NextLogits` for one text.

    A chunk is looked up as soon as it is whole, and the texts of its records are appended to `retrieved_texts`.
    """
    cache = KeyValueCache()
    chunk_size = retriever.chunk_size
    neighbors = torch.empty(0, retriever.k, 2 * chunk_size, dtype=torch.long, device=device)

    def next_logits(ids: Sequence[int]) -> Tensor:
        nonlocal neighbors
        if new_chunks := ids[len(neighbors) * chunk_size : len(ids) // chunk_size * chunk_size]:
            records = retriever.retrieve(np.array(new_chunks).reshape(-1, chunk_size))
            for chunk_records in records:
                retrieved_texts.append([retriever.text(record) for record in chunk_records if record[0] >= 0])
            neighbors = torch.cat([neighbors, torch.from_numpy(records).to(device)])
        tokens = torch.tensor(ids, device=device)[:, None]
        hidden = module.hidden(tokens, cache, extras={NEIGHBORS: neighbors[..., None]})
        return module.output(hidden[-1:])[0, 0]

    return next_logits
