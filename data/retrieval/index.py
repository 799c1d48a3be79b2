"""The FAISS index: building it from embeddings on disk, searching it past a query's own document, and its recall."""

import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from shardwright.errors import UserError, missing_extra

EXACT = "Flat"  # FAISS's factory string for exact search
MOST_FOR_EXACT = 50_000  # This is a number of records.
_PROBED_LISTS = 32
_MOST_LISTS = 65_536
_RECALL_QUERIES = 1000
_RESULTS_AT_ONCE = 1 << 22

# Such a function yields all embeddings in order, a block at a time.
Blocks = Callable[[], Iterator[np.ndarray]]


def faiss_module() -> ModuleType:
    try:
        import faiss
    except ImportError:
        raise missing_extra("a retrieval index", "retrieval", "faiss-cpu") from None
    return faiss


def default_factory(records: int, size: int) -> str:
    """Return the FAISS factory string for so many embeddings of `size` features.

    That is exact search, or else inverted lists of codes with 4 bits a feature. A rotation first evens the features
    out.
    """
    if records <= MOST_FOR_EXACT:
        return EXACT
    return f"RR{size},IVF{min(round(2 * math.sqrt(records)), records // 64, _MOST_LISTS)},PQ{size}x4fs"


def new_index(factory: str, size: int) -> Any:
    try:
        return faiss_module().index_factory(size, factory)
    except RuntimeError as error:
        raise _refused(factory, error) from None


def _refused(factory: str, error: RuntimeError) -> UserError:
    reason = str(error).rpartition("failed:")[2].strip().splitlines()[0]
    return UserError(f"FAISS cannot build the index {factory} ({reason}). Give another, or use the default.")


def _embeddings_of(blocks: Blocks, numbers: np.ndarray) -> np.ndarray:
    """Read the embeddings of these ascending record numbers."""
    embeddings = []
    first = 0
    for block in blocks():
        in_block = (first <= numbers) & (numbers < first + len(block))
        embeddings.append(block[numbers[in_block] - first])
        first += len(block)
    return np.concatenate(embeddings)


def _evenly_spaced(count: int, records: int) -> np.ndarray:
    return np.arange(min(count, records)) * records // min(count, records)


def build_index(factory: str, size: int, records: int, blocks: Blocks, report_added: Callable[[int], object]) -> Any:
    """Train an index on a sample of the embeddings, if it needs that, and add them all."""
    index = new_index(factory, size)
    try:
        if not index.is_trained:
            lists = faiss_module().try_extract_index_ivf(index)
            sample_size = max(40 * (lists.nlist if lists else 0), 20_000)
            index.train(_embeddings_of(blocks, _evenly_spaced(sample_size, records)))
        for block in blocks():
            index.add(block)
            report_added(index.ntotal)
    except RuntimeError as error:
        raise _refused(factory, error) from None
    return index


def nearest(index: Any, labels: np.ndarray, vectors: np.ndarray, excluded: np.ndarray, k: int) -> np.ndarray:
    """Return the numbers of the nearest records as `[queries, k]`, with -1 where there are no more.

    `labels` has every record's document, and `excluded` those that a query passes over, as `[queries, any]`. A query
    whose candidates are mostly excluded searches again, deeper and in more lists, until k remain.
    """
    lists = faiss_module().try_extract_index_ivf(index)
    neighbors = np.full((len(vectors), k), -1)
    pending = np.arange(len(vectors))
    depth = 4 * k
    probed = _PROBED_LISTS
    while len(pending):
        is_exhaustive = depth >= index.ntotal
        if lists:
            lists.nprobe = lists.nlist if is_exhaustive else min(probed, lists.nlist)
        queries_at_once = max(_RESULTS_AT_ONCE // depth, 1)
        for queries in np.array_split(pending, math.ceil(len(pending) / queries_at_once)):
            _, candidates = index.search(vectors[queries], max(min(depth, index.ntotal), k))
            for label in excluded[queries].T:
                candidates[labels[candidates] == label[:, None]] = -1
            allowed_first = np.argsort(candidates < 0, axis=1, kind="stable")
            neighbors[queries] = np.take_along_axis(candidates, allowed_first[:, :k], axis=1)
        if is_exhaustive:
            break
        pending = pending[neighbors[pending, -1] < 0]
        depth *= 8
        probed *= 2
    return neighbors


def recall(index: Any, labels: np.ndarray, blocks: Blocks, k: int) -> float:
    """Measure the share of the k neighbours, for a sample of records, that are as near as exact search's k-th."""
    numbers = _evenly_spaced(_RECALL_QUERIES, index.ntotal)
    vectors = _embeddings_of(blocks, numbers)
    excluded = labels[numbers][:, None]
    neighbors = nearest(index, labels, vectors, excluded, k)
    best_scores = np.full(neighbors.shape, -np.inf)
    neighbor_scores = np.full(neighbors.shape, -np.inf)
    first = 0
    for block in blocks():
        scores = np.where(labels[first : first + len(block)] == excluded, -np.inf, vectors @ block.T)
        best_scores = np.partition(np.concatenate([best_scores, scores], axis=1), -k, axis=1)[:, -k:]
        queries, ranks = ((first <= neighbors) & (neighbors < first + len(block))).nonzero()
        neighbor_scores[queries, ranks] = scores[queries, neighbors[queries, ranks] - first]
        first += len(block)
    tolerance = 1e-3  # Embeddings are stored in 16 bits.
    return float((neighbor_scores >= best_scores.min(axis=1, keepdims=True) - tolerance).mean())
