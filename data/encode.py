"""Tokenizing a stream of documents on all cores, in order."""

import os
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from shardwright.data.documents import DocumentReader
from shardwright.data.inputs import InputFile
from shardwright.data.records import DocumentPiece, Record, Unusable
from shardwright.data.shards import token_type
from shardwright.data.tokenizer import Tokenizer

SAMPLE_CHARACTERS = 100_000_000
_SAMPLE_FILES = 256  # The sample comes from at least so many files, where there are that many.
_CHARACTERS_PER_CORE = 500_000
_BATCHES_IN_FLIGHT = 3


class InputPosition(NamedTuple):
    """A place in a list of files, from which reading can go on."""

    file: int = 0
    records: int = 0  # This many records of that file lie before the position.


class InputRecord(NamedTuple):
    """A record, with how far the input has been read."""

    record: Record
    after: InputPosition
    bytes_read: int  # This counts the bytes of all the files together.
    context: str = ""  # These are the last characters of the `DocumentPiece` that the record continues.


Encoded = tuple[InputRecord, np.ndarray | Unusable]


def read_from(files: Sequence[InputFile], start: InputPosition, reader: DocumentReader) -> Iterator[InputRecord]:
    """Yield the records of the files, from `start` on."""
    bytes_before = sum(file.size for file in files[: start.file])
    for number in range(start.file, len(files)):
        done = start.records if number == start.file else 0
        context = ""
        for count, (record, bytes_read) in enumerate(reader.read(files[number], done), 1):
            if count > done:
                yield InputRecord(record, InputPosition(number, count), bytes_before + bytes_read, context)
            context = record[-2:] if isinstance(record, DocumentPiece) else ""
        bytes_before += files[number].size


def sample_texts(files: Sequence[InputFile], reader: DocumentReader) -> Iterator[str]:
    """Yield text to train a tokenizer on: the starts of files from all over the input, or all of a small one."""
    left = SAMPLE_CHARACTERS
    per_file = SAMPLE_CHARACTERS // min(len(files), _SAMPLE_FILES)
    draw = random.Random(0).random  # This is the one method whose results Python keeps across versions.
    for file in sorted(files, key=lambda _: draw()):
        left_after_file = left - per_file
        for record, _ in reader.read(file):
            if isinstance(record, str):
                yield record
                left -= len(record)
            if left <= 0:
                return
            if left <= left_after_file:
                break


def encode(items: Iterable[InputRecord], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """Yield each record with its tokens, which include a document's start and end tokens.

    The library encodes batches in other threads while this one reads.
    """
    backend = tokenizer.encoder()
    dtype = token_type(tokenizer)

    def ids_of(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def tokens_of(item: InputRecord, ids: list[int]) -> np.ndarray:
        if item.context:  # The record was encoded after its context, since some tokenizers put a space before any text.
            (context_ids,) = ids_of([item.context])
            if ids[: len(context_ids)] == context_ids:
                ids = ids[len(context_ids) :]
            else:
                (ids,) = ids_of([str(item.record)])
        starts = [] if item.context else tokenizer.document_start_ids
        ends = [] if isinstance(item.record, DocumentPiece) else [tokenizer.end_id]
        return np.array([*starts, *ids, *ends], dtype)

    def encode_batch(batch: list[InputRecord]) -> list[Encoded]:
        ids = iter(ids_of([item.context + item.record for item in batch if isinstance(item.record, str)]))
        return [(item, tokens_of(item, next(ids)) if isinstance(item.record, str) else item.record) for item in batch]

    with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
        tasks: deque[Future[list[Encoded]]] = deque()
        for batch in _batches(items):
            tasks.append(pool.submit(encode_batch, batch))
            if len(tasks) >= _BATCHES_IN_FLIGHT:
                yield from tasks.popleft().result()
        for task in tasks:
            yield from task.result()


def _batches(items: Iterable[InputRecord]) -> Iterator[list[InputRecord]]:
    """Group records into batches that are large enough to keep all cores busy."""
    limit = _CHARACTERS_PER_CORE * min(os.cpu_count() or 1, 64)
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.record) + 100  # A document has a cost, however short it is.
        if size >= limit:
            yield batch
            batch = []
            size = 0
    yield batch
