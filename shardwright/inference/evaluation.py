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
from shardwright.data.dataset import Source, ValidationSamples, identity_of
from shardwright.data.interface import document_at
from shardwright.data.loader import Loader
from shardwright.data.resolve import continued_validation, resolve
from shardwright.data.storage import absolute
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.progress import Progress
from shardwright.registry import RECIPES

SummedLoss = Callable[[Batch[Tensor]], Tensor]
LONGEST_IMPORTED = 2048  # This caps the default sequence length for a model that was not trained here.
TOKENS_AT_ONCE = 4096


class Scores(NamedTuple):
    """The result of an evaluation. `shardwright evaluate --json` prints these fields."""

    loss: float  # This is in nats per token.
    perplexity: float
    bits_per_byte: float
    tokens: int


class Window(NamedTuple):
    """A micro-batch of consecutive samples of a source."""

    source: Source
    start: int  # This is the window's position in the source's stream.
    batch: Batch[Tensor]


def choose_sources(stored: StoredModel, paths: Sequence[str], text_field: str) -> list[Source]:
    """Return all of `paths` as sources, or without any paths those that the model's run validated on."""
    checkpoint = stored.checkpoint
    if paths:
        data = DataConfig(path=[absolute(path) for path in paths], text_field=text_field, val_fraction=0)
        return resolve(data, None, stored.tokenizer, print).training
    if checkpoint.config.recipe in RECIPES and not RECIPES.of(checkpoint.config).reads_corpora:
        raise UserError(f"{checkpoint.path} was not validated on plain text. Give text or a corpus with --data.")
    earlier = checkpoint.validation
    sources = []
    if checkpoint.data:
        dataset = resolve(checkpoint.config.data, None, stored.tokenizer, print, earlier, checkpoint.data_rules)
        if dataset.validation:  # The sources that a later stage has dropped count too.
            sources = continued_validation(earlier, dataset.validation)
    if not sources or identity_of(sources) != checkpoint.data["validation"]:
        state = "has changed" if sources else "does not exist"
        raise UserError(f"the validation data of {checkpoint.path} {state}. Give text or a corpus with --data.")
    return sources


def choose_length(stored: StoredModel, requested: int | None) -> int:
    """Return the `requested` sequence length, or by default the one that the model was trained with."""
    positions = stored.model.max_position_embeddings
    if requested and positions and requested > positions:
        raise UserError(f"the model has {positions} learned positions. Give a --seq-length of at most that.")
    if requested:
        return requested
    trained = stored.checkpoint.config.train.seq_length
    return trained if stored.checkpoint.counters.step else min(trained, LONGEST_IMPORTED)


def windows(sources: Sequence[Source], tokenizer: Tokenizer, length: int, device: torch.device) -> Iterator[Window]:
    """Yield the sources in micro-batches, cut into samples as a run's validation cuts them."""
    batch_size = max(TOKENS_AT_ONCE // length, 1)
    loader = Loader(batch_size, batch_size, tokenizer.vocab_size)
    done = 0
    with Progress(sum(source.tokens for source in sources)) as progress:
        for source in sources:
            samples = ValidationSamples(source, length)
            first_samples = range(0, samples.count, batch_size)
            with closing(loader.batches(samples, first_samples)) as steps:
                for first, step in zip(first_samples, steps, strict=True):
                    batch = step[0]
                    counted = batch.labels != IGNORED
                    # The last micro-batch may be mostly padding, which is cut off.
                    batch = batch[: counted.sum(0).max(), : counted.any(0).sum()]
                    on_device = batch.map(lambda ids: torch.from_numpy(ids).contiguous().to(device))
                    yield Window(source, first * length, on_device)
                    done += int(counted.sum())
                    progress.update(done, f"{done:,} tokens")


@torch.no_grad()
def evaluate(
    summed_loss: SummedLoss, sources: Sequence[Source], tokenizer: Tokenizer, length: int, device: torch.device
) -> Scores:
    """Score a model, which is given as a function from a micro-batch to the sum of its tokens' losses."""
    nats = sum(summed_loss(window.batch).item() for window in windows(sources, tokenizer, length, device))
    return scores_of(nats, sources, tokenizer)


def scores_of(nats: float, sources: Sequence[Source], tokenizer: Tokenizer) -> Scores:
    """Compute the scores from the summed loss over all of the sources."""
    tokens = sum(source.tokens for source in sources)
    size = sum(count_bytes(source, tokenizer) for source in sources)
    if not size:
        raise UserError("there is no text to evaluate on. Give some with --data.")
    loss = nats / tokens
    perplexity = torch.tensor(loss, dtype=torch.float64).exp().item()  # `math.exp` would raise on overflow.
    if not math.isfinite(perplexity):
        raise UserError(f"the model's loss is {loss:g}: it has diverged. Evaluate an earlier checkpoint.")
    return Scores(loss, perplexity, nats / math.log(2) / size, tokens)


def count_bytes(source: Source, tokenizer: Tokenizer) -> int:
    """Count the UTF-8 bytes of a source's text. The tokens that begin and end a document have none."""
    corpus = source.open().corpus
    decoder = tokenizer.decoder()
    frame_ids = {*tokenizer.start_ids, tokenizer.end_id}
    size = 0
    for start, stop in source.ranges:
        document = document_at(corpus, start)
        while start < stop:
            document += 1
            end = min(corpus.document_start(document), stop)
            ids = corpus.read(start, end).tolist() if start < end else []
            text = decoder.decode([token for token in ids if token not in frame_ids], skip_special_tokens=False)
            size += len(text.encode())
            start = end
    return size
