"""Tokenizing fine-tuning conversations into the cache, with an index that splits them and packs them into samples."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwright.data.cache import Cache
from shardwright.data.chat import Chat, Example
from shardwright.data.conversations import FIELDS, conversation_of
from shardwright.data.dataset import Source
from shardwright.data.inputs import InputFile
from shardwright.data.packing import INDEX, TOKENS, ExampleSpan, pack
from shardwright.data.records import Row, Unusable
from shardwright.data.resolve import Split
from shardwright.data.rows import read_rows
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError, refuse
from shardwright.files import locked, sync, write_whole

# This is part of a cache entry's name. Raise it when a record gives other tokens than before.
RENDERING = 2
_EXAMPLES_AT_ONCE = 1024
_MOST_PROBLEMS = 10
_MARKS = 32
_HASH_BYTES = 7


class _Rendered(NamedTuple):
    example: Example
    record: int  # This is the number of the example's record among all the files.
    place: str  # This names the record's file and line.
    content_hash: int  # This is the hash of the record's messages.


class _Tokenized(NamedTuple):
    span: ExampleSpan
    content_hash: int
    answer_tokens: int


class _Problem(NamedTuple):
    record: int
    message: str


@dataclass(frozen=True)
class ExampleCache:
    """The cache, with all the settings that decide which samples a file of conversations gives."""

    cache: Cache
    tokenizer: Tokenizer
    chat: Chat
    seq_length: int
    drop_long: bool
    val_tokens: int

    def entry(self, files: Sequence[InputFile], val_fraction: float, *more: object) -> Path:
        """Return the folder of an entry, which need not exist. `more` is whatever else it depends on."""
        settings = self.chat.cache_key, self.drop_long, self.seq_length, val_fraction, self.val_tokens
        return self.cache.entry("examples", files, self.tokenizer, *settings, *more)

    def split(self, name: str, files: Sequence[InputFile], val_fraction: float, folder: Path | None = None) -> Split:
        """Return the training and the validation source of the files, which are tokenized unless they are cached.

        `folder` is an existing entry to use in the place of the files' own.
        """
        folder = folder or self.entry(files, val_fraction, RENDERING)
        with locked(folder.with_suffix(".lock")):
            if not (folder / INDEX).exists():
                self.cache.say(f"Tokenizing the examples of {name}")
                examples, dropped = self._write_tokens(files, folder)
                self._write_index(examples, dropped, val_fraction, folder)
        with np.load(folder / INDEX) as index:
            samples = len(index["firsts"]) - 1
            training_samples = int(index["trained"])
            marks = [str(mark) for mark in index["marks"]]
            identity = str(index["identity"])
            self.cache.say(f"{name} has {index['summary']}")
        if val_fraction < 1 and not training_samples:
            raise UserError(f"{name} has no example to train on. Give more, or set data.val_fraction=0.")
        # A source's positions count whole samples, so that the order of samples is that of pretraining.
        boundary = training_samples * self.seq_length + 1
        source = Source(name, str(folder), identity, ranges=[], weight=0, rules=self.cache.rules.number)
        return Split(
            replace(source, ranges=[[0, boundary]], weight=training_samples, marks=marks),
            replace(source, ranges=[[boundary, samples * self.seq_length + 1]], weight=samples - training_samples),
        )

    def _write_tokens(self, files: Sequence[InputFile], folder: Path) -> tuple[list[_Tokenized], int]:
        """Write the tokens of all examples. Return the examples, and how many were dropped for their length."""
        examples = []
        problems: list[_Problem] = []
        longest_refused = 0
        dropped = 0
        position = 0
        folder.mkdir(exist_ok=True)
        with (folder / TOKENS).open("wb") as out:
            for rendered, ids in _tokenize(files, self.chat, problems):
                if len(ids) <= self.seq_length:
                    span = ExampleSpan(position, len(ids), rendered.record)
                    examples.append(_Tokenized(span, rendered.content_hash, int(np.count_nonzero(ids[1:] >= 0))))
                    out.write(ids.tobytes())
                    position += len(ids)
                elif self.drop_long:
                    dropped += 1
                else:
                    longest_refused = max(longest_refused, len(ids))
                    reason = f"it has {len(ids):,} tokens, and train.seq_length is {self.seq_length:,}"
                    problems.append(_Problem(rendered.record, f"{rendered.place}: {reason}"))
        _refuse_problems(problems, longest_refused)
        if not examples:
            condition = " that fit train.seq_length" if dropped else ""
            raise UserError(f"{files[0].location} has no examples{condition}.")
        sync(folder / TOKENS)
        return examples, dropped

    def _write_index(self, examples: list[_Tokenized], dropped: int, val_fraction: float, folder: Path) -> None:
        """Hold out the examples with the lowest hashes, pack both sides, and write the index, which ends the entry.

        A record's hash decides whether it is held out, so neither its place nor a copy of it can change that.
        """
        examples = sorted(examples, key=lambda example: example.content_hash)
        hashes = np.array([example.content_hash for example in examples])
        lengths = np.array([example.span.length for example in examples])
        hashes_beyond_val_tokens = hashes[lengths.cumsum() - lengths >= self.val_tokens]
        threshold = min([int(val_fraction * 256**_HASH_BYTES), *hashes_beyond_val_tokens[:1]])
        held = int(np.searchsorted(hashes, threshold))

        training = pack(lengths, range(held, len(examples)), self.seq_length)
        samples = training + pack(lengths, range(held), self.seq_length)
        spans = np.array([examples[number].span for sample in samples for number in sample])
        first_examples = np.array(list(accumulate(map(len, samples), initial=0)))
        with (folder / TOKENS).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(spans.tobytes() + first_examples.tobytes() + f"{len(training)} {self.seq_length}".encode())

        answer_tokens = sum(example.answer_tokens for example in examples)
        summary = (
            f"{len(examples):,} examples with {answer_tokens:,} answer tokens, of which {held:,} example(s) are for "
            f"validation. They fill {lengths.sum() / len(samples) / self.seq_length:.0%} of {len(samples):,} samples"
        )
        if dropped:
            summary += f". Dropped {dropped:,} example(s) longer than {self.seq_length:,} tokens"
        index = io.BytesIO()
        np.savez(
            index,
            examples=spans,  # These are ordered by sample, with the training samples first.
            firsts=first_examples,  # This has each sample's first row in `examples`, and then the number of rows.
            held=hashes[:held],
            trained_keys=hashes[held:],
            # A resumed run knows its training examples by those that would be the first to be held out.
            marks=np.unique(hashes[held:])[:_MARKS],
            trained=len(training),
            identity=digest.hexdigest(),
            summary=summary,
        )
        write_whole(folder / INDEX, index.getvalue())


def _tokenize(
    files: Sequence[InputFile], chat: Chat, problems: list[_Problem]
) -> Iterator[tuple[_Rendered, np.ndarray]]:
    """Yield every example with its `Chat.marked_ids`. What cannot be trained on is added to `problems`."""
    examples = _render(files, chat, problems)
    while batch := list(islice(examples, _EXAMPLES_AT_ONCE)):
        encodings = chat.encoder.encode_batch([rendered.example.text for rendered in batch])
        for rendered, encoding in zip(batch, encodings, strict=True):
            try:
                ids = chat.marked_ids(rendered.example, encoding)
            except ValueError as error:
                problems.append(_Problem(rendered.record, f"{rendered.place}: {error}"))
            else:
                yield rendered, ids


def _render(files: Sequence[InputFile], chat: Chat, problems: list[_Problem]) -> Iterator[_Rendered]:
    """Yield the examples of every record. A record that cannot be rendered is added to `problems`."""
    for record, (place, row) in enumerate(_rows_with_places(files)):
        try:
            if isinstance(row, Unusable):
                raise ValueError(row.problem)
            conversation = conversation_of(row)
            examples = chat.examples(conversation)
        except UnicodeError:
            problems.append(_Problem(record, f"{place}: it is not UTF-8 text, or has half a character"))
        except RecursionError:
            problems.append(_Problem(record, f"{place}: it is nested too deeply"))
        except UserError:  # The model is at fault, and not this record.
            raise
        except ValueError as error:
            problems.append(_Problem(record, f"{place}: {error}"))
        else:
            content = json.dumps(conversation.messages, sort_keys=True, default=str)
            content_hash = int.from_bytes(hashlib.sha256(content.encode()).digest()[:_HASH_BYTES])
            for example in examples:
                yield _Rendered(example, record, place, content_hash)


def _rows_with_places(files: Sequence[InputFile]) -> Iterator[tuple[str, Row | Unusable]]:
    for file in files:
        for row in read_rows(file, FIELDS):
            yield f"{file.location}, {row.place}", row


def _refuse_problems(problems: list[_Problem], longest_refused: int) -> None:
    """Raise one error that lists the first problems in the order of their records, if there are any."""
    listed = [problem.message for problem in sorted(problems)[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        listed.append(f"and {len(problems) - _MOST_PROBLEMS:,} more")
    if longest_refused:
        listed.append(
            f"all would fit train.seq_length={longest_refused}; +recipe_options.drop_long=true leaves long ones out"
        )
    refuse("some examples cannot be trained on", listed)
