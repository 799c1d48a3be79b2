"""Which start and end tokens a corpus lacks, so that its documents begin and end as the run's tokenizer has it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwright.data.interface import Corpus
from shardwright.data.shards import ShardedCorpus
from shardwright.data.streams import Frame, parts_of
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError

_FEW_DOCUMENTS = 4  # So many suffice if all of them have the end token.
_SAMPLED_DOCUMENTS = 64
_EDGE_TOKENS = 512  # At most this many tokens are read from either end of a document.
_NEARLY_ALL = 0.9
_MOST = 0.7
_EXCERPT_TOKENS = 64  # This many tokens from the start of a document are decoded and encoded again.
_MARGIN = 4  # Cutting that excerpt out may change this many tokens at either end of it.
_ENOUGH_EXCERPTS = 16


def frames_of(corpus: Corpus, tokenizer: Tokenizer) -> list[Frame]:
    """Return a frame for each part of the corpus, or an empty list if it lacks nothing."""
    starts = tokenizer.document_start_ids
    if isinstance(corpus, ShardedCorpus):
        return [] if corpus.start_ids == starts else [Frame(starts, [], len(corpus.start_ids))]
    _refuse_another_vocabulary(max(parts_of(corpus), key=lambda pair: pair.tokens), tokenizer)
    with ThreadPoolExecutor(16) as pool:  # A pair takes several requests on an object store.
        frames = list(pool.map(lambda pair: _frame_of_pair(pair, tokenizer), parts_of(corpus)))
    return frames if any(frame.before or frame.after for frame in frames) else []


def _frame_of_pair(pair: Corpus, tokenizer: Tokenizer) -> Frame:
    """Infer the frame of a `.bin/.idx` pair from a sample of its documents, since it does not say how it was made."""
    starts = tokenizer.document_start_ids
    end = tokenizer.end_id
    documents = _sample_documents(pair, _FEW_DOCUMENTS)
    if not documents or any(document[-1] != end for document in documents):
        documents = _sample_documents(pair, _SAMPLED_DOCUMENTS)

    def nearly_all(holds: Callable[[np.ndarray], object]) -> bool:
        return sum(bool(holds(document)) for document in documents) >= _NEARLY_ALL * len(documents)

    has_starts = nearly_all(lambda document: document[: len(starts)].tolist() == starts)
    has_ends = nearly_all(lambda document: document[-1] == end) or nearly_all(lambda document: document[0] == end)
    if not has_ends:
        _refuse_another_end(pair, documents, tokenizer)
    return Frame([] if has_starts else starts, [] if has_ends else [end])


def _sample_documents(pair: Corpus, count: int) -> list[np.ndarray]:
    """Read up to `count` evenly spaced documents, without the middle of long ones."""
    if not pair.tokens:
        return []
    documents = []
    for number in sorted({pair.documents * (2 * n + 1) // (2 * count) for n in range(count)}):
        start, stop = pair.document_start(number), pair.document_start(number + 1)
        if stop - start > 2 * _EDGE_TOKENS:
            ends = [pair.read(start, start + _EDGE_TOKENS), pair.read(stop - _EDGE_TOKENS, stop)]
            documents.append(np.concatenate(ends))
        elif start < stop:
            documents.append(pair.read(start, stop))
    return documents


def _refuse_another_end(pair: Corpus, documents: Sequence[np.ndarray], tokenizer: Tokenizer) -> None:
    """Refuse a pair whose documents have another end token than the tokenizer's.

    An end token closes every document and is hardly ever inside one. Ordinary text may end alike too, as questions do.
    """
    last = int(documents[0][-1])
    inside = sum(last in document[1:-1] for document in documents)
    if len(documents) < 2 or any(document[-1] != last for document in documents) or inside > len(documents) // 4:
        return
    text = tokenizer.decoder().decode([last], skip_special_tokens=False) if 0 <= last < tokenizer.vocab_size else ""
    round_trips = _round_trips(documents, tokenizer)
    is_ordinary = text and last not in tokenizer.decoder().get_added_tokens_decoder()
    if not text.endswith((".", "\n")) and not (is_ordinary and sum(round_trips) > _MOST * len(round_trips)):
        raise UserError(
            f"the documents of {pair.location} end in token {last}, and the tokenizer ends them in {tokenizer.end_id} "
            f"({tokenizer.end_token}), so another one made them. Set data.tokenizer to that. If it is the right one, "
            f"name token {last} as eos_token in the tokenizer_config.json beside it."
        )


def _refuse_another_vocabulary(pair: Corpus, tokenizer: Tokenizer) -> None:
    """Refuse a pair whose text the tokenizer would give other ids.

    Ids that are spread evenly, as made-up ones are, come from no tokenizer and are let through.
    """
    documents = _sample_documents(pair, _SAMPLED_DOCUMENTS)
    round_trips = _round_trips(documents, tokenizer)
    if len(round_trips) < _ENOUGH_EXCERPTS or sum(round_trips) > (1 - _MOST) * len(round_trips):
        return
    counts = np.sort(np.unique(np.concatenate(documents), return_counts=True)[1])
    commonest_tenth = counts[-len(counts) // 10 :]
    if len(counts) >= 50 and commonest_tenth.sum() > counts.sum() / 4:
        raise UserError(
            f"{pair.location} was made with another tokenizer: this one gives other ids for the text that it reads "
            "there. Set data.tokenizer to the one that made it."
        )


def _round_trips(documents: Sequence[np.ndarray], tokenizer: Tokenizer) -> list[bool]:
    """Tell for the start of every document that is long enough whether its text encodes to the same ids again."""
    backend = tokenizer.decoder()
    backend.no_truncation()
    results = []
    for document in documents:
        ids = document[:_EXCERPT_TOKENS].tolist()
        if len(document) > 4 * _MARGIN and min(ids) >= 0 and max(ids) < tokenizer.vocab_size:
            again = backend.encode(backend.decode(ids, skip_special_tokens=False), add_special_tokens=False).ids
            inner = ids[_MARGIN:-_MARGIN]
            results.append(any(again[start : start + len(inner)] == inner for start in range(len(again))))
    return results
