"""Building a database: its records, their embeddings, the index, and the neighbours of each chunk."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from shardwright.data import journal
from shardwright.data.dataset import Source
from shardwright.data.resolve import Dataset
from shardwright.data.retrieval.chunks import documents_from, record_keys, record_rows
from shardwright.data.retrieval.database import (
    DOCUMENTS,
    FORMAT,
    INDEX,
    MANIFEST,
    RECORD_NUMBER,
    VERSION,
    Database,
    DatabaseLayout,
    neighbors_file,
    records_file,
)
from shardwright.data.retrieval.embedders import Embedder, embedder_name, load_embedder
from shardwright.data.retrieval.index import EXACT, build_index, default_factory, faiss_module, new_index, recall
from shardwright.data.retrieval.jobs import FileJob, JobRunner, ReportShare
from shardwright.data.retrieval.labels import fingerprint
from shardwright.data.retrieval.search import Searcher
from shardwright.data.shards import token_type
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import locked, write_json, write_whole
from shardwright.progress import Progress
from shardwright.stored.migrations.databases import labels_to_build

SEGMENT_CHUNKS = 1 << 14  # A segment has more only if there would be too many segments.
_MOST_SEGMENTS = 10_000
_BLOCK_CHUNKS = 4096  # So many are embedded or searched with at once.
_EMBEDDING = np.dtype("<f2")
_REQUESTED_FACTORY = "factory.txt"


def plan_layout(
    dataset: Dataset, record_sources: Sequence[Source], chunk_size: int, neighbors: int, embedder: str
) -> DatabaseLayout:
    """Lay out a database of `record_sources`, or of the training text if there are none. It has no validation text."""
    training = {source.identity: source for source in dataset.training}
    validation_identities = {source.identity for source in dataset.validation}
    for source in record_sources:
        if source.identity not in training and source.identity in validation_identities:
            raise UserError(f"{source.name} is validation text, and must not be in the database.")
    stored = {source.identity: training.get(source.identity, source) for source in record_sources} or training
    stored_tokens = sum(source.tokens for source in stored.values())
    training_tokens = sum(source.tokens for source in training.values())
    chunks = max(stored_tokens, training_tokens) // chunk_size
    return DatabaseLayout(
        chunk_size=chunk_size,
        neighbors=neighbors,
        embedder=embedder_name(embedder),
        tokenizer_digest=dataset.tokenizer.digest,
        token_type=token_type(dataset.tokenizer).str,
        segment_chunks=max(SEGMENT_CHUNKS, chunks // _MOST_SEGMENTS),
        stored=[*stored.values()],
        training=[*training.values()],
        validation=dataset.validation,
    )


class _Segment(NamedTuple):
    """The positions of a stored source whose documents make one file of records."""

    source: Source
    start: int
    stop: int


class DatabaseBuilder:
    """The builder of a database in the folder `out`. `factory` is FAISS's name for an index, or None for a default."""

    def __init__(
        self, out: Path, layout: DatabaseLayout, tokenizer: Tokenizer, factory: str | None, say: Callable[[str], None]
    ) -> None:
        self.out = out
        self.layout = layout
        self.tokenizer = tokenizer
        self.factory = factory
        self.say = say
        self.work_folder = out / journal.FOLDER
        self.jobs = JobRunner(self.work_folder, say)
        self.labels = labels_to_build(layout)
        segment_tokens = layout.segment_chunks * layout.chunk_size
        self.segments = [
            _Segment(source, start, min(start + segment_tokens, source.tokens))
            for source in layout.stored
            for start in range(0, source.tokens, segment_tokens)
        ]

    @cached_property
    def embedder(self) -> Embedder:
        return load_embedder(self.layout.embedder, self.tokenizer)

    def run(self, part: int = 0, parts: int = 1) -> None:
        """Do what is left of one part. Searching needs the index, and that needs the embeddings of all parts."""
        self._agree()
        index_description = self.work_folder / "index.json"
        if not index_description.exists():
            embedding_jobs = list(self._embedding_jobs())
            if not self.jobs.run("Embedding", embedding_jobs, part, parts):
                self.say("This part is embedded. Once all are, run each part's command again, to search.")
                return
            self.jobs.write_once(index_description, partial(self._write_index, [job.path for job in embedding_jobs]))
        index = json.loads(index_description.read_bytes())
        if self.factory not in (None, index["factory"]):
            raise UserError(f"{self.out} has the index {index['factory']}. Keep that, or use a new folder.")
        if not self.jobs.run("Finding the neighbours of", list(self._search_jobs()), part, parts):
            self.say("This part is done. Run the others, also those that have only embedded. The last completes it.")
            return
        manifest = {"format": FORMAT, "version": VERSION, "layout": asdict(self.layout), "index": index}
        self.jobs.write_once(self.out / MANIFEST, lambda file: file.write(json.dumps(manifest, indent=1).encode()))
        for path in self.work_folder.glob("embeddings-*.bin"):
            path.unlink(missing_ok=True)
        self.say(f"{self.out} is ready: {Database(str(self.out)).describe()}")

    def _agree(self) -> None:
        """Fix the settings if this is the first part to arrive, and otherwise refuse different ones."""
        path = self.work_folder / "layout.json"
        requested = self.layout.facts()
        if not path.exists():
            if self.out.exists() and any(entry.name != journal.FOLDER for entry in self.out.iterdir()):
                raise UserError(f"{self.out} is not empty. Choose a new folder.")
            new_index(self.factory or EXACT, self.embedder.size)  # A bad factory or embedder fails before it is fixed.
        with locked(self.work_folder / "lock"):
            if not path.exists():
                write_json(path, requested)
            fixed = json.loads(path.read_bytes())
            if different := [key for key in requested if requested[key] != fixed.get(key)]:
                names = ", ".join(f"{key} text" if isinstance(requested[key], list) else key for key in different)
                raise UserError(
                    f"{self.out} was begun with other settings ({names}). Repeat them, or use a new folder."
                )
            if self.factory:  # Another part may be the one that builds the index.
                write_whole(self.work_folder / _REQUESTED_FACTORY, self.factory)
            if not (self.out / "tokenizer.json").exists():
                self.tokenizer.save(self.out)

    def _embedding_jobs(self) -> Iterator[FileJob]:
        for number, segment in enumerate(self.segments):
            path = self.work_folder / f"embeddings-{number:05}.bin"
            yield FileJob(path, partial(self._write_embeddings, number), segment.stop - segment.start)

    def _write_embeddings(self, number: int, report: ReportShare, file: IO[bytes]) -> None:
        """Write the records of a segment, and then their embeddings to `file`."""
        records = self.out / records_file(number)
        row_type = self.layout.row_type
        self.jobs.write_once(records, partial(self._write_records, self.segments[number]))
        total = records.stat().st_size // row_type.itemsize
        done = 0
        for rows in _blocks([records], row_type):
            file.write(self.embedder(record_keys(rows)).astype(_EMBEDDING).tobytes())
            done += len(rows)
            report(done / total)

    def _write_records(self, segment: _Segment, file: IO[bytes]) -> None:
        """Write the records of a segment's documents, except of those that are copies of validation documents."""
        source = segment.source
        for document, kept in documents_from(source.open(), segment.start, segment.stop):
            tokens = document.tokens(self.tokenizer)
            label = self.labels.record_label(source, document, tokens)
            # A document that the split has cut apart is stored: its held-out rest has its label, and will not find it.
            is_whole = len(tokens[kept]) == len(tokens)
            if is_whole and self.labels.recognizes_copies(source) and label in self._validation_fingerprints:
                continue
            file.write(record_rows(tokens[kept], label, self.layout.row_type).tobytes())

    @cached_property
    def _validation_fingerprints(self) -> set[int]:
        return {
            fingerprint(document.tokens(self.tokenizer))
            for source in self.layout.validation
            for document, _ in documents_from(source.open(), 0, source.tokens)
        }

    def _write_index(self, embeddings: list[Path], file: IO[bytes]) -> None:
        """Build and write the FAISS index and the records' labels, and then their description to `file`."""
        row_type = self.layout.row_type
        size = self.embedder.size
        paths = [self.out / records_file(number) for number in range(len(self.segments))]
        segment_records = [path.stat().st_size // row_type.itemsize for path in paths]
        records = sum(segment_records)
        if not records:
            raise UserError("all of the database's text is validation text. Give another corpus, and a new folder.")
        labels = np.concatenate([rows["document"].copy() for rows in _blocks(paths, row_type)])
        request = self.work_folder / _REQUESTED_FACTORY
        factory = request.read_text() if request.exists() else default_factory(records, size)

        def blocks() -> Iterator[np.ndarray]:
            return (block.astype(np.float32) for block in _blocks(embeddings, np.dtype((_EMBEDDING, size))))

        self.say(f"Indexing {records:,} records as {factory}")
        try:
            with Progress(records) as progress:
                index = build_index(factory, size, records, blocks, lambda n: progress.update(n, f"{n:,} records"))
        except UserError:
            request.unlink(missing_ok=True)  # The embeddings can then serve another factory.
            raise
        description = {
            "factory": factory,
            "recall": None if factory == EXACT else recall(index, labels, blocks, self.layout.neighbors),
            "segment_records": segment_records,
            **self.labels.manifest_fields(),
        }
        faiss = faiss_module()
        for name in (INDEX, DOCUMENTS):  # An attempt that was killed may have left them, even with another factory.
            (self.out / name).unlink(missing_ok=True)
        self.jobs.write_once(
            self.out / INDEX, lambda out: faiss.write_index(index, faiss.PyCallbackIOWriter(out.write))
        )
        self.jobs.write_once(self.out / DOCUMENTS, lambda out: np.save(out, labels))
        file.write(json.dumps(description).encode())

    @cached_property
    def _searcher(self) -> Searcher:
        return Searcher(self.out, self.layout, self.labels, self.embedder, self.tokenizer)

    def _search_jobs(self) -> Iterator[FileJob]:
        segment_chunks = self.layout.segment_chunks
        chunk_size = self.layout.chunk_size
        for number, (source, is_validation) in enumerate(self.layout.queried):
            source_chunks = source.tokens // chunk_size
            for segment in range(math.ceil(source_chunks / segment_chunks)):
                chunks = range(segment * segment_chunks, min((segment + 1) * segment_chunks, source_chunks))
                write = partial(self._write_neighbors, source, is_validation, chunks)
                yield FileJob(self.out / neighbors_file(number, segment), write, len(chunks) * chunk_size)

    def _write_neighbors(
        self, source: Source, is_validation: bool, chunks: range, report: ReportShare, file: IO[bytes]
    ) -> None:
        """Search for these chunks of a source, and write their neighbours' record numbers to `file`."""
        incomplete = 0
        for first in chunks[::_BLOCK_CHUNKS]:
            count = min(_BLOCK_CHUNKS, chunks.stop - first)
            neighbors = self._searcher.search_source(source, is_validation, first, count, self.layout.neighbors)
            file.write(neighbors.astype(RECORD_NUMBER).tobytes())
            incomplete += int((neighbors[:, -1] < 0).sum())
            report((first + count - chunks.start) / len(chunks))
        if incomplete:
            self.say(
                f"Warning: {incomplete:,} chunks of {source.name} lack neighbours, as other documents have too few "
                "records"
            )


def _blocks(paths: list[Path], row_type: np.dtype) -> Iterator[np.ndarray]:
    """Read the rows of these files, a block at a time."""
    for path in paths:
        with path.open("rb") as file:
            while len(block := np.fromfile(file, row_type, _BLOCK_CHUNKS)):
                yield block
