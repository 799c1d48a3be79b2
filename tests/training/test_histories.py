"""Random histories of schedules, stops, rollbacks and edits, against a few lines that say each step's samples and rate.

No model trains. The starts are planned from real run folders, whose checkpoints have a description and no tensors.
"""

import math
import random
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config
from shardwright.conf.stages import with_length
from shardwright.data.order import Cursor
from shardwright.errors import UserError
from shardwright.launch.run import plan_start
from shardwright.stored.checkpoint import Checkpoint, open_checkpoint, publish, step_path, unpublished
from shardwright.training.rollbacks import Rollback
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import data_identity
from tests.data.support import json_lines
from tests.support import LLAMA, make_documents, small_config

FLOOR = 0.1  # of the peak
MOST_EVENTS = 7  # of a history, since edits could lengthen it for ever
MODEL = asdict(small_config(LLAMA | {"vocab_size": 300}).model)


def draw_stage(draw, is_first=False):
    stage = {"steps": draw.randint(2, 12), "batch": draw.randint(1, 3), "source": draw.choice("ab")}
    if is_first or draw.random() < 0.6:
        stage["optim"] = {"schedule": draw.choice(["cosine", "linear", "constant"]), "warmup_steps": draw.randint(0, 4)}
        if is_first or draw.random() < 0.5:
            stage["optim"]["lr"] = draw.choice([1.0, 2.0])
        if draw.random() < 0.4:
            stage["schedule_steps"] = draw.randint(5, 30)
    return stage


def config_of(stages, tokenizer, draw, allow_changes):
    """A run of one stage is written with or without `stages`, by chance."""

    def sections(stage):
        return {"data": {"path": f"{stage['source']}.jsonl"}, "train": {"global_batch_size": stage["batch"]}}

    def own(stage, *keys):
        return {key: stage[key] for key in ("steps", "schedule_steps", *keys) if key in stage}

    first, *later = stages
    values = sections(first) | {"model": MODEL, "optim": first["optim"]}
    values["run"] = {"dir": "run", "allow_changes": allow_changes}
    values["data"] |= {"tokenizer": str(tokenizer), "val_fraction": 0}
    values["train"] |= {"seq_length": 16, "steps": first["steps"]}
    if later or "schedule_steps" in first or draw.random() < 0.5:
        values["stages"] = [own(first), *(own(stage, "optim") | sections(stage) for stage in later)]
    return with_length(parse(Config, values))


def stage_at(stages, step):
    """Return the number of the stage that has `step`, and the steps before that stage."""
    before = 0
    for number, stage in enumerate(stages):
        if step <= before + stage["steps"]:
            return number, before
        before += stage["steps"]
    return len(stages), before


class Curve:
    """The learning rates that docs/campaigns.md and docs/training.md promise."""

    def __init__(self, stage, first, before, reached=None):
        self.optim, self.first, self.before, self.reached = stage["optim"], first, before, reached
        self.length, self.peak = stage.get("schedule_steps", stage["steps"]), self.optim.get("lr", before)

    def left(self, step):
        warmup = self.optim["warmup_steps"]
        passed = (min(step - self.first, self.length) - warmup) / (self.length - warmup)
        return {"cosine": (1 + math.cos(math.pi * passed)) / 2, "linear": 1 - passed, "constant": 1}[self.shape]

    @property
    def shape(self):
        return self.optim["schedule"]

    def plain(self, step):
        done, warmup = min(step - self.first, self.length), self.optim["warmup_steps"]
        if done <= warmup:
            return self.before + (self.peak - self.before) * done / warmup
        return self.peak * (FLOOR + (1 - FLOOR) * self.left(step))

    def rate(self, step):
        if not self.reached or math.isclose(self.reached[1], self.plain(self.reached[0])):
            return self.plain(step)
        (at, rate), floor = self.reached, FLOOR * self.peak
        if self.shape != "constant" and at - self.first >= self.optim["warmup_steps"] and rate >= self.plain(at):
            return floor + (rate - floor) * self.left(step) / self.left(at)
        ramp = max((self.first + self.length - at) // 3, 1)
        return rate + (self.plain(at + ramp) - rate) * (step - at) / ramp if step < at + ramp else self.plain(step)


def expected_step(stages, step, curves, taken):
    """Return the step's rate, its source, and which samples of that source it has. Add to `curves` and `taken`."""
    number, before = stage_at(stages, step)
    stage, curve = stages[number], curves.get(step - 1)
    reached = curve.rate(step - 1) if curve else 0.0
    if "optim" in stage and step == before + 1:
        curve = Curve(stage, before, reached)
    elif "optim" in stage and Curve(stage, before, 0).length != curve.length:
        curve = Curve(stage, before, curve.before, (step - 1, reached))
    curves[step] = curve
    taken[step] = taken[step - 1] + Counter({stage["source"]: stage["batch"]})
    return curve.rate(step), stage["source"], range(taken[step - 1][stage["source"]], taken[step][stage["source"]])


def save(start, counters):
    path, dataset = step_path(start.folder, counters.step), start.dataset
    checkpoint = Checkpoint(path, start.config, counters, data_identity(dataset), blend=start.blend)
    unpublished(path).mkdir(parents=True)
    publish(checkpoint, dataset.tokenizer)
    return checkpoint


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("histories")
    for seed, name in enumerate("ab"):
        (folder / f"{name}.jsonl").write_text(json_lines(make_documents(12, seed)))
    return folder


@pytest.mark.parametrize("seed", range(30))
def test_each_step_has_the_samples_and_the_rate_of_its_stage(seed, corpora, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in corpora.iterdir():
        Path(file.name).symlink_to(file)
    draw = random.Random(seed)
    stages = [draw_stage(draw, not number) for number in range(draw.randint(1, 3))]
    curves, taken, saved, skipped = {}, {0: Counter()}, [0], set()
    happened = []

    def restart(allow_changes=False):
        return plan_start(config_of(stages, tokenizer, draw, allow_changes), print)

    start = restart()
    counters = start.counters
    while counters.step < stage_at(stages, math.inf)[1]:
        step, train = counters.step + 1, start.config.train
        rate, source, numbers = expected_step(stages, step, curves, taken)
        samples = train.samples_of(step, after=(start.counters.step, start.counters.samples))
        (trained,) = start.dataset.training
        order = Cursor(trained.tokens, 16, 0, list(taken[step]).index(source))
        assert start.schedule.rate(step) == pytest.approx(rate)
        assert trained.name == f"{source}.jsonl"
        assert [start.blend.place(sample).start for sample in samples] == [order.after(n).start for n in numbers]
        assert train.skips(step) == (step in skipped)
        counters = replace(counters, step=step, samples=samples.stop)

        number, before = stage_at(stages, step)
        event = draw.choices(["none", "stop", "edit", "edit later", "rollback"], [10, 2, 2, 1, 2])[0]
        event = event if len(happened) < MOST_EVENTS else "none"
        happened += [event] * (event != "none")
        if event == "rollback" and step not in skipped and saved[-1]:
            last_good_step = draw.choice(saved[1:])
            target = max(last_good_step, before)
            assert start.rollback_step(last_good_step) == target
            checkpoint = open_checkpoint(step_path(start.folder, target))
            start = start.rolled_back(checkpoint, Rollback(step, target, f"{step}-{step}"), last_good_step)
            RunFolder(start.folder).restart_from(start)
            saved, counters = [kept for kept in saved if kept <= target], start.counters
            skipped.add(step)
            continue
        if event == "none" and step < start.last_step:
            continue
        checkpoint = save(start, counters)
        saved.append(step)
        reach = max([step, *skipped]) - before  # a run cannot end before a step that it skips
        if event == "edit":
            old, stages[number]["steps"] = stages[number]["steps"], reach + draw.randint(1, 12)
            if old != stages[number]["steps"]:
                if "optim" in stages[number] and draw.random() < 0.5:  # the stage may end before its ramp does
                    stages[number]["schedule_steps"] = stages[number]["steps"] + draw.randint(0, 40)
                with pytest.raises(UserError, match=f"steps was {old} and is now"):
                    restart()
        elif event == "edit later" and reach <= stages[number]["steps"]:
            stages[number + 1 :] = [draw_stage(draw) for _ in range(draw.randint(0, 2))]
        if event != "none":
            start = restart(allow_changes=event == "edit")
        elif start.later:
            start = start.next_stage(checkpoint)
        else:
            break
        counters = start.counters
    assert not restart().has_work
