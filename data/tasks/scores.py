"""A tokenized task: its samples, and the metrics that follow from their scores. Nothing here imports torch.

Texts are joined, tokenized and cut as lm-evaluation-harness does, so that its scores are the same.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardwright.data.batch import IGNORED, Batch
from shardwright.data.tasks.questions import Question, QuestionSet
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.files import write_whole
from shardwright.store.url_path import AnyPath

STDERR = "_stderr"  # A metric's name with this suffix is that of its standard error.

Result = dict[str, Any]  # This has an item's log-probabilities and its accuracies.


class TaskChoice(NamedTuple):
    """One continuation of an item's context."""

    tokens: np.ndarray  # The context's tokens come first, and the continuation's follow.
    own: int  # This many of the tokens are the continuation's.
    characters: int  # `acc_norm` divides by this.
    size: int  # The continuation has this many bytes.


class TaskItem(NamedTuple):
    """One question of a task."""

    choices: list[TaskChoice]  # A cloze has only one.
    answers: list[int]
    subtask: str


class _Estimate(NamedTuple):
    value: float
    stderr: float  # This is NaN for a single item.
    items: int


@dataclass(frozen=True)
class Task:
    """An evaluation task, with its items tokenized."""

    name: str
    items: list[TaskItem]
    subtask_metrics: Mapping[str, Sequence[str]]
    is_weighted: Mapping[str, bool]  # This is as in `QuestionSet`.

    @property
    def choices(self) -> list[TaskChoice]:
        return [choice for item in self.items for choice in item.choices]

    def results(self, scores: np.ndarray) -> list[Result]:
        """Return the result of each item.

        `scores` is `[choices, 2]`: a choice's log-probability, and how many of its tokens were not the likeliest.
        """
        results = []
        item_ends = np.cumsum([len(item.choices) for item in self.items])
        for item, item_scores in zip(self.items, np.split(scores, item_ends[:-1]), strict=True):
            log_probabilities, missed_tokens = item_scores.T
            result: Result = {"subtask": item.subtask} if len(self.subtask_metrics) > 1 else {}
            result["log_probabilities"] = log_probabilities.tolist()
            if len(item.choices) == 1:
                result["acc"] = int(missed_tokens[0] == 0)
            else:
                per_character = log_probabilities / [choice.characters for choice in item.choices]
                result["acc"] = int(log_probabilities.argmax() in item.answers)
                result["acc_norm"] = int(per_character.argmax() in item.answers)
            results.append(result)
        return results

    def metrics(self, results: Sequence[Result]) -> dict[str, float]:
        """Return the task's own metrics and the bits per byte of its right answers, each with its standard error."""
        by_subtask: dict[str, list[Result]] = {}
        for item, result in zip(self.items, results, strict=True):
            by_subtask.setdefault(item.subtask, []).append(result)
        estimates = {}
        for metric, is_weighted in self.is_weighted.items():
            parts = [
                _estimate(metric, part) for name, part in by_subtask.items() if metric in self.subtask_metrics[name]
            ]
            if parts:
                estimates[metric] = _averaged(parts, is_weighted)
        estimates["bits_per_byte"] = self._bits_per_byte(results)

        metrics = {}
        for metric, estimate in estimates.items():
            metrics[metric] = estimate.value
            if math.isfinite(estimate.stderr):
                metrics[metric + STDERR] = estimate.stderr
        return metrics

    def _bits_per_byte(self, results: Sequence[Result]) -> _Estimate:
        """Estimate a ratio of two sums. Its standard error is that of the items' residuals, by the delta method."""
        pairs = [
            (-result["log_probabilities"][answer] / math.log(2), item.choices[answer].size)
            for item, result in zip(self.items, results, strict=True)
            for answer in item.answers[:1]
        ]
        bits, sizes = np.array(pairs).T
        ratio = float(bits.sum() / sizes.sum())
        return _mean((bits - ratio * sizes) / sizes.mean())._replace(value=ratio)


def _mean(values: Any) -> _Estimate:
    count = len(values)
    stderr = float(np.std(values, ddof=1)) / math.sqrt(count) if count > 1 else math.nan
    return _Estimate(float(np.mean(values)), stderr, count)


def _estimate(metric: str, results: Sequence[Result]) -> _Estimate:
    if metric != "perplexity":
        return _mean([result.get(metric, result["acc"]) for result in results])
    nats = _mean([-result["log_probabilities"][0] for result in results])
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(nats.value))
    return _Estimate(perplexity, perplexity * nats.stderr, nats.items)


def _averaged(parts: Sequence[_Estimate], is_weighted: bool) -> _Estimate:
    """Average the subtasks of a group. If they are weighted by size, their variances are pooled, as in the harness."""
    if len(parts) == 1:
        return parts[0]
    values, stderrs, sizes = np.array(parts).T
    total = int(sizes.sum())
    if not is_weighted:
        return _Estimate(float(values.mean()), float(np.linalg.norm(stderrs)) / len(parts), total)
    variance = ((sizes - 1) * sizes * stderrs**2).sum() / max(total - len(parts), 1)
    return _Estimate(float(values @ sizes) / total, math.sqrt(variance / total), total)


def describe_metrics(metrics: Mapping[str, float]) -> str:
    """Spell a task's metrics as in `acc 0.2500 ± 0.0125, bits_per_byte 1.2000 ± 0.0100`."""
    texts = []
    for metric, value in metrics.items():
        if not metric.endswith(STDERR):
            stderr = metrics.get(metric + STDERR)
            form = ".4f" if abs(value) < 1e6 else ".3e"
            texts.append(f"{metric} {value:{form}}" + ("" if stderr is None else f" ± {stderr:{form}}"))
    return ", ".join(texts)


def write_results(folder: AnyPath, name: str, results: Sequence[Result]) -> None:
    """Write a JSON line for each item of the task `name`."""
    lines = "".join(json.dumps(result) + "\n" for result in results)
    write_whole(folder / f"{name.replace('/', '_')}.jsonl", lines)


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


def tokenize_task(questions: QuestionSet, tokenizer: Tokenizer, seq_length: int, say: Callable[[str], None]) -> Task:
    """Tokenize a task for sequences of `seq_length`, and say how many of its items are longer."""
    encoder = tokenizer.with_start(tokenizer.start_ids).prompt_encoder()
    items = []
    for subtask in questions.subtasks:
        for number, question in enumerate(subtask.questions, 1):
            choices = _tokenize_choices(question, encoder, tokenizer)
            for choice, text in zip(choices, question.choices, strict=True):
                if not 0 < choice.own <= seq_length:
                    raise UserError(
                        f"in item {number} of the task {subtask.name}, {text.continuation.strip()[:30]!r} has "
                        f"{choice.own} tokens, and must have from 1 to the sequence length of {seq_length}."
                    )
            items.append(TaskItem(choices, question.answers, subtask.name))
    if not any(item.answers for item in items):
        raise UserError(f"no item of the task {questions.name} has a right answer. A test split may have none.")
    if cut := sum(max(len(choice.tokens) for choice in item.choices) > seq_length + 1 for item in items):
        share = f"{cut:,} of the {len(items):,} items of {questions.name}"
        say(f"Note    {share} exceed {seq_length:,} tokens, and lose their start")
    return Task(
        questions.name, items, {subtask.name: subtask.metrics for subtask in questions.subtasks}, questions.is_weighted
    )


def _tokenize_choices(question: Question, encoder: Any, tokenizer: Tokenizer) -> list[TaskChoice]:
    """Tokenize each choice together with its context. Space at the end of a context belongs to the continuation."""
    contexts = list({choice.context.rstrip(): None for choice in question.choices})
    texts = [choice.context + choice.continuation for choice in question.choices]
    encodings = (encoding.ids for encoding in encoder.encode_batch_fast([*contexts, *texts]))
    ids_by_context = dict(zip(contexts, islice(encodings, len(contexts)), strict=True))
    tokenized = []
    for choice, ids in zip(question.choices, encodings, strict=True):
        context_ids = ids_by_context[choice.context.rstrip()]
        own_ids = ids[len(context_ids) :]
        tokens = np.array([*(context_ids or [tokenizer.end_id]), *own_ids], np.int32)
        tokenized.append(TaskChoice(tokens, len(own_ids), choice.length, len(choice.continuation.encode())))
    return tokenized
