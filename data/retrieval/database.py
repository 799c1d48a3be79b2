"""The database's files, and reading records and stored neighbours from them. See docs/retro.md."""

import hashlib
import json
from bisect import bisect_right
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from shardwright.data.batch import PADDING
from shardwright.data.dataset import Source
from shardwright.data.rules import DataRules
from shardwright.data.storage import forget_open_files, read_file, read_range, read_values, size_of
from shardwright.errors import UserError
from shardwright.files import parse_versioned
from shardwright.stored.migrations.corpora import oldest_rules, stated_rules

FORMAT = "shardwright retrieval database"
VERSION = 2
MANIFEST = "database.json"
INDEX = "index.faiss"
DOCUMENTS = "documents.npy"  # This file has the label of every record's document.
RECORD_NUMBER = np.dtype("<i8")
_SOURCE_FIELDS = ("stored", "training", "validation")


class QueriedSource(NamedTuple):
    """A source whose chunks have stored neighbours."""

    source: Source
    is_validation: bool


@dataclass(frozen=True)
class DatabaseLayout:
    """All that decides a database's contents, except its index. The manifest stores these fields."""

    chunk_size: int
    neighbors: int
    embedder: str
    tokenizer_digest: str
    token_type: str
    segment_chunks: int  # One file covers about this many chunks.
    stored: list[Source]  # The chunks of these sources are the records.
    training: list[Source]  # The chunks of these, and of the next, have stored neighbours.
    validation: list[Source]

    @classmethod
    def parse(cls, values: dict) -> Self:
        """Make a layout from its stored JSON."""
        sources: dict = {name: [Source.parse(source) for source in values[name]] for name in _SOURCE_FIELDS}
        return cls(**values | sources)

    @property
    def row_type(self) -> np.dtype:
        """The type of a stored chunk. A record is the first `length` tokens of its row and the next."""
        return np.dtype([("document", "<i8"), ("length", "<u4"), ("tokens", self.token_type, (self.chunk_size,))])

    @property
    def queried(self) -> list[QueriedSource]:
        """The sources with stored neighbours, in the order that numbers their files."""
        training = [QueriedSource(source, is_validation=False) for source in self.training]
        return training + [QueriedSource(source, is_validation=True) for source in self.validation]

    @property
    def data_rules(self) -> DataRules:
        return oldest_rules(source.rules for source in self.training)

    def facts(self) -> dict[str, object]:
        """Return JSON that is equal for layouts that give the same files, wherever their corpora lie."""
        sources = {name: [_contents(source) for source in getattr(self, name)] for name in _SOURCE_FIELDS}
        return asdict(self) | sources | stated_rules(self.data_rules)


def _contents(source: Source) -> list[object]:
    return [source.identity, [list(pair) for pair in source.ranges]]


def records_file(segment: int) -> str:
    return f"records-{segment:05}.bin"


def neighbors_file(source: int, segment: int) -> str:
    return f"neighbors-{source:03}-{segment:05}.bin"


class Database:
    """A finished database. Opening reads the manifest alone, and needs neither FAISS nor the corpora."""

    def __init__(self, location: str) -> None:
        forget_open_files()
        self.location = location
        path = f"{location}/{MANIFEST}"
        if size_of(path) is None:
            raise UserError(
                f"{location} is not a finished retrieval database. Run the `neighbors` or training command "
                "that began it again, or name another: with retrieval.path in training, and otherwise with --database."
            )
        manifest = parse_versioned(read_file(path), path, FORMAT, VERSION)
        try:
            self.layout = DatabaseLayout.parse(manifest["layout"])
            self.index = manifest["index"]
            *self._first_records, self.records = accumulate(self.index["segment_records"], initial=0)
            facts = [self.layout.facts(), self.index["factory"]]
            self._row_type = self.layout.row_type
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
        self.identity = hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def describe(self) -> str:
        layout = self.layout
        index = self.index
        search = "exact search" if index["recall"] is None else f"{index['factory']}, recall {index['recall']:.0%}"
        return f"{self.records:,} records in chunks of {layout.chunk_size}, embedded by {layout.embedder}; {search}"

    def expect(self, tokenizer_digest: str, chunk_size: int) -> None:
        """Raise a `UserError` unless the database fits a model with this tokenizer and chunk size."""
        if tokenizer_digest != self.layout.tokenizer_digest:
            raise UserError(f"{self.location} was built with another tokenizer than the model's. Build it with that.")
        if chunk_size != self.layout.chunk_size:
            raise UserError(
                f"{self.location} has chunks of {self.layout.chunk_size} tokens, and model.chunk_size is {chunk_size}. "
                f"Build it with --chunk-size {chunk_size}, or start a run with its size."
            )

    def record(self, number: int) -> tuple[int, np.ndarray]:
        """Read the label of a record's document, and its tokens: a chunk and what follows that in the document."""
        segment = bisect_right(self._first_records, number) - 1
        path = f"{self.location}/{records_file(segment)}"
        row = number - self._first_records[segment]
        stop = min(row + 2, self.index["segment_records"][segment])
        row_bytes = self._row_type.itemsize
        rows = np.frombuffer(read_range(path, row * row_bytes, stop * row_bytes), self._row_type)
        if not rows["length"].all():
            raise UserError(f"{path} is damaged at record {row:,}. Copy it again.")
        return int(rows["document"][0]), rows["tokens"].ravel()[: rows["length"][0]]

    def tokens(self, numbers: np.ndarray) -> np.ndarray:
        """Read these records as padded tokens, `[..., 2 × chunk size]`. A negative number stands for none."""
        tokens = np.full((numbers.size, 2 * self.layout.chunk_size), PADDING, np.int64)
        for row, number in zip(tokens, numbers.ravel().tolist(), strict=True):
            if number >= self.records:
                raise UserError(f"{self.location} names a record that it does not have. Copy it again.")
            if number >= 0:
                _, record = self.record(number)
                row[: len(record)] = record
        return tokens.reshape(*numbers.shape, tokens.shape[1])

    def source_number(self, source: Source, is_validation: bool) -> int:
        """Return a source's number among those with stored neighbours, and refuse one that has none."""
        for number, queried in enumerate(self.layout.queried):
            if _contents(queried.source) == _contents(source) and queried.is_validation == is_validation:
                return number
        if any(queried.source.identity == source.identity for queried in self.layout.queried):
            raise UserError(
                f"{self.location} was built with other documents of {source.name} held out. Build it with the run's "
                "data.val_fraction, data.val_tokens and data.val_path."
            )
        raise UserError(f"{self.location} was built for another corpus than {source.name}. Build one for that.")

    def stored_neighbors(self, source: int, first: int, count: int) -> np.ndarray:
        """Read the record numbers for a source's chunks from `first` on, as `[count, neighbours]`; -1 past its end."""
        layout = self.layout
        row_bytes = layout.neighbors * RECORD_NUMBER.itemsize
        numbers = np.full((count, layout.neighbors), -1, RECORD_NUMBER)
        source_chunks = layout.queried[source].source.tokens // layout.chunk_size
        stop = min(first + count, source_chunks)
        chunk = first
        while chunk < stop:
            segment, row = divmod(chunk, layout.segment_chunks)
            rows = min(stop - chunk, layout.segment_chunks - row)
            path = f"{self.location}/{neighbors_file(source, segment)}"
            whole_file = range(min(source_chunks - segment * layout.segment_chunks, layout.segment_chunks) * row_bytes)
            content = read_values(path, row * row_bytes, (row + rows) * row_bytes, RECORD_NUMBER.itemsize, whole_file)
            numbers[chunk - first : chunk - first + rows] = np.frombuffer(content, RECORD_NUMBER).reshape(rows, -1)
            chunk += rows
        return numbers
