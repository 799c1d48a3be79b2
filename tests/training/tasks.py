"""Two small tasks in the words of the tests' corpus. Some contexts are longer than a sequence, or end in a space."""

import json
import random
from pathlib import Path

from tests.support import make_documents

TRAINED = ["eval.tasks=[quiz.jsonl,cloze.jsonl]", "train.steps=20", "data.val_tokens=100"]


def write_tasks():
    draw, words = random.Random(0), " ".join(make_documents(40)).split()
    contexts = [" ".join(draw.sample(words, 1 + number % 23)) + " " * (number % 7 == 0) for number in range(61)]
    quiz = [
        {"context": context, "choices": draw.sample(sorted({*words}), 3), "answer": len(context) % 3}
        for context in contexts[:13]
    ]
    cloze = [{"context": context, "answer": draw.choice(words)} for context in contexts]
    for name, items in {"quiz": quiz, "cloze": cloze}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
