"""Multiple-choice and cloze tasks: from records to samples, and from their scores to a task's. No torch here.

Texts are joined, tokenized and cut as lm-evaluation-harness does, so that its scores are the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwright.data.batch import IGNORED, Batch
from shardwright.data.inputs import find_files
from shardwright.data.records import Row, Unusable, parsed
from shardwright.data.resolve import distinct
from shardwright.data.rows import COMPRESSIONS, read_rows
from shardwright.data.storage import is_url
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError

_FIELDS = ("context", "choices", "answer")


class Choice(NamedTuple):
    text: str
    tokens: np.ndarray  # of the context, and then of this
    own: int  # how many of them are its own


class Item(NamedTuple):
    choices: list[Choice]  # a cloze has one
    answer: int


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item]

    @property
    def choices(self) -> list[Choice]:
        return [choice for item in self.items for choice in item.choices]

    def results(self, scores: np.ndarray) -> list[dict[str, Any]]:
        """For each item, from each choice's log-probability and its number of tokens that were not the likeliest."""
        found, ends = [], np.cumsum([len(item.choices) for item in self.items])
        for item, own in zip(self.items, np.split(scores, ends[:-1]), strict=True):
            by_length = own[:, 0] / [len(choice.text) for choice in item.choices]
            result = {"log_probabilities": own[:, 0].tolist(), "acc": int(own[0, 1] == 0)}
            if len(item.choices) > 1:
                result |= {
                    "acc": int(own[:, 0].argmax() == item.answer),
                    "acc_norm": int(by_length.argmax() == item.answer),
                }
            found.append(result)
        return found

    def metrics(self, results: Sequence[dict[str, Any]]) -> dict[str, float]:
        nats = -sum(result["log_probabilities"][item.answer] for item, result in zip(self.items, results, strict=True))
        size = sum(len(f" {item.choices[item.answer].text}".encode()) for item in self.items)
        means = {key: float(np.mean([each[key] for each in results])) for key in results[0] if key.startswith("acc")}
        return means | {"bits_per_byte": nats / math.log(2) / size}


@dataclass(frozen=True)
class TaskSamples:
    """One for each choice, and then padding. Only the choice's own tokens are labels."""

    choices: Sequence[Choice]
    seq_length: int

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        tokens, labels = np.zeros(self.seq_length, np.int64), np.full(self.seq_length, IGNORED)
        if index < len(self.choices):
            _, whole, own = self.choices[index]
            whole = whole[-self.seq_length - 1 :]
            tokens[: len(whole) - 1], labels[len(whole) - 1 - own : len(whole) - 1] = whole[:-1], whole[-own:]
        return Batch(tokens, labels)


def read_tasks(paths: Sequence[str], tokenizer: Tokenizer, seq_length: int) -> list[Task]:
    encoder, tasks = tokenizer.with_start(tokenizer.start_ids).prompt_encoder(), []
    for name, path in zip(distinct([_without_suffixes(path) for path in paths]), paths, strict=True):
        items: list[Item] = []
        for file in find_files([path]):
            for row in read_rows(file, _FIELDS):
                try:
                    items.append(_item(row, encoder, seq_length))
                    if (len(items[0].choices) > 1) != (len(items[-1].choices) > 1):
                        raise ValueError("it mixes multiple-choice and cloze items; give each kind a file")
                except ValueError as error:
                    raise UserError(f"{file.location}, {row.place}, is not a valid task item: {error}.") from None
        if not items:
            raise UserError(f"{path} has no items. Give it a JSON object on each line, or leave it out of eval.tasks.")
        tasks.append(Task(name, items))
    return tasks


def _without_suffixes(path: str) -> str:
    """A task is named for its file. The rest of a URL may hold a secret."""
    name = Path(Path(path.partition("?")[0]).name if is_url(path) else path)
    return str((name.with_suffix("") if name.suffix.lower() in COMPRESSIONS else name).with_suffix(""))


def _item(row: Row | Unusable, encoder: Any, seq_length: int) -> Item:
    if isinstance(row, Unusable):
        raise ValueError(row.problem)
    context, choices, answer = (row.get(name) for name in _FIELDS)
    if not _is_text(context):
        raise ValueError('it needs a text as "context"')
    choices = parsed(choices, '"choices"')
    if row.is_all_text and choices is not None and answer and answer.strip().isdecimal():
        answer = int(answer)
    texts, answer = ([answer], 0) if choices is None else (choices, answer)
    if not isinstance(texts, list) or not all(map(_is_text, texts)) or (choices is not None and len(texts) < 2):
        raise ValueError('it needs two or more texts as "choices", or for a cloze a text as "answer"')
    if type(answer) is not int or not 0 <= answer < len(texts):
        raise ValueError(f'"answer" must be the number of a choice, from 0 to {len(texts) - 1}')
    start, tokenized = encoder.encode(context.rstrip()).ids, []
    for text in texts:
        own = encoder.encode(f"{context} {text}").ids[len(start) :]
        if not start or not 0 < len(own) <= seq_length:
            raise ValueError(
                f"{text[:30]!r} has {len(own)} tokens, and must have from 1 to train.seq_length={seq_length}"
            )
        tokenized.append(Choice(text, np.array(start + own, np.int32), len(own)))
    return Item(tokenized, answer)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip().encode())  # which raises for half of a surrogate pair
