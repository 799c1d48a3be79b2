"""Building a database: its records, their embeddings, the index, and the neighbours of each chunk."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

from shardwright.data import journal
from shardwright.data.dataset import Source
from shardwright.data.resolve import Dataset
from shardwright.data.retrieval import database as files
from shardwright.data.retrieval import index as indexing
from shardwright.data.retrieval.chunks import documents_from, fingerprint, record_keys, record_rows
from shardwright.data.retrieval.database import RECORD_NUMBER, Layout
from shardwright.data.retrieval.embedders import Embedder, embedder_name, load_embedder
from shardwright.data.retrieval.search import Searcher
from shardwright.data.retrieval.tasks import Task, Tasks
from shardwright.data.shards import token_type
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import locked, write_json, write_whole
from shardwright.progress import Progress

SEGMENT_CHUNKS, _MOST_SEGMENTS, _BLOCK_CHUNKS = 1 << 14, 10_000, 4096
_EMBEDDING, _FACTORY = np.dtype("<f2"), "factory.txt"


def plan_layout(dataset: Dataset, others: Sequence[Source], chunk_size: int, neighbors: int, embedder: str) -> Layout:
    """The records are the training text or, if there are any, the `others`. Validation text is never among them."""
    training = {source.identity: source for source in dataset.training}
    for source in others:
        if source.identity not in training and any(source.identity == each.identity for each in dataset.validation):
            raise UserError(f"{source.name} is validation text, and must not be in the database.")
    stored = {source.identity: training.get(source.identity, source) for source in others} or training
    chunks = max(sum(source.tokens for source in side.values()) for side in (stored, training)) // chunk_size
    return Layout(
        chunk_size,
        neighbors,
        embedder_name(embedder),
        dataset.tokenizer.digest,
        token_type(dataset.tokenizer).str,
        max(SEGMENT_CHUNKS, chunks // _MOST_SEGMENTS),
        [*stored.values()],
        [*training.values()],
        dataset.validation,
    )


class Builder:
    def __init__(
        self, out: Path, layout: Layout, tokenizer: Tokenizer, factory: str | None, say: Callable[[str], None]
    ) -> None:
        self.out, self.layout, self.tokenizer, self.factory, self.say = out, layout, tokenizer, factory, say
        self.work = out / journal.FOLDER
        self.tasks = Tasks(self.work, say)
        size = layout.segment_chunks * layout.chunk_size
        self.segments = [
            (source, at, min(at + size, source.tokens))
            for source in layout.stored
            for at in range(0, source.tokens, size)
        ]
        # Version 1 told the training documents apart by their numbers.
        trained = {source.identity for source in layout.training}
        own = [source for source in layout.stored if source.identity in trained and layout.rules == 1]
        counts = accumulate((source.open().corpus.documents for source in own), initial=0)
        self.first_documents = dict(zip((source.identity for source in own), counts, strict=False))

    @cached_property
    def embedder(self) -> Embedder:
        return load_embedder(self.layout.embedder, self.tokenizer)

    def run(self, part: int = 0, parts: int = 1) -> None:
        """Do what is left of one part. Searching needs the index, and that needs the embeddings of all parts."""
        self._agree()
        if not (self.work / "index.json").exists():
            tasks = [
                Task(self.work / f"embeddings-{number:05}.bin", partial(self._embed, number), stop - start)
                for number, (_, start, stop) in enumerate(self.segments)
            ]
            if not self.tasks.do("Embedding", tasks, part, parts):
                self.say("This part is embedded. Once all are, run each part's command again, to search.")
                return
            self.tasks.once(self.work / "index.json", partial(self._index, [task.path for task in tasks]))
        index = json.loads((self.work / "index.json").read_bytes())
        if self.factory not in (None, index["factory"]):
            raise UserError(f"{self.out} has the index {index['factory']}. Keep that, or use a new folder.")
        if not self.tasks.do("Finding the neighbours of", list(self._searches()), part, parts):
            self.say("This part is done. Run the others, also those that have only embedded. The last completes it.")
            return
        manifest = {"format": files.FORMAT, "version": files.VERSION, "layout": asdict(self.layout), "index": index}
        self.tasks.once(self.out / files.MANIFEST, lambda file: file.write(json.dumps(manifest, indent=1).encode()))
        for path in self.work.glob("embeddings-*.bin"):
            path.unlink(missing_ok=True)
        self.say(f"{self.out} is ready: {files.Database(str(self.out)).describe()}")

    def _agree(self) -> None:
        """The first part to arrive fixes the settings, and the others are held to them."""
        path, wanted = self.work / "layout.json", self.layout.facts()
        if not path.exists():
            if self.out.exists() and any(each.name != journal.FOLDER for each in self.out.iterdir()):
                raise UserError(f"{self.out} is not empty. Choose a new folder.")
            indexing.new_index(self.factory or indexing.EXACT, self.embedder.size)  # fail before anything is fixed
        with locked(self.work / "lock"):
            if not path.exists():
                write_json(path, wanted)
            fixed = json.loads(path.read_bytes())
            if different := [key for key in wanted if wanted[key] != fixed.get(key)]:
                names = ", ".join(f"{key} text" if isinstance(wanted[key], list) else key for key in different)
                raise UserError(
                    f"{self.out} was begun with other settings ({names}). Repeat them, or use a new folder."
                )
            if self.factory:  # for whichever part comes to build the index
                write_whole(self.work / _FACTORY, self.factory)
            if not (self.out / "tokenizer.json").exists():
                self.tokenizer.save(self.out)

    @cached_property
    def _validation_documents(self) -> set[int]:
        documents = (
            each for source in self.layout.validation for each in documents_from(source.open(), 0, source.tokens)
        )
        return {fingerprint(document.tokens(self.tokenizer)) for document, _ in documents}

    def _write_records(self, source: Source, start: int, stop: int, file: IO[bytes]) -> None:
        first = self.first_documents.get(source.identity)
        for document, stretch in documents_from(source.open(), start, stop):
            tokens = document.tokens(self.tokenizer)
            label = fingerprint(tokens) if first is None else first + document.number
            is_cut = len(tokens[stretch]) < len(tokens)  # its held-out rest has this label too, and will not find it
            if first is not None or is_cut or label not in self._validation_documents:
                file.write(record_rows(tokens[stretch], label, self.layout.row_type).tobytes())

    def _embed(self, segment: int, advance: Callable[[float], None], file: IO[bytes]) -> None:
        path, row_type = self.out / files.records_file(segment), self.layout.row_type
        self.tasks.once(path, partial(self._write_records, *self.segments[segment]))
        for rows in _blocks([path], row_type):
            file.write(self.embedder(record_keys(rows)).astype(_EMBEDDING).tobytes())
            advance(
                file.tell() / (self.embedder.size * _EMBEDDING.itemsize) / (path.stat().st_size / row_type.itemsize)
            )

    def _index(self, embeddings: list[Path], file: IO[bytes]) -> None:
        row_type, size = self.layout.row_type, self.embedder.size
        paths = [self.out / files.records_file(segment) for segment in range(len(self.segments))]
        counts = [path.stat().st_size // row_type.itemsize for path in paths]
        if not sum(counts):
            raise UserError("all of the database's text is validation text. Give another corpus, and a new folder.")
        documents = np.concatenate([rows["document"].copy() for rows in _blocks(paths, row_type)])
        wish = self.work / _FACTORY
        factory = wish.read_text() if wish.exists() else indexing.default_factory(len(documents), size)

        def blocks() -> Iterator[np.ndarray]:
            return (block.astype(np.float32) for block in _blocks(embeddings, np.dtype((_EMBEDDING, size))))

        self.say(f"Indexing {len(documents):,} records as {factory}")
        try:
            with Progress(len(documents)) as progress:
                index = indexing.build_index(
                    factory, size, len(documents), blocks, lambda n: progress.update(n, f"{n:,} records")
                )
        except UserError:
            wish.unlink(missing_ok=True)  # so that the embeddings serve another
            raise
        recall = None if factory == indexing.EXACT else indexing.recall(index, documents, blocks, self.layout.neighbors)
        faiss = indexing.faiss_module()
        for name in (files.INDEX, files.DOCUMENTS):  # of an attempt that was killed, maybe with another factory
            (self.out / name).unlink(missing_ok=True)
        self.tasks.once(self.out / files.INDEX, lambda f: faiss.write_index(index, faiss.PyCallbackIOWriter(f.write)))
        self.tasks.once(self.out / files.DOCUMENTS, lambda f: np.save(f, documents))
        description = {
            "factory": factory,
            "recall": recall,
            "segment_records": counts,
            "first_documents": self.first_documents,
        }
        file.write(json.dumps(description).encode())

    @cached_property
    def _searcher(self) -> Searcher:
        return Searcher(self.out, self.layout, self.first_documents, self.embedder, self.tokenizer)

    def _searches(self) -> Iterator[Task]:
        size, m = self.layout.segment_chunks, self.layout.chunk_size
        for number, (source, is_validation) in enumerate(self.layout.queried):
            for segment in range(math.ceil(source.tokens // m / size)):
                chunks = range(segment * size, min((segment + 1) * size, source.tokens // m))
                path = self.out / files.neighbors_file(number, segment)
                yield Task(path, partial(self._search, source, is_validation, chunks), len(chunks) * m)

    def _search(
        self, source: Source, is_validation: bool, chunks: range, advance: Callable[[float], None], file: IO[bytes]
    ) -> None:
        short = 0
        for first in chunks[::_BLOCK_CHUNKS]:
            count = min(_BLOCK_CHUNKS, chunks.stop - first)
            found = self._searcher.of_stream(source, is_validation, first, count, self.layout.neighbors)
            file.write(found.astype(RECORD_NUMBER).tobytes())
            short += int((found[:, -1] < 0).sum())
            advance((first + count - chunks.start) / len(chunks))
        if short:
            self.say(
                f"Warning: {short:,} chunks of {source.name} lack neighbours, as other documents have too few records"
            )


def _blocks(paths: list[Path], row_type: np.dtype) -> Iterator[np.ndarray]:
    for path in paths:
        with path.open("rb") as file:
            while len(block := np.fromfile(file, row_type, _BLOCK_CHUNKS)):
                yield block
