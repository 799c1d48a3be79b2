"""`eval.tasks`. tests/convert/test_runtimes.py compares the scores with lm-evaluation-harness's."""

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
from shardwright.data.tasks import read_tasks
from shardwright.data.tokenizer import load_tokenizer
from shardwright.tools import report
from tests.convert.families import our_logits
from tests.support import FOUR_LAYERS, FOUR_MICRO_BATCHES, rows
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
    assert {"acc_norm/quiz", "acc/cloze", "val_loss"} < row.keys()
    assert call(report.main, "run").code == 0
    assert "Accuracy <small>quiz" in Path("report.html").read_text()


@pytest.mark.parametrize("name", ["quiz", "cloze"])
def test_a_task_is_the_same_in_every_format_of_records(name, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tasks()
    items = read_lines(f"{name}.jsonl")
    Path(f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(items, indent=1).encode()))
    parquet.write_table(pa.Table.from_pylist(items), f"{name}.parquet")
    with Path(f"{name}.csv").open("w", newline="") as file:
        cells = [[item["context"], json.dumps(item.get("choices")), item["answer"]] for item in items]
        csv.writer(file).writerows([["Context", "Choices", "Answer"], *cells])

    def read(suffix):
        (task,) = read_tasks([name + suffix], load_tokenizer(str(tokenizer)), 16)
        choices = [(choice.text, choice.tokens.tolist(), choice.own) for choice in task.choices]
        return task.name, choices, [item.answer for item in task.items]

    assert len(read(".jsonl")[2]) == len(items)
    assert read(".jsonl") == read(".json.gz") == read(".parquet") == read(".csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"context": "a", "choices": ["b", "c"], "answer": 2}', "from 0 to 1"),
        ('{"context": "a", "choices": ["b", "c"], "answer": "b"}', "the number of a choice"),
        ('{"context": "a", "answer": "b"}', "mixes multiple-choice and cloze"),
        ('{"question": "a", "answer": "b"}', 'a text as "context"'),
        ('{"context": "a", "choices": ["b", "' + "q " * 17 + '"], "answer": 0}', "train.seq_length=16"),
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
