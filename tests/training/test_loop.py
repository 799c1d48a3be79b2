import json
import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from shardwright.tools import batch
from shardwright.training.trainer import Trainer
from tests.data.test_order import windows_of
from tests.support import (
    FOUR_LAYERS,
    FOUR_MICRO_BATCHES,
    assert_identical,
    checkpoints,
    column,
    make_documents,
    rows,
    status,
    stored_tensors,
)


def test_the_run_folder_has_its_record(train):
    train("run", "eval.every=4", "checkpoint.every=4")
    assert status("run") == ("finished", 6)
    assert column("run", "step") == [1, 2, 3, 4, 5, 6]
    assert column("run", "tokens") == [128 * step for step in range(1, 7)]
    assert [row["step"] for row in rows("run") if "val_loss" in row] == [4, 6]
    assert all(row[key] > 0 for row in rows("run") for key in ("loss", "grad_norm", "lr", "tokens_per_s"))
    assert column("run")[0] == pytest.approx(math.log(300), abs=0.1)
    assert checkpoints("run") == ["step_00000004", "step_00000006"]
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["train"]["precision"], config["parallel"]["data"], config["optim"]["lr"]) == (
        "fp32",
        1,
        0.01,
    )
    assert "Finished at step 6" in Path("run/train.log").read_text()


def poison(steps, world):
    """At these steps, one element of one rank's gradient is infinite."""
    compute = Trainer.compute_gradients

    def poisoned(self, step, *inputs):
        weight = next(self.pipeline.stages[0].decoder.parameters())
        hook = weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor(0), math.inf))
        if step not in steps or world.rank != 3:
            hook.remove()
        result = compute(self, step, *inputs)
        hook.remove()
        return result

    Trainer.compute_gradients = poisoned


LAYOUT = ["parallel.pipeline=2", "parallel.data=2", "train.max_nonfinite_steps=2", FOUR_MICRO_BATCHES]


def test_a_nonfinite_step_is_skipped_on_all_ranks_and_counted(train, tamper):
    train("passed", *LAYOUT, "train.skip_steps=[2,4]")
    tamper(partial(poison, [2, 4]))
    train("run", *LAYOUT, "train.stop_at=3")
    train("run", *LAYOUT)
    assert column("run", "skipped") == [None, "nonfinite", None, "nonfinite", None, None]
    assert "Infinity" not in Path("run/metrics.jsonl").read_text()
    assert "2 non-finite step(s) skipped" in Path("run/train.log").read_text()
    assert_identical(stored_tensors("run", 6), stored_tensors("passed", 6))


def test_several_nonfinite_steps_in_a_row_stop_the_run(train, tamper):
    tamper(partial(poison, [3, 4]))
    error = train("run", *LAYOUT, "checkpoint.every=1", "checkpoint.keep=1", ok=False).err
    assert error.count("not finite in 2 steps in a row, up to step 4") == 1
    assert status("run") == ("failed", 4)
    assert "not finite" in json.loads(Path("run/status.json").read_text())["reason"]
    # Step 2 has given no finite step, so step 1 stays.
    assert checkpoints("run") == ["step_00000001", "step_00000002", "step_00000004_diverged"]


def test_skipped_steps_leave_the_other_batches_where_they_were(train):
    train("all", "optim.lr=0")
    train("run", "optim.lr=0", "train.skip_steps=[2,4-5]")
    assert column("run") == [None if step in (2, 4, 5) else loss for step, loss in enumerate(column("all"), 1)]
    assert column("run", "skipped") == [None, "skip_steps", None, "skip_steps", "skip_steps", None]


@pytest.mark.parametrize(
    "layout",
    [
        ["parallel.data=4"],
        ["parallel.pipeline=2", "parallel.virtual_pipeline=2", "parallel.tensor=2"],
        ["train.global_batch_size=1", "train.micro_batch_size=1"],
    ],
    ids=" ".join,
)
def test_the_validation_loss_is_the_same_on_any_layout(train, trained, layout):
    frozen = ["optim.lr=0", "train.steps=1", "model.init_method_std=0.3", FOUR_LAYERS, FOUR_MICRO_BATCHES]
    trained("one", *frozen)
    train("other", *frozen, *layout)
    assert column("other", "val_loss") == pytest.approx(column("one", "val_loss"), abs=1e-5)


def test_a_blend_reports_each_source(train, text):
    Path("more.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in make_documents(9, seed=1)))
    train("run", f"data.path=[{text},more.jsonl]", "data.weights=[0.3,0.1]", "parallel.data=2")
    last, log = rows("run")[-1], Path("run/train.log").read_text()
    assert last["val_loss/text.jsonl"] != last["val_loss/more.jsonl"]
    assert last["val_loss"] == pytest.approx(0.75 * last["val_loss/text.jsonl"] + 0.25 * last["val_loss/more.jsonl"])
    assert re.search(r"more.jsonl: \S+ tokens, 0\.\d\d epochs, 25.0% of samples", log)


def note_batches(world):
    step = Trainer.step

    def noted(self, number, batch, *rest):
        with Path(f"seen-{number}.jsonl").open("a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in windows_of(batch).reshape(-1, 17).tolist()))
        return step(self, number, batch, *rest)

    Trainer.step = noted


def test_the_batch_tool_prints_what_a_step_trained_on(train, tamper, call):
    tamper(note_batches)
    train("run", "parallel.data=2", FOUR_MICRO_BATCHES, "train.stop_at=2")
    train("run", "train.global_batch_size=4", "seed=5", "run.allow_changes=true", "train.skip_steps=[4]")
    documents = [document + "<|endoftext|>" for document in make_documents(60)]
    for step in (1, 2, 3, 6):
        samples = [json.loads(line) for line in call(batch.main, "run", "--step", step, "--json").out.splitlines()]
        seen = [json.loads(line) for line in Path(f"seen-{step}.jsonl").read_text().splitlines()]
        assert sorted(sample["tokens"] for sample in samples) == sorted(seen)
        for sample in samples:
            assert sample["text"].strip("\ufffd") in "".join(documents[n] for n in sample["documents"])
    assert "=== sample 20: text.jsonl, epoch 1, document" in call(batch.main, "run", "--step", 4).out
    assert "passed over" in call(batch.main, "run", "--step", 4).out
    assert "has steps 1 to 6" in call(batch.main, "run", "--step", 7).err
    assert "not a run folder" in call(batch.main, ".", "--step", 1).err


def test_the_batch_tool_prints_control_characters_as_text():
    assert batch.printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"
