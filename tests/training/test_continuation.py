"""Forks and longer runs: the data, the rate and the finished model. And runs that diverge at their very end."""

import json
import math
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from shardwright.launch import command, run
from shardwright.launch.machine import fit_to_machine
from shardwright.launch.run import plan_start
from shardwright.parallel.layers import replicated
from shardwright.stored.metrics import read_metrics
from shardwright.tools import batch
from shardwright.training.trainer import Trainer
from tests.data.support import json_lines
from tests.support import assert_identical, checkpoints, column, make_documents, status, stored_tensors
from tests.training.test_loop import LAYOUT, poison

WSD = ["optim.schedule=wsd", "model.num_layers=1"]


def samples(call, folder, steps):
    lines = (line for step in steps for line in call(batch.main, folder, f"--step={step}", "--json").out.splitlines())
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("change", ["data.weights=[1,4]", "data.path=[c.jsonl,b.jsonl,a.jsonl]", "train.seq_length=32"])
def test_a_fork_repeats_no_text_and_resumes_as_one_run(train, call, change):
    for name in "abc":  # a number stands once, so a sample's text tells where it lies
        numbers = [" ".join(f"{name}{n}" for n in range(first, first + 40)) for first in range(0, 800, 40)]
        Path(f"{name}.jsonl").write_text(json_lines(numbers))
    common = "data.path=[a.jsonl,b.jsonl]", "model.num_layers=1"
    train("first", *common, "train.steps=12")
    fork = *common, "resume_from=first", "train.steps=20", change
    train("fork", *fork)
    read = samples(call, "first", range(1, 13)) + samples(call, "fork", range(13, 21))
    words = Counter(word for sample in read for word in sample["text"].replace("<|endoftext|>", " ").split()[1:-1])
    assert len(words) > 400
    assert max(words.values()) == 1
    train("paused", *fork, "train.stop_at=15")
    train("paused", *fork, "parallel.data=2")
    assert column("paused") == pytest.approx(column("fork"), rel=1e-5)


def test_a_fork_never_validates_on_what_was_for_training(train, text):
    train("first", "train.steps=2")
    error = train("fork", "resume_from=first", "data.val_fraction=0.3", ok=False).err
    assert "that this run has had for training" in error
    Path("val.jsonl").write_text(json_lines(make_documents(5, seed=1)))
    assert "is new to this run" not in train("fork", "resume_from=first", "data.val_path=val.jsonl").out


def test_a_finished_run_that_is_extended_keeps_its_model_and_warms_up_again(train):
    train("run", *WSD, "train.steps=10", "checkpoint.every=2", "checkpoint.keep=1")
    longer = *WSD, "train.steps=22", "checkpoint.every=2", "checkpoint.keep=1"
    out = train("run", *longer, "run.allow_changes=true", "train.stop_at=12").out
    assert "Rate    warms up again from 0.001 to 0.01 over steps 11 to 14, stays at 0.01 until step 18, decays" in out
    train("run", *longer)
    assert column("run", "lr")[9:14] == pytest.approx([0.001, 0.00325, 0.0055, 0.00775, 0.01])
    assert checkpoints("run") == ["step_00000010", "step_00000022"]


def test_a_fork_anneals_from_its_first_step_to_its_last(train):
    train("run", *WSD, "train.steps=100", "train.stop_at=18")
    out = train("fork", *WSD, "resume_from=run", "train.steps=21").out
    assert "Rate    decays linearly from 0.01 at step 18 to 0.001 at 21" in out
    assert column("fork", "lr") == pytest.approx([0.007, 0.004, 0.001])
    train("steps", *WSD, "resume_from=run", "train.steps=22", "optim.decay_steps=2")
    assert column("steps", "lr") == pytest.approx([0.01, 0.01, 0.0055, 0.001])


@pytest.mark.parametrize("more", [[], ["data.val_fraction=0"], ["checkpoint.background=false"]])
def test_a_run_that_diverges_at_its_end_fails_and_keeps_its_checkpoint(train, more):
    wild = "train.steps=4", "optim.lr=1e8", "optim.schedule=constant", "checkpoint.every=1", "checkpoint.keep=1"
    result = train("run", *wild, *more, ok=False)
    assert "has diverged" in result.err
    assert "Export" not in result.out
    assert (status("run"), checkpoints("run")) == (("failed", 4), ["step_00000001", "step_00000004_diverged"])


def test_one_bad_update_at_the_end_fails_the_run_and_the_error_names_the_good_checkpoint(train):
    settings = "optim.schedule=constant", "checkpoint.keep=1", "train.steps=5"
    train("run", *settings, "train.stop_at=4")
    error = train("run", *settings, "optim.lr=1e8", "run.allow_changes=true", ok=False).err
    assert "resume_from=run/checkpoints/step_00000004" in error
    assert checkpoints("run") == ["step_00000004", "step_00000005_diverged"]


def test_one_bad_batch_at_the_end_costs_nothing(train, tamper):
    tamper(partial(poison, [6]))
    assert "1 non-finite step(s) skipped" in train("run", *LAYOUT).out
    assert (status("run"), checkpoints("run")) == (("finished", 6), ["step_00000006"])


@pytest.mark.parametrize("stops", [[], [40]], ids=["at once", "resumed just before"])
def test_a_run_that_ends_on_a_hard_batch_finishes(train, planned, text, tokenizer, stops):
    Path("easy.jsonl").write_text(json_lines([f"{n} " + "the shard " * 200 for n in range(20)]))
    settings = [f"data.path=[easy.jsonl,{text}]", f"data.tokenizer={tokenizer}", "data.weights=[79,1]"]
    settings += ["train.global_batch_size=1", "train.micro_batch_size=1", "optim=constant", "optim.lr=0.03"]
    settings += ["train.steps=41", "model.num_layers=1", "data.val_tokens=300"]
    assert [planned("run", *settings).blend.place(sample).source for sample in (38, 39, 40)] == [0, 0, 1]
    for step in stops:
        train("run", *settings, f"train.stop_at={step}")
    train("run", *settings)
    assert column("run")[-2] < 1 < math.log(300) < column("run")[-1]
    assert (status("run"), checkpoints("run")[-1]) == (("finished", 41), "step_00000041")


def test_weights_that_are_judged_bad_are_kept_and_no_run_goes_on_from_them(train, planned):
    wild = "train.steps=3", "optim.lr=1e8", "optim=constant", "checkpoint.every=1"
    for layout in ("parallel.data=1", "parallel.tensor=2"):
        assert "are in run/checkpoints/step_00000003_diverged" in train("run", *wild, layout, ok=False).err
    assert planned("run", *wild).counters.step == 1
    assert planned("next", "init_from=run/checkpoints/step_00000003_diverged").checkpoint.counters.step == 3


def forget_all_in_step_40(world):
    step = Trainer.step

    def forgetting(self, number, *arguments):
        result = step(self, number, *arguments)
        for piece in self.optimizer.pieces("weight") if number >= 40 else ():
            piece.values.zero_()
        return result

    Trainer.step = forgetting


def test_a_run_that_falls_back_to_guessing_keeps_the_checkpoint_before_that(train, tamper):
    tamper(forget_all_in_step_40)
    error = train(
        "run", "model.num_layers=1", "train.steps=50", "checkpoint.every=3", "checkpoint.keep=1", ok=False
    ).err
    assert "resume_from=run/checkpoints/step_00000039" in error
    assert checkpoints("run") == ["step_00000039", "step_00000048", "step_00000050_diverged"]


@pytest.mark.parametrize("new", ["a", "z"])
def test_a_source_that_has_grown_is_not_validated_on_its_training_text(train, new):
    def write(path, seed):
        Path(path).write_text(json_lines(make_documents(20, seed=seed)))

    Path("web").mkdir()
    write("web/m.jsonl", 1)
    train("first", "data.path=web", "train.steps=2")
    write(f"web/{new}.jsonl", 2)
    assert "another source of data.path" in train("fork", "data.path=web", "resume_from=first", ok=False).err
    out = train("fork", f"data.path=[web/m.jsonl,web/{new}.jsonl]", "resume_from=first").out
    assert out.count("is new to this run") == 1
    write("val.jsonl", 3)
    assert "so it repeats text" in train("other", "data.path=web", "resume_from=first", "data.val_path=val.jsonl").out


def test_a_fork_that_asks_for_the_rate_that_it_has_keeps_it(train):
    train("run", *WSD, "train.steps=10")
    train("fork", *WSD, "resume_from=run", "optim.schedule=constant", "optim.lr=0.001", "train.steps=13")
    assert column("fork", "lr") == pytest.approx([0.001] * 3)


def wreck_the_weights_in_step_3(world):
    step = Trainer.step

    def wrecking(self, number, *arguments):
        result = step(self, number, *arguments)
        if number == 3:
            self.optimizer.pieces("weight")[-1].values.fill_(torch.nan)
        return result

    Trainer.step = wrecking


@pytest.mark.parametrize("steps", [3, 20])
def test_weights_that_nothing_has_run_push_out_no_checkpoint(train, tamper, steps):
    tamper(wreck_the_weights_in_step_3)
    train("run", f"train.steps={steps}", "checkpoint.every=1", "checkpoint.keep=1", ok=False)
    assert "step_00000002" in checkpoints("run")
    assert "step_00000001" not in checkpoints("run")


def test_a_run_from_weights_is_validated_before_its_first_step(train, trained):
    trained("base")
    for attempt in range(2):  # the first start leaves no checkpoint
        train("run", "init_from=base", "train.steps=2")
        rows = read_metrics(Path("run"))
        Path("run/checkpoints").rename(f"moved{attempt}")
        Path("run/status.json").write_text(Path("run/status.json").read_text().replace('"step_00000002"', "null"))
    assert [row["step"] for row in rows] == [0, 1, 2]
    assert rows[0]["val_loss"] == pytest.approx(column("base", "val_loss")[-1], rel=1e-6)


def test_the_same_command_resumes_on_a_gpu_with_that_devices_precision(train, trained, monkeypatch):
    trained("run", "train.stop_at=2")
    starts = []
    monkeypatch.setattr(command, "resolve_config", lambda config, _: fit_to_machine(config, 1, None))
    monkeypatch.setattr(command, "launch", lambda config: starts.append(plan_start(config, print)))
    train("run")
    assert starts[0].changes == ["train.precision was fp32 and is now bf16, which is this device's default"]
    assert "train.precision was fp32 and is now fp16" in train("run", "train.precision=fp16", ok=False).err
    monkeypatch.setattr(command, "resolve_config", run.resolve_config)
    assert "train.precision was fp32 and is now bf16" in train("run", "train.precision=bf16", ok=False).err
    assert "would have no GPU" in train("run", "run.device=gpu", ok=False).err


def add_a_parameter_of_three_dimensions(world):
    from shardwright.models.language_model import LanguageModel

    build, prediction = LanguageModel.__init__, LanguageModel.prediction

    def build_with(self, config, *arguments):
        build(self, config, *arguments)
        self.shift = replicated(config, 3, 1, 4, 8)

    LanguageModel.__init__ = build_with
    LanguageModel.prediction = lambda self, hidden, *more: prediction(self, hidden + self.shift.sum(0).flatten(), *more)


def test_a_parameter_of_any_shape_is_saved_and_resumes_on_another_layout(train, tamper):
    tamper(add_a_parameter_of_three_dimensions)
    train("whole")
    train("run", "train.stop_at=3", "parallel.data=2")
    train("run", "parallel.tensor=2")
    assert column("run") == pytest.approx(column("whole"), rel=1e-5)
    assert stored_tensors("run", 6)["exp_avg/shift"].count_nonzero() == 3 * 4 * 8


@pytest.mark.parametrize("layout", [[], ["parallel.pipeline=2"]])
def test_weight_decay_can_leave_the_embeddings_out(train, layout):
    step = "train.steps=1", "model.share_embeddings_and_output_weights=true", *layout
    train("none", *step, "optim.weight_decay=0")
    train("all", *step)
    train("run", *step, "optim.decay_embeddings=false")
    none, every, ours = (stored_tensors(name, 1) for name in ("none", "all", "run"))
    words = "weight/embedding.words.weight"
    assert not torch.equal(none[words], every[words])
    assert_identical(ours, every | {words: none[words]})


def test_a_run_that_ends_far_worse_than_guessing_fails_though_it_had_learned_nothing(train):
    result = train("run", "optim.lr=1.5", "optim=constant", "optim.clip_grad=0", "checkpoint.every=1", ok=False)
    assert 2 < column("run", "val_loss")[-1] / math.log(300) < 10
    assert "the run has diverged" in result.err
