"""A task's items in local files: in our own shape, or as HellaSwag, ARC, MMLU or LAMBADA is published."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardwright.data.inputs import find_files
from shardwright.data.records import Row, Unusable, parse_if_text
from shardwright.data.rows import read_rows
from shardwright.data.tasks.harness import load_rows
from shardwright.data.tasks.questions import Choice, Question, Subtask
from shardwright.errors import UserError

_FIELDS = (
    *("context", "choices", "answer", "question", "subject", "answerKey", "text"),
    *("activity_label", "ctx", "ctx_a", "ctx_b", "endings", "label"),
)
_FEWSHOT_SEED = 1234  # With this seed, the harness draws the same examples.


class _OwnItem(NamedTuple):
    context: str
    choices: list[str]  # A cloze has only its answer here.
    answer: int


class _PublishedShape(NamedTuple):
    """A benchmark's fields, which one of the harness's definitions reads."""

    marker: str  # A row that has this field, and none of an earlier shape, has this shape.
    definition: str
    read: Callable[[Row], dict[str, Any]]
    changes: Mapping[str, Any] = {}


def read_task_file(name: str, path: str, shots: int) -> Subtask:
    """Read the items at `path`. Each gets `shots` of the others as its few-shot examples."""
    located_rows = []
    for file in find_files([path]):
        for row in read_rows(file, _FIELDS):
            place = f"{file.location}, {row.place}"
            if isinstance(row, Unusable):
                raise UserError(f"{place}, is not a valid task item: {row.problem}.")
            located_rows.append((place, row))
    if not located_rows:
        raise UserError(f"{path} has no items. Give it a JSON object on each line, or leave it out of the tasks.")
    if shots >= len(located_rows):
        raise UserError(f"{path} has {len(located_rows)} item(s), which is too few for {shots} few-shot examples each.")

    _, first_row = located_rows[0]
    shape = next((shape for shape in _PUBLISHED_SHAPES if first_row.get(shape.marker) is not None), None)
    if shape is None or first_row.get("context") is not None:
        return _own_subtask(name, located_rows, shots)
    rows = []
    for place, row in located_rows:
        with _naming(place):
            rows.append(shape.read(row))
    return _published_subtask(name, shape, rows, shots)


def _published_subtask(name: str, shape: _PublishedShape, rows: list[dict[str, Any]], shots: int) -> Subtask:
    """Have the harness write the prompts. An item's few-shot examples are of its own subject, as in MMLU."""
    numbers_by_subject: dict[str | None, list[int]] = defaultdict(list)
    for number, row in enumerate(rows):
        numbers_by_subject[row.get("subject") if shots else None].append(number)
    questions: dict[int, Question] = {}
    for subject, numbers in numbers_by_subject.items():
        if shots >= len(numbers):
            raise UserError(
                f"{name} has {len(numbers)} item(s) about {subject}, too few for {shots} few-shot examples."
            )
        subtask = load_rows(name, shape.definition, [rows[number] for number in numbers], shape.changes, shots)
        questions.update(zip(numbers, subtask.questions, strict=True))
    return subtask._replace(questions=[questions[number] for number in range(len(rows))])


@contextmanager
def _naming(place: str) -> Iterator[None]:
    """Turn a `ValueError` about an item into a message that says where the item is."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{place}, is not a valid task item: {error}.") from None


def _own_subtask(name: str, located_rows: list[tuple[str, Row]], shots: int) -> Subtask:
    items: list[_OwnItem] = []
    for place, row in located_rows:
        with _naming(place):
            items.append(_own_item(row))
            if (len(items[0].choices) > 1) != (len(items[-1].choices) > 1):
                raise ValueError("it mixes multiple-choice and cloze items; give each kind a file")

    def solved(item: _OwnItem) -> str:
        return f"{item.context} {item.choices[item.answer]}"

    draw = random.Random(_FEWSHOT_SEED)
    questions = []
    for item in items:
        examples = [example for example in draw.sample(items, shots + 1) if example != item][:shots]
        context = "\n\n".join([*map(solved, examples), item.context])
        choices = [Choice(context, f" {text}", len(text)) for text in item.choices]
        questions.append(Question(choices, [item.answer], [solved(item), item.context]))
    return Subtask(name, ["acc", "acc_norm"] if len(items[0].choices) > 1 else ["acc"], questions)


def _own_item(row: Row) -> _OwnItem:
    context = _text(row, "context")
    if parse_if_text(row.get("choices"), '"choices"') is None:
        if not _is_text(row.get("answer")):
            raise ValueError('it needs two or more texts as "choices", or for a cloze a text as "answer"')
        return _OwnItem(context, [row.get("answer")], 0)
    choices = _texts(row.get("choices"), "choices")
    return _OwnItem(context, choices, _number(row, "answer", choices))


def _hellaswag(row: Row) -> dict[str, Any]:
    endings = _texts(row.get("endings"), "endings")
    if row.get("ctx_a") is not None:
        sentences, fragment = _text(row, "ctx_a"), str(row.get("ctx_b") or "")
    elif parts := re.fullmatch(r"(.*\.) ([a-z][^.\[\]]*)", _text(row, "ctx"), re.DOTALL):
        sentences, fragment = parts.groups()
    else:
        sentences, fragment = row.get("ctx"), ""
    return {
        "activity_label": _text(row, "activity_label"),
        "ctx": f"{sentences} {fragment}",
        "ctx_a": sentences,
        "ctx_b": fragment,  # The harness capitalizes this beginning of a sentence.
        "endings": endings,
        "label": str(_number(row, "label", endings)),
    }


def _arc(row: Row) -> dict[str, Any]:
    choices = parse_if_text(row.get("choices"), '"choices"')
    if not isinstance(choices, dict) or not isinstance(choices.get("label"), list):
        raise ValueError('"choices" must be an object with the lists "text" and "label"')
    texts = _texts(choices.get("text"), "choices.text")
    labels = [str(label) for label in choices["label"]]
    key = str(row.get("answerKey")).strip()
    if len(labels) != len(texts) or key not in labels:
        raise ValueError('each choice needs a label, and "answerKey" must be one of them')
    return {"question": _text(row, "question"), "choices": {"text": texts, "label": labels}, "answerKey": key}


def _mmlu(row: Row) -> dict[str, Any]:
    choices = _texts(row.get("choices"), "choices")
    if len(choices) != 4:
        raise ValueError('with "question" it is read as MMLU, and needs four choices; else name that field "context"')
    return {
        "question": _text(row, "question"),
        "subject": _text(row, "subject").replace("_", " "),
        "choices": choices,
        "answer": _number(row, "answer", choices),
    }


def _lambada(row: Row) -> dict[str, Any]:
    context, _, word = _text(row, "text").rpartition(" ")
    if not (context.strip() and word.strip()):
        raise ValueError('with only "text" it is read as LAMBADA, and must end with a space and the word to predict')
    return {"text": row.get("text")}


_MMLU_DESCRIPTION = "The following are multiple choice questions (with answers) about {{subject}}.\n\n"
_PUBLISHED_SHAPES = (
    _PublishedShape("endings", "hellaswag/hellaswag.yaml", _hellaswag),
    _PublishedShape("answerKey", "arc/arc_easy.yaml", _arc),
    _PublishedShape("subject", "mmlu/default/mmlu_anatomy.yaml", _mmlu, {"description": _MMLU_DESCRIPTION}),
    _PublishedShape("text", "lambada/lambada_openai.yaml", _lambada),
)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip().encode())  # Encoding raises for half a character.


def _text(row: Row, field: str) -> str:
    if not _is_text(row.get(field)):
        raise ValueError(f'it needs a text as "{field}"')
    return row.get(field)


def _texts(value: Any, field: str) -> list[str]:
    texts = parse_if_text(value, f'"{field}"')
    if not isinstance(texts, list) or len(texts) < 2 or not all(map(_is_text, texts)):
        raise ValueError(f'it needs two or more texts as "{field}"')
    return texts


def _number(row: Row, field: str, choices: list[str]) -> int:
    """Read the number of the right choice, which a dataset may give as text."""
    value = row.get(field)
    if isinstance(value, str) and value.strip().isdecimal():
        if not row.is_all_text and value in choices and choices.index(value) != int(value):
            raise ValueError(f'"{field}" is the text "{value}", which is also a choice; give it as a number, from 0')
        value = int(value)
    if isinstance(value, float) and value.is_integer():  # pandas writes a column with a gap in this way.
        value = int(value)
    if type(value) is not int or not 0 <= value < len(choices):
        raise ValueError(f'"{field}" must be the number of a choice, from 0 to {len(choices) - 1}')
    return value
