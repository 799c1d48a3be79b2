"""The FAISS index: building it from embeddings on disk, searching it past a query's own document, and its recall."""

import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from shardwright.errors import UserError, missing_extra

EXACT, MOST_FOR_EXACT = "Flat", 50_000
_PROBED_LISTS, _MOST_LISTS, _RECALL_QUERIES = 32, 65_536, 1000
_RESULTS_AT_ONCE = 1 << 22

# All embeddings in order, a block at a time.
Blocks = Callable[[], Iterator[np.ndarray]]


def faiss_module() -> ModuleType:
    try:
        import faiss
    except ImportError:
        raise missing_extra("a retrieval index", "retrieval", "faiss-cpu") from None
    return faiss


def default_factory(records: int, size: int) -> str:
    """Exact search, or inverted lists of codes with 4 bits a feature. A rotation first evens the features out."""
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


def _rows(blocks: Blocks, numbers: np.ndarray) -> np.ndarray:
    """The embeddings of these ascending record numbers."""
    found, first = [], 0
    for block in blocks():
        found.append(block[numbers[(first <= numbers) & (numbers < first + len(block))] - first])
        first += len(block)
    return np.concatenate(found)


def _spread(count: int, records: int) -> np.ndarray:
    return np.arange(min(count, records)) * records // min(count, records)


def build_index(factory: str, size: int, records: int, blocks: Blocks, added: Callable[[int], object]) -> Any:
    index = new_index(factory, size)
    try:
        if not index.is_trained:
            lists = faiss_module().try_extract_index_ivf(index)
            index.train(_rows(blocks, _spread(max(40 * (lists.nlist if lists else 0), 20_000), records)))
        for block in blocks():
            index.add(block)
            added(index.ntotal)
    except RuntimeError as error:
        raise _refused(factory, error) from None
    return index


def nearest(index: Any, documents: np.ndarray, vectors: np.ndarray, own: np.ndarray, k: int) -> np.ndarray:
    """The `[queries, k]` nearest records that are of none of a query's `own` documents; -1 where there are no more.

    A query whose candidates are mostly its own searches again, deeper and in more lists, until k remain.
    """
    lists = faiss_module().try_extract_index_ivf(index)
    found, left = np.full((len(vectors), k), -1), np.arange(len(vectors))
    depth, probed = 4 * k, _PROBED_LISTS
    while len(left):
        is_last = depth >= index.ntotal
        if lists:
            lists.nprobe = lists.nlist if is_last else min(probed, lists.nlist)
        for rows in np.array_split(left, math.ceil(len(left) / max(_RESULTS_AT_ONCE // depth, 1))):
            numbers = index.search(vectors[rows], max(min(depth, index.ntotal), k))[1]
            for barred in own[rows].T:
                numbers[documents[numbers] == barred[:, None]] = -1
            found[rows] = np.take_along_axis(numbers, np.argsort(numbers < 0, axis=1, kind="stable")[:, :k], axis=1)
        left = left[:0] if is_last else left[found[left, -1] < 0]
        depth, probed = 8 * depth, 2 * probed
    return found


def recall(index: Any, documents: np.ndarray, blocks: Blocks, k: int) -> float:
    """The share of the k neighbours found for a sample of records that are as near as exact search's k-th."""
    numbers = _spread(_RECALL_QUERIES, index.ntotal)
    vectors, own = _rows(blocks, numbers), documents[numbers]
    found = nearest(index, documents, vectors, own[:, None], k)
    best, theirs, first = np.full(found.shape, -np.inf), np.full(found.shape, -np.inf), 0
    for block in blocks():
        scores = np.where(documents[first : first + len(block)] == own[:, None], -np.inf, vectors @ block.T)
        best = np.partition(np.concatenate([best, scores], axis=1), -k, axis=1)[:, -k:]
        queries, places = ((first <= found) & (found < first + len(block))).nonzero()
        theirs[queries, places] = scores[queries, found[queries, places] - first]
        first += len(block)
    return float((theirs >= best.min(axis=1, keepdims=True) - 1e-3).mean())  # embeddings are stored in 16 bits
