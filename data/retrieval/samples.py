"""A run's database, and its samples with their neighbours."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shardwright.conf.schema import Config
from shardwright.data.batch import Batch
from shardwright.data.blend import TrainingSamples
from shardwright.data.cache import cache_folder
from shardwright.data.dataset import Source, ValidationSamples
from shardwright.data.loader import Samples
from shardwright.data.resolve import Dataset
from shardwright.data.retrieval.build import DatabaseBuilder, plan_layout
from shardwright.data.retrieval.database import MANIFEST, Database
from shardwright.data.retrieval.embedders import DEFAULT_EMBEDDER, embedder_name
from shardwright.errors import UserError
from shardwright.progress import quantity

NEIGHBORS = "neighbors"  # This is the key of the neighbours among a batch's extras.
MOST_TOKENS_ON_THE_SPOT = 100_000_000


def database_of(config: Config, dataset: Dataset, say: Callable[[str], None]) -> Database:
    """Open the database that `retrieval.path` names, or else one of the training text, built once into the cache."""
    retrieval = config.retrieval
    database = Database(retrieval.path or _build_in_cache(config, dataset, say))
    layout = database.layout
    database.expect(dataset.tokenizer.digest, config.model.chunk_size)
    # Asking for a source's number refuses one that has no stored neighbours.
    for source in dataset.training:
        database.source_number(source, is_validation=False)
    for source in dataset.validation:
        database.source_number(source, is_validation=True)
    if retrieval.neighbors > layout.neighbors:
        raise UserError(
            f"{database.location} stores {layout.neighbors} neighbours a chunk. Lower retrieval.neighbors, or build "
            f"it with --neighbors {retrieval.neighbors}."
        )
    requested = {"embedder": retrieval.embedder and embedder_name(retrieval.embedder), "index": retrieval.index}
    for key, actual in (("embedder", layout.embedder), ("index", database.index["factory"])):
        if requested[key] not in (None, actual):
            raise UserError(f"{database.location} has the {key} {actual}. Set retrieval.{key}=null to take that.")
    return database


def _build_in_cache(config: Config, dataset: Dataset, say: Callable[[str], None]) -> str:
    """Build a database of the training text, unless the cache has it, and return its location."""
    retrieval = config.retrieval
    chunk_size = config.model.chunk_size
    tokens = sum(source.tokens for source in dataset.training)
    if tokens > MOST_TOKENS_ON_THE_SPOT:
        raise UserError(
            f"the training text has {quantity(tokens)} tokens, and a run builds a database of at most "
            f"{quantity(MOST_TOKENS_ON_THE_SPOT)} itself. Run this, and then train with retrieval.path=DIR:\n"
            f"  shardwright neighbors CORPUS --out DIR --chunk-size {chunk_size} --neighbors {retrieval.neighbors}"
        )
    layout = plan_layout(dataset, [], chunk_size, retrieval.neighbors, retrieval.embedder or DEFAULT_EMBEDDER)
    digest = hashlib.sha256(
        json.dumps([layout.data_rules.number, layout.facts(), retrieval.index]).encode()
    ).hexdigest()
    out = cache_folder(config.data) / f"database-{digest[:16]}"
    if not (out / MANIFEST).exists():
        DatabaseBuilder(out, layout, dataset.tokenizer, retrieval.index, say).run()
    return str(out)


class WithNeighbors:
    """Samples that have their chunks' neighbours as an extra, of the shape `[chunks, k, 2 × chunk size]`."""

    def __init__(self, samples: Samples, sources: Sequence[Source], database: Database, k: int) -> None:
        if not isinstance(samples, TrainingSamples | ValidationSamples):
            raise UserError("model.arch=retro needs samples that are cut from a corpus. Use recipe=pretrain.")
        self._samples = samples
        self._database = database
        self._k = k
        is_validation = isinstance(samples, ValidationSamples)
        self._source_numbers = [database.source_number(source, is_validation) for source in sources]

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        source, _, start = self._samples.place(index)
        chunk_size = self._database.layout.chunk_size
        chunks = self._samples.seq_length // chunk_size
        records = self._database.stored_neighbors(self._source_numbers[source], start // chunk_size, chunks)
        sample = self._samples.sample(index, vocab_size)
        return replace(sample, extras={**sample.extras, NEIGHBORS: self._database.tokens(records[:, : self._k])})
