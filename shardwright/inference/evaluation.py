"""A model's loss on a corpus, with each token counted once."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.conf.schema import DataConfig
from shardwright.convert.source import StoredModel
from shardwright.data.batch import IGNORED, Batch
from shardwright.data.corpus import RULES, document_at
from shardwright.data.dataset import Source, ValidationSamples, identity_of
from shardwright.data.loader import Loader
from shardwright.data.resolve import continued_validation, resolve
from shardwright.data.storage import absolute
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.progress import Progress
from shardwright.registry import RECIPES

SummedLoss = Callable[[Batch[Tensor]], Tensor]
LONGEST_IMPORTED = 2048
TOKENS_AT_ONCE = 4096


class Scores(NamedTuple):
    loss: float  # in nats a token
    perplexity: float
    bits_per_byte: float
    tokens: int


def choose_sources(stored: StoredModel, paths: Sequence[str], text_field: str) -> list[Source]:
    """All of `paths`, or without any the documents that the model's run validated on."""
    checkpoint = stored.checkpoint
    if paths:
        data = DataConfig(path=[absolute(path) for path in paths], text_field=text_field, val_fraction=0)
        return resolve(data, None, stored.tokenizer, print).training
    if checkpoint.config.recipe in RECIPES and not RECIPES.of(checkpoint.config).reads_corpora:
        raise UserError(f"{checkpoint.path} was not validated on plain text. Give text or a corpus with --data.")
    data, rules = checkpoint.config.data, RULES if checkpoint.blend else 1
    earlier = checkpoint.validation
    sources = resolve(data, None, stored.tokenizer, print, earlier, rules).validation if checkpoint.data else []
    sources = sources and continued_validation(earlier, sources)  # with those that a later stage has dropped
    if not sources or identity_of(sources) != checkpoint.data["validation"]:
        state = "has changed" if sources else "does not exist"
        raise UserError(f"the validation data of {checkpoint.path} {state}. Give text or a corpus with --data.")
    return sources


def choose_length(stored: StoredModel, wanted: int | None) -> int:
    trained, positions = stored.checkpoint.config.train.seq_length, stored.model.max_position_embeddings
    if wanted and positions and wanted > positions:
        raise UserError(f"the model has {positions} learned positions. Give a --seq-length of at most that.")
    return wanted or (trained if stored.checkpoint.counters.step else min(trained, LONGEST_IMPORTED))


def windows(
    sources: Sequence[Source], tokenizer: Tokenizer, length: int, device: torch.device
) -> Iterator[tuple[Source, int, Batch[Tensor]]]:
    """As a run's validation cuts them: a source, the place in it, and a micro-batch."""
    batch = max(TOKENS_AT_ONCE // length, 1)
    loader, done = Loader(batch, batch, tokenizer.vocab_size), 0
    with Progress(sum(source.tokens for source in sources)) as progress:
        for source in sources:
            samples = ValidationSamples(source, length)
            firsts = range(0, samples.count, batch)
            with closing(loader.batches(samples, firsts)) as batches:
                for first, step in zip(firsts, batches, strict=True):
                    counted = step.labels[0] != IGNORED
                    used = step[0][: counted.sum(0).max(), : counted.any(0).sum()]  # the last may be mostly padding
                    yield source, first * length, used.map(lambda ids: torch.from_numpy(ids).contiguous().to(device))
                    done += int(counted.sum())
                    progress.update(done, f"{done:,} tokens")


@torch.no_grad()
def evaluate(
    summed_loss: SummedLoss, sources: Sequence[Source], tokenizer: Tokenizer, length: int, device: torch.device
) -> Scores:
    nats = sum(summed_loss(batch).item() for *_, batch in windows(sources, tokenizer, length, device))
    return scores_of(nats, sources, tokenizer)


def scores_of(nats: float, sources: Sequence[Source], tokenizer: Tokenizer) -> Scores:
    tokens, size = sum(source.tokens for source in sources), sum(count_bytes(source, tokenizer) for source in sources)
    if not size:
        raise UserError("there is no text to evaluate on. Give some with --data.")
    loss = nats / tokens
    if not math.isfinite(perplexity := torch.tensor(loss, dtype=torch.float64).exp().item()):
        raise UserError(f"the model's loss is {loss:g}: it has diverged. Evaluate an earlier checkpoint.")
    return Scores(loss, perplexity, nats / math.log(2) / size, tokens)


def count_bytes(source: Source, tokenizer: Tokenizer) -> int:
    """Of the documents' text in UTF-8. The tokens that begin and end a document have none."""
    corpus, decoder, size = source.open().corpus, tokenizer.decoder(), 0
    marks = {*tokenizer.start_ids, tokenizer.end_id}
    for start, stop in source.ranges:
        document = document_at(corpus, start)
        while start < stop:
            document += 1
            end = min(corpus.document_start(document), stop)
            ids = corpus.read(start, end).tolist() if start < end else []
            text = decoder.decode([each for each in ids if each not in marks], skip_special_tokens=False)
            start, size = end, size + len(text.encode())
    return size
