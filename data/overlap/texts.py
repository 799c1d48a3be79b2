"""The text of each document of a corpus, tokenized or raw, and of each item of a task."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import pre_tokenizers

from shardwright.data.corpus import open_corpus
from shardwright.data.dataset import check_vocabulary
from shardwright.data.documents import DocumentReader
from shardwright.data.encode import InputPosition, read_from
from shardwright.data.inputs import InputFile, find_files
from shardwright.data.interface import Corpus
from shardwright.data.overlap.exclusion import place_of, text_of, whole_records
from shardwright.data.overlap.index import Reference
from shardwright.data.shards import ShardedCorpus
from shardwright.data.storage import absolute
from shardwright.data.tasks.find import find_tasks
from shardwright.data.tasks.questions import Question, QuestionSet
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError
from shardwright.files import default_cache

_TOKENS_AT_ONCE = 1 << 20


class Document(NamedTuple):
    place: str
    text: str
    share_read: float  # So much of its corpus has been read.


class TextReader(NamedTuple):
    """How to read documents. A `.bin/.idx` pair does not say what its `tokenizer` is."""

    reader: DocumentReader
    tokenizer: Tokenizer | None
    say: Callable[[str], None]

    def documents(self, location: str) -> Iterator[Document]:
        """Open a prepared corpus, a `.bin/.idx` pair or raw files now, and return its documents as they are read."""
        corpus = open_corpus(absolute(location))
        if corpus is None:
            return _raw_documents(find_files([location], say=self.say), self.reader)
        tokenizer = load_tokenizer(corpus.location) if isinstance(corpus, ShardedCorpus) else self.tokenizer
        if tokenizer is None:
            raise UserError(f"{location} does not say which tokenizer made it. Name that with --tokenizer.")
        return _decoded_documents(corpus, location, tokenizer)

    def references(self, tasks: Sequence[str], locations: Sequence[str]) -> list[Reference]:
        """Return what to search for: the items of the `tasks`, and the documents at the `locations`."""
        references = []
        for task in find_tasks(tasks, default_cache(), self.say).question_sets:
            references.append(Reference(task.name, list(_task_items(task))))
        for location in locations:
            documents = self.documents(location)
            references.append(Reference(location, ((document.place, [document.text]) for document in documents)))
        return references


def _task_items(task: QuestionSet) -> Iterator[tuple[str, list[str]]]:
    """Yield each item's label and passages. A question that several items ask counts only with its answer."""

    def words_of(question: Question) -> tuple[str, ...]:
        return tuple(re.findall(r"\w+", question.passages[-1].casefold()))

    askers = Counter(map(words_of, task.questions))
    for subtask in task.subtasks:
        for number, question in enumerate(subtask.questions, 1):
            is_shared = askers[words_of(question)] > 1
            yield f"item {number} of {subtask.name}", question.passages[:-1] if is_shared else question.passages


def _raw_documents(files: Sequence[InputFile], reader: DocumentReader) -> Iterator[Document]:
    size = max(sum(file.size for file in files), 1)
    for group in whole_records(read_from(files, InputPosition(), reader)):
        if text := text_of(group):
            yield Document(place_of(group, files), text, group[-1].bytes_read / size)


def _decoded_documents(corpus: Corpus, name: str, tokenizer: Tokenizer) -> Iterator[Document]:
    """Decode the documents with a table of each token's bytes, which is many times faster than the tokenizer."""
    token_bytes = np.array(_token_bytes(tokenizer), object)
    position = 0
    while position < corpus.tokens:
        first, edges = corpus.documents_near(position)
        begin = int(np.searchsorted(edges, position, "right")) - 1
        end = max(int(np.searchsorted(edges, position + _TOKENS_AT_ONCE, "right")), begin + 2)
        edges = edges[begin:end] - position
        ids = check_vocabulary(corpus.read(position, position + int(edges[-1])), corpus, tokenizer.vocab_size)
        parts = token_bytes.take(ids).tolist()
        for number, (start, stop) in enumerate(pairwise(edges.tolist()), first + begin):
            text = b"".join(parts[start:stop]).decode(errors="replace")
            yield Document(f"{name}, document {number:,}", text, (position + stop) / corpus.tokens)
        position += len(ids)


def _token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Return what each token adds to a text. Special tokens add nothing, and some add only a part of a character."""
    backend = tokenizer.decoder()
    # A token is decoded after a word, since the first token of a text may lose its space.
    word = tokenizer.encoder().encode("a", add_special_tokens=False).ids
    skipped = len(backend.decode(word))
    texts = backend.decode_batch([[*word, token_id] for token_id in range(tokenizer.vocab_size)])
    # A byte-level BPE spells a byte as itself if that is printable, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(letter) for letter in alphabet if ord(letter) < 256]
    byte_of = dict(zip(alphabet, [*printable, *sorted(set(range(256)) - set(printable))], strict=True))

    def bytes_of(token_id: int, text: str) -> bytes:
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text[skipped:].encode()
        token = backend.id_to_token(token_id) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", token):  # This is SentencePiece's spelling of a byte.
            return bytes.fromhex(token[3:5])
        return bytes(byte_of.get(letter, ord(" ")) for letter in token)

    return [bytes_of(token_id, text) for token_id, text in enumerate(texts)]
