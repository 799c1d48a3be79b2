"""`eval.tasks`. test_harness.py compares the scores with lm-evaluation-harness's."""

import csv
import gzip
import json
import math
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from shardwright.convert.source import open_model
from shardwright.data.tasks.find import find_tasks
from shardwright.tools import evaluate, report
from tests.convert.families import our_logits
from tests.support import ANY_LENGTH, FOUR_LAYERS, FOUR_MICRO_BATCHES, make_documents, rows
from tests.training.tasks import TRAINED, read_lines, write_tasks


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ("tensor=2 sequence=true context=2", []),
        ("pipeline=2 virtual_pipeline=2 data=2 shard=full", [FOUR_LAYERS, FOUR_MICRO_BATCHES]),
    ],
    ids=["tensor", "pipeline"],
)
def test_on_any_layout_the_scores_are_those_of_each_item_alone(layout, sizes, train, call):
    write_tasks()
    Path("quiz.jsonl").write_bytes(b"\xef\xbb\xbf" + Path("quiz.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n"))
    train("run", *TRAINED, *sizes, "train.steps=2", *(f"parallel.{each}" for each in layout.split()))
    write_tasks()
    encode, nats, size = open_model("run").tokenizer.encode_prompt, 0, 0
    found = read_lines("run/task_results/quiz.jsonl")
    for item, result in zip(read_lines("quiz.jsonl"), found, strict=True):
        wanted = []
        for choice in item["choices"]:
            whole = encode(f"{item['context']} {choice}")
            own, tokens = len(whole) - len(encode(item["context"].rstrip())), torch.tensor([whole[-17:]])
            scores = our_logits("run", tokens[:, :-1]).log_softmax(2).gather(2, tokens[:, 1:, None])
            wanted.append(scores[0, -own:].sum().item())
        assert result["log_probabilities"] == pytest.approx(wanted, rel=1e-5)
        assert result["acc"] == (max(wanted) == wanted[item["answer"]])
        nats, size = nats - wanted[item["answer"]], size + 1 + len(item["choices"][item["answer"]].encode())
    row = rows("run")[-1]
    assert row["bits_per_byte/quiz"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    assert row["acc/quiz"] == pytest.approx(sum(result["acc"] for result in found) / 13)
    assert row["acc_stderr/quiz"] == pytest.approx(math.sqrt(row["acc/quiz"] * (1 - row["acc/quiz"]) / 12))
    assert {"acc_norm/quiz", "acc/cloze", "val_loss"} < row.keys()
    assert call(report.main, "run").code == 0
    assert "Accuracy <small>quiz" in Path("report.html").read_text()


@pytest.mark.parametrize("name", ["quiz", "cloze"])
def test_a_task_is_the_same_in_every_format_of_records(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tasks()
    items = read_lines(f"{name}.jsonl")
    Path(f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(items, indent=1).encode()))
    parquet.write_table(pa.Table.from_pylist(items), f"{name}.parquet")
    with Path(f"{name}.csv").open("w", newline="") as file:
        cells = [[item["context"], json.dumps(item.get("choices")), item["answer"]] for item in items]
        csv.writer(file).writerows([["Context", "Choices", "Answer"], *cells])

    def read(suffix):
        (task,) = find_tasks([name + suffix], tmp_path, print).question_sets
        return task

    assert len(read(".jsonl").questions) == len(items)
    assert read(".jsonl") == read(".json.gz") == read(".parquet") == read(".csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"context": "a", "choices": ["b", "c"], "answer": 2}', "from 0 to 1"),
        ('{"context": "a", "choices": ["b", "c"], "answer": "b"}', "the number of a choice"),
        ('{"context": "a", "answer": "b"}', "mixes multiple-choice and cloze"),
        ('{"question": "a", "answer": "b"}', 'a text as "context"'),
        ('{"context": "a", "choices": ["1", "2"], "answer": "1"}', "which is also a choice"),
        ("{", "Expecting"),
    ],
)
def test_a_bad_item_is_named_before_the_first_step(line, message, train):
    write_tasks()
    Path("quiz.jsonl").write_text(Path("quiz.jsonl").read_text() + "\n" + line)
    error = train("run", *TRAINED, ok=False).err
    assert "quiz.jsonl, line 15" in error
    assert message in error
    assert not Path("run").exists()


def test_an_answer_that_no_sequence_holds_is_refused(planned):
    Path("quiz.jsonl").write_text(json.dumps({"context": "a", "choices": ["b", "q " * 17], "answer": "0"}))
    assert "in item 1 of the task quiz, 'q q" in planned("run", "eval.tasks=quiz.jsonl")


def test_items_of_many_lengths_score_alike_in_a_staged_run_and_in_evaluate(train, call):
    """The run pads to three lengths, and resumes in its second stage on another layout."""
    contexts = [" ".join(make_documents(count)) for count in (1, 9, 2, 1, 5, 3)]
    items = [{"context": context, "choices": ["the token", "of"], "answer": 1} for context in contexts]
    Path("long.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    settings = ["eval.tasks=long.jsonl", "train.seq_length=384", "stages=[{steps:1},{steps:2}]", "data.val_fraction=0"]
    train("run", *settings, "train.stop_at=2", settings=ANY_LENGTH)
    out = train("run", *settings, "parallel.pipeline=2", settings=ANY_LENGTH).out
    assert "items of long exceed 384 tokens" in out
    result = call(evaluate.main, "run", "--tasks", "long.jsonl", "--results", "results", "--json")
    for ours, theirs in zip(read_lines("results/long.jsonl"), read_lines("run/task_results/long.jsonl"), strict=True):
        assert ours["log_probabilities"] == pytest.approx(theirs["log_probabilities"], rel=1e-5)
    metrics = {f"{key}/long": value for key, value in json.loads(result.out)["long"].items()}
    assert metrics == pytest.approx({key: value for key, value in rows("run")[-1].items() if "/long" in key}, rel=1e-4)
