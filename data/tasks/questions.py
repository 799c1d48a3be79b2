"""A task as plain text, whatever it came from, and the JSON in which a run folder and the cache keep it."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.files import parse_versioned

FORMAT = "shardwright tasks"
VERSION = 1


class Choice(NamedTuple):
    """A continuation whose log-probability is asked for. In some tasks the choices differ in their contexts."""

    context: str
    continuation: str
    length: int  # `acc_norm` divides by this number of characters.


class Question(NamedTuple):
    choices: list[Choice]  # A cloze has only one.
    answers: list[int]  # These are the numbers of the right choices. There is usually one.
    # A corpus that has one of these texts gives the question away. The last is the question without its answer.
    passages: list[str]


class Subtask(NamedTuple):
    name: str
    metrics: list[str]
    questions: list[Question]


@dataclass(frozen=True)
class QuestionSet:
    """The questions of one task. A group, such as MMLU, is one task with several subtasks."""

    name: str
    subtasks: list[Subtask]
    # This has the metrics to report. Each is a mean over the subtasks, which are weighted by their sizes if it is true.
    is_weighted: dict[str, bool]

    @classmethod
    def single(cls, subtask: Subtask) -> "QuestionSet":
        """Make a task that is no group."""
        return cls(subtask.name, [subtask], dict.fromkeys(subtask.metrics, True))

    @property
    def questions(self) -> list[Question]:
        return [question for subtask in self.subtasks for question in subtask.questions]


def to_json(question_sets: list[QuestionSet]) -> bytes:
    tasks = [[task.name, task.subtasks, task.is_weighted] for task in question_sets]
    return json.dumps({"format": FORMAT, "version": VERSION, "tasks": tasks}).encode()


def from_json(content: bytes, where: object) -> list[QuestionSet]:
    def subtask_of(name: str, metrics: list[str], questions: list[list[list]]) -> Subtask:
        parsed = [
            Question([Choice(*choice) for choice in choices], answers, passages)
            for choices, answers, passages in questions
        ]
        return Subtask(name, metrics, parsed)

    return [
        QuestionSet(name, [subtask_of(*subtask) for subtask in subtasks], is_weighted)
        for name, subtasks, is_weighted in parse_versioned(content, where, FORMAT, VERSION)["tasks"]
    ]
