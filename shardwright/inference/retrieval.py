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
    def __init__(self, stored: StoredModel, location: str, k: int) -> None:
        self.database, self.k, self.chunk_size = Database(location), k, stored.model.chunk_size
        self.database.expect(stored.tokenizer.digest, self.chunk_size)
        self.searcher, self._end_id = open_searcher(self.database, stored.tokenizer), stored.tokenizer.end_id
        self._decoder = stored.tokenizer.decoder()

    def of_chunks(self, chunks: np.ndarray) -> np.ndarray:
        """The padded `[chunks, k, 2m]` records for `[chunks, m]` tokens."""
        ends = chunks == self._end_id
        return self.database.tokens(self.searcher.search(query_keys(chunks, ends.cumsum(1) - ends), self.k))

    def text(self, record: np.ndarray) -> str:
        return self._decoder.decode(record[record >= 0].tolist(), skip_special_tokens=False)


def open_retriever(stored: StoredModel, database: str | None, neighbors: int | None) -> Retriever | None:
    """None for a transformer, or with no `neighbors`. Both are by default those of the model's run."""
    own = stored.checkpoint.config.retrieval
    if stored.model.arch != "retro":
        if (database, neighbors) != (None, None):
            raise UserError("--database and --neighbors apply only to a retrieval model, and this is a transformer.")
        return None
    if neighbors == 0:
        if database:
            raise UserError("--database has no effect with --neighbors 0.")
        return None
    if (location := absolute(database) if database else own.path) is None:
        raise UserError("this model has no database of its own. Name one with --database, or add --neighbors 0.")
    return Retriever(stored, location, neighbors or own.neighbors)


def retrieving(module: LanguageModel, device: torch.device, retriever: Retriever, found: list[list[str]]) -> NextLogits:
    """For one text. Each chunk is looked up as soon as it is whole, and `found` gets the texts of its records."""
    cache, m = KeyValueCache(), retriever.chunk_size
    neighbors = torch.empty(0, retriever.k, 2 * m, dtype=torch.long, device=device)

    def next_logits(ids: Sequence[int]) -> Tensor:
        nonlocal neighbors
        if new := ids[len(neighbors) * m : len(ids) // m * m]:
            records = retriever.of_chunks(np.array(new).reshape(-1, m))
            found.extend([retriever.text(record) for record in chunk if record[0] >= 0] for chunk in records)
            neighbors = torch.cat([neighbors, torch.from_numpy(records).to(device)])
        hidden = module.hidden(
            torch.tensor(ids, device=device)[:, None], cache, extras={NEIGHBORS: neighbors[..., None]}
        )
        return module.output(hidden[-1:])[0, 0]

    return next_logits
