"""Multiple-choice and cloze tasks: from records to samples, and from their scores to metrics.

Texts are joined, tokenized and cut as lm-evaluation-harness does, so that its scores are the same. Nothing here imports
torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwright.data.batch import IGNORED, Batch
from shardwright.data.inputs import find_files
from shardwright.data.records import Row, Unusable, parse_if_text
from shardwright.data.resolve import distinct_names
from shardwright.data.rows import COMPRESSIONS, read_rows
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.urls import is_url

_FIELDS = ("context", "choices", "answer")


class TaskChoice(NamedTuple):
    """One continuation of an item's context."""

    text: str
    tokens: np.ndarray  # The context's tokens come first, and the continuation's follow.
    own: int  # This many of the tokens are the continuation's.


class TaskItem(NamedTuple):
    """One question of a task."""

    choices: list[TaskChoice]  # A cloze has only one.
    answer: int  # This is the number of the right choice.


@dataclass(frozen=True)
class Task:
    """An evaluation task, with its items tokenized."""

    name: str
    items: list[TaskItem]

    @property
    def choices(self) -> list[TaskChoice]:
        return [choice for item in self.items for choice in item.choices]

    def results(self, scores: np.ndarray) -> list[dict[str, Any]]:
        """Return the result of each item.

        `scores` is `[choices, 2]`: a choice's log-probability, and how many of its tokens were not the likeliest.
        """
        results = []
        item_ends = np.cumsum([len(item.choices) for item in self.items])
        for item, item_scores in zip(self.items, np.split(scores, item_ends[:-1]), strict=True):
            log_probabilities, missed_tokens = item_scores.T
            result: dict[str, Any] = {"log_probabilities": log_probabilities.tolist()}
            if len(item.choices) == 1:
                result["acc"] = int(missed_tokens[0] == 0)
            else:
                per_character = log_probabilities / [len(choice.text) for choice in item.choices]
                result["acc"] = int(log_probabilities.argmax() == item.answer)
                result["acc_norm"] = int(per_character.argmax() == item.answer)
            results.append(result)
        return results

    def metrics(self, results: Sequence[dict[str, Any]]) -> dict[str, float]:
        """Return the mean accuracies over the items' results, and the bits per byte of the right answers."""
        nats = -sum(result["log_probabilities"][item.answer] for item, result in zip(self.items, results, strict=True))
        size = sum(len(f" {item.choices[item.answer].text}".encode()) for item in self.items)
        accuracies = [key for key in results[0] if key.startswith("acc")]
        means = {key: float(np.mean([result[key] for result in results])) for key in accuracies}
        return means | {"bits_per_byte": nats / math.log(2) / size}


@dataclass(frozen=True)
class TaskSamples:
    """A sample for each choice, and then padding. Only the continuation's tokens are labels."""

    choices: Sequence[TaskChoice]
    seq_length: int

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        tokens = np.zeros(self.seq_length, np.int64)
        labels = np.full(self.seq_length, IGNORED)
        if index < len(self.choices):
            choice = self.choices[index]
            window = choice.tokens[-self.seq_length - 1 :]
            length = len(window) - 1
            tokens[:length] = window[:-1]
            labels[length - choice.own : length] = window[-choice.own :]
        return Batch(tokens, labels)


def read_tasks(paths: Sequence[str], tokenizer: Tokenizer, seq_length: int) -> list[Task]:
    """Read and tokenize one task from each path."""
    encoder = tokenizer.with_start(tokenizer.start_ids).prompt_encoder()
    tasks = []
    for name, path in zip(distinct_names([_without_suffixes(path) for path in paths]), paths, strict=True):
        items: list[TaskItem] = []
        for file in find_files([path]):
            for row in read_rows(file, _FIELDS):
                try:
                    items.append(_parse_item(row, encoder, seq_length))
                    if (len(items[0].choices) > 1) != (len(items[-1].choices) > 1):
                        raise ValueError("it mixes multiple-choice and cloze items; give each kind a file")
                except ValueError as error:
                    raise UserError(f"{file.location}, {row.place}, is not a valid task item: {error}.") from None
        if not items:
            raise UserError(f"{path} has no items. Give it a JSON object on each line, or leave it out of eval.tasks.")
        tasks.append(Task(name, items))
    return tasks


def _without_suffixes(path: str) -> str:
    """Return the path by which a task is named. A URL keeps only its file, since the rest may hold a secret."""
    name = Path(Path(path.partition("?")[0]).name if is_url(path) else path)
    return str((name.with_suffix("") if name.suffix.lower() in COMPRESSIONS else name).with_suffix(""))


def _parse_item(row: Row | Unusable, encoder: Any, seq_length: int) -> TaskItem:
    """Tokenize a record, or raise a `ValueError` that says what is wrong with it."""
    if isinstance(row, Unusable):
        raise ValueError(row.problem)
    context, choices, answer = (row.get(name) for name in _FIELDS)
    if not _is_text(context):
        raise ValueError('it needs a text as "context"')
    texts = parse_if_text(choices, '"choices"')
    is_cloze = texts is None
    if is_cloze:
        texts = [answer]
        answer = 0
    elif row.is_all_text and answer and answer.strip().isdecimal():
        answer = int(answer)
    if not isinstance(texts, list) or not all(map(_is_text, texts)) or (not is_cloze and len(texts) < 2):
        raise ValueError('it needs two or more texts as "choices", or for a cloze a text as "answer"')
    if type(answer) is not int or not 0 <= answer < len(texts):
        raise ValueError(f'"answer" must be the number of a choice, from 0 to {len(texts) - 1}')
    context_ids = encoder.encode(context.rstrip()).ids
    tokenized = []
    for text in texts:
        continuation = encoder.encode(f"{context} {text}").ids[len(context_ids) :]
        if not context_ids or not 0 < len(continuation) <= seq_length:
            raise ValueError(
                f"{text[:30]!r} has {len(continuation)} tokens, and must have from 1 to train.seq_length={seq_length}"
            )
        tokenized.append(TaskChoice(text, np.array(context_ids + continuation, np.int32), len(continuation)))
    return TaskItem(tokenized, answer)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip().encode())  # Encoding raises for half a character.
