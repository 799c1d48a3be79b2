"""A retrieval model's bits per byte, by how much of a chunk stands in its database already."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.data.batch import IGNORED, PADDING
from shardwright.data.dataset import Source
from shardwright.data.retrieval.samples import NEIGHBORS
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.inference.evaluation import Scores, Window, scores_of, windows
from shardwright.inference.retrieval import Retriever
from shardwright.models.language_model import LanguageModel

OVERLAP_LIMITS = (0.125, 0.25, 0.5, 1.0)
COMPARED_RECORDS = 10  # A chunk's overlap is measured against so many of its nearest records.
# These name the models that are compared.
RETRIEVAL_ON = "retrieval"
RETRIEVAL_OFF = "retrieval_off"
BASELINE = "baseline"
_LOGITS_AT_ONCE = 512  # This is a number of tokens.


class OverlapRow(NamedTuple):
    """The scores of the chunks whose overlap is at most a limit. `shardwright evaluate --json` prints these fields."""

    overlap: float  # This is the limit, as a fraction of a chunk.
    chunks: int
    bits_per_byte: dict[str, float | None]  # The keys are the models' names.


def longest_shared_runs(chunks: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Return for each chunk the most consecutive tokens that it shares with one of its records.

    `chunks` is `[chunks, chunk size]`, and `records` is `[chunks, count, 2 × chunk size]`.
    """
    # `runs` has the length of the match that ends at the chunk's present token and at each position of a record.
    runs = np.zeros((*records.shape[:2], records.shape[2] + 1), np.int32)
    longest = np.zeros(len(chunks), np.int32)
    for tokens in chunks.T:
        runs[..., 1:] = (runs[..., :-1] + 1) * (records == tokens[:, None, None])
        longest = np.maximum(longest, runs.max(axis=(1, 2)))
    return longest


def _token_losses(module: LanguageModel, tokens: Tensor, labels: Tensor, extras: Mapping[str, Tensor]) -> np.ndarray:
    """Return the loss of every counted label of a micro-batch, in the order of the text."""
    hidden = module.hidden(tokens, extras=extras).transpose(0, 1).flatten(0, 1)
    labels = labels.T.flatten()
    losses = [
        F.cross_entropy(module.output(states).float(), targets, ignore_index=IGNORED, reduction="none")
        for states, targets in zip(hidden.split(_LOGITS_AT_ONCE), labels.split(_LOGITS_AT_ONCE), strict=True)
    ]
    return torch.cat(losses)[labels != IGNORED].cpu().numpy()


def _chunk_bytes(chunks: np.ndarray, before: list[int], tokenizer: Tokenizer) -> list[int]:
    """Count the bytes that each chunk adds to the one before it. A character that two share counts where it ends."""
    frame_ids = {*tokenizer.start_ids, tokenizer.end_id}
    texts = [[token for token in chunk if token not in frame_ids] for chunk in [before, *chunks.tolist()]]
    pairs = [first + second for first, second in pairwise(texts)]
    decoded = tokenizer.decoder().decode_batch(texts[:-1] + pairs, skip_special_tokens=False)
    sizes = [len(text.strip("\N{REPLACEMENT CHARACTER}").encode()) for text in decoded]
    return [both - first for first, both in zip(sizes[: len(pairs)], sizes[len(pairs) :], strict=True)]


@torch.no_grad()
def evaluate_by_overlap(
    modules: Mapping[str, LanguageModel],
    retriever: Retriever,
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    length: int,
    device: torch.device,
) -> tuple[Scores, list[OverlapRow]]:
    """Return the scores with retrieval on, and a table that compares all `modules` on the same chunks.

    Only the module named `RETRIEVAL_ON` gets neighbours.
    """
    chunk_size = retriever.chunk_size
    if length % chunk_size:
        raise UserError(f"the model's chunks have {chunk_size} tokens. Give a --seq-length that is a multiple of that.")
    chunk_nats: dict[str, list[np.ndarray]] = {name: [] for name in modules}
    overlaps: list[float] = []
    chunk_bytes: list[int] = []
    total_nats = 0.0
    for window in windows(sources, tokenizer, length, device):
        tokens, labels = window.batch.tokens, window.batch.labels
        if window.start == 0:  # A source's first token ends its last document, and is predicted only there.
            last_losses = dict.fromkeys(modules, np.zeros(1))
            last_chunk: list[int] = []
        count = int((labels != IGNORED).sum()) // chunk_size
        chunks = tokens.T.flatten()[: count * chunk_size].view(count, chunk_size).cpu().numpy()
        neighbors = np.full((tokens.numel() // chunk_size, retriever.k, 2 * chunk_size), PADDING)
        if count:
            # These are two searches, since an approximate index may rank otherwise when it is asked for more.
            neighbors[:count] = _retrieve(retriever, window, count, retriever.k)
            records = _retrieve(retriever, window, count, COMPARED_RECORDS)
            overlaps += (longest_shared_runs(chunks, records) / chunk_size).tolist()
            chunk_bytes += _chunk_bytes(chunks, last_chunk, tokenizer)
            last_chunk = chunks[-1].tolist()
        seq_length, batch_size = tokens.shape
        by_sample = neighbors.reshape(batch_size, seq_length // chunk_size, retriever.k, 2 * chunk_size)
        extras = {NEIGHBORS: torch.from_numpy(by_sample).to(device).movedim(0, -1)}
        for name, module in modules.items():
            losses = _token_losses(module, tokens, labels, extras if name == RETRIEVAL_ON else {})
            if name == RETRIEVAL_ON:
                total_nats += float(losses.sum(dtype=np.float64))
            # A token's loss arises one position before it.
            shifted = np.concatenate([last_losses[name], losses])
            last_losses[name] = losses[-1:]
            chunk_nats[name].append(shifted[: count * chunk_size].reshape(count, chunk_size).sum(1))

    rows = []
    for limit in OVERLAP_LIMITS:
        kept = np.array(overlaps) <= limit
        divisor = float(np.array(chunk_bytes)[kept].sum()) * math.log(2)
        bits_per_byte = {
            name: float(np.concatenate(nats)[kept].sum()) / divisor if divisor > 0 else None
            for name, nats in chunk_nats.items()
        }
        rows.append(OverlapRow(limit, int(kept.sum()), bits_per_byte))
    return scores_of(total_nats, sources, tokenizer), rows


def _retrieve(retriever: Retriever, window: Window, count: int, k: int) -> np.ndarray:
    """Return the nearest records of a window's first `count` chunks, as `[count, k, 2 × chunk size]`."""
    first = window.start // retriever.chunk_size
    numbers = retriever.searcher.search_source(window.source, is_validation=True, first=first, count=count, k=k)
    return retriever.database.tokens(numbers)
