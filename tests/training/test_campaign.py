"""A run in stages, a ramp of the batch size, a length in tokens, the z-loss, and averaged checkpoints."""

import json
import math
import re
import weakref
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, TrainConfig
from shardwright.conf.stages import expand_stages, stage_ends, with_length
from shardwright.convert.source import open_model
from shardwright.launch import command
from shardwright.launch.checks import check
from shardwright.optim.schedule import Schedule
from shardwright.tools import average, batch
from shardwright.training import loop
from tests.observe import assert_parity, observe_all
from tests.support import (
    ANY_LENGTH,
    FOUR_MICRO_BATCHES,
    LLAMA,
    ROOT,
    assert_identical,
    checkpoints,
    column,
    make_documents,
    small_config,
    status,
    stored_tensors,
)

LONGER = {"train": {"seq_length": 32, "global_batch_size": 4}, "model": {"rotary_base": 500}}
DECAY = {"schedule": "linear", "min_lr_ratio": 0}


@pytest.fixture
def staged(call, text):
    """Train three stages: a ramp; a second source and longer sequences; and a decay on the first source alone."""
    Path("more.jsonl").write_text(
        "".join(json.dumps({"text": document}) + "\n" for document in make_documents(200, seed=5))
    )
    Path("mine/exp").mkdir(parents=True)
    stages = [
        {"name": "first", "tokens": 380},
        {"steps": 3, "data": {"path": [str(text), "more.jsonl"], "weights": [1, 1]}, **LONGER},
        {"name": "anneal", "steps": 4, "data": {"path": str(text)}, "optim": DECAY},
    ]

    def staged(name, *overrides, stages=stages):
        Path("mine/exp/staged.yaml").write_text("# @package _global_\n" + yaml.safe_dump({"stages": stages}))
        settings = [*ANY_LENGTH, "train.ramp_batch_size=4", "train.ramp_steps=2", FOUR_MICRO_BATCHES]
        settings += ["optim=constant", f"data.path={text}"]
        return call(command.main, "--config-dir", "mine", "+exp=staged", *settings, f"run.dir={name}", *overrides)

    return staged


def samples(call, run, steps):
    lines = [call(batch.main, run, "--step", step, "--json").out.splitlines() for step in steps]
    return [[(sample["source"], sample["tokens"]) for sample in map(json.loads, step)] for step in lines]


def test_each_stage_has_its_settings_and_a_run_stopped_in_each_is_the_same_on_other_layouts(staged, call):
    assert staged("whole").code == 0
    assert status("whole") == ("finished", 11)
    assert column("whole", "tokens") == [64, 128, 256, 384, *range(512, 1281, 128)]
    assert column("whole", "lr") == pytest.approx([0.005, *[0.01] * 6, 0.0075, 0.005, 0.0025, 0])
    assert checkpoints("whole") == ["step_00000004", "step_00000007", "step_00000011"]
    assert [open_model(f"whole/checkpoints/{name}").model.rotary_base for name in checkpoints("whole")] == [
        1e4,
        500,
        500,
    ]
    read = samples(call, "whole", range(1, 12))
    assert [(len(step), len(step[0][1]), len({source for source, _ in step})) for step in read] == [
        *[(4, 17, 1)] * 2,
        *[(8, 17, 1)] * 2,
        *[(4, 33, 2)] * 3,
        *[(4, 33, 1)] * 4,
    ]
    pieces = [
        tuple(tokens[at : at + 16]) for step in read for _, tokens in step for at in range(0, len(tokens) - 1, 16)
    ]
    assert len(set(pieces)) == len(pieces)

    for stop, layout in {1: "data=2", 4: "tensor=2", 6: "pipeline=2", 9: "data=2", 11: "context=2"}.items():
        result = staged("moved", f"train.stop_at={stop}", f"parallel.{layout}")
        assert result.code == 0, result.err
    assert samples(call, "moved", range(1, 12)) == read
    for key in ("loss", "val_loss", "grad_norm", "lr"):
        pairs = [pair for pair in zip(column("moved", key), column("whole", key), strict=True) if pair[1] is not None]
        assert [moved for moved, _ in pairs] == pytest.approx([whole for _, whole in pairs], rel=1e-4)


def test_a_stage_that_has_not_begun_may_change_and_a_past_one_may_not(staged):
    stages = [{"steps": 2}, {"steps": 2, **LONGER}, {"steps": 9}]
    assert staged("run", "train.stop_at=3", stages=stages).code == 0
    assert "in stage 2, steps was 2 and is now 3" in staged("run", "stages.1.steps=3", stages=stages).err
    for change in ("train.seq_length=8", "optim.lr=0.02"):
        message = staged("run", change, "run.allow_changes=true", stages=stages).err
        assert "has finished these stages" in message
        assert f"in stage 1, {change.split('=')[0]} was" in message
    stages[2] = {"steps": 2, "optim": {"lr": 0.02, "warmup_steps": 2}}
    assert staged("run", stages=stages).code == 0
    assert staged("run", stages=[*stages, {"steps": 1}]).code == 0
    assert column("run", "lr") == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.015, 0.02, 0.02])
    assert staged("at once", stages=[*stages, {"steps": 1}]).code == 0
    assert_identical(stored_tensors("run", 7), stored_tensors("at once", 7))


def test_a_finished_stages_data_may_move_and_may_not_change(staged, text):
    stages = [{"steps": 2}, {"steps": 3, "data": {"path": str(text)}}]
    assert staged("run", "train.stop_at=3", stages=stages).code == 0
    assert "more.jsonl has other text" in staged("run", "data.path=more.jsonl", stages=stages).err
    Path("moved.jsonl").write_bytes(text.read_bytes())
    assert staged("run", "data.path=moved.jsonl", stages=stages).code == 0


def refuse_two_models(world):
    build, earlier = loop.Loop, []

    def checked_loop(trainer, start):
        assert not any(tensor() is not None for tensor in earlier)
        earlier.extend(weakref.ref(part) for part in [*trainer.stages[0].parameters(), trainer.optimizer])
        return build(trainer, start)

    loop.Loop = checked_loop


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_a_stage_frees_the_model_before_it_and_a_release_keeps_the_longest_context(shard, staged, tamper):
    tamper(refuse_two_models)
    stages = [{"steps": 2}, {"steps": 1, **LONGER}, {"steps": 1, "train": {"seq_length": 8}}]
    result = staged("run", "parallel.data=2", f"parallel.shard={shard}", stages=stages)
    assert result.code == 0, result.err
    assert open_model("run").context == 32


def test_a_schedule_may_span_stages_and_the_next_begins_where_it_stands(staged):
    stages = [{"steps": 3, "schedule_steps": 11}, {"steps": 2}, {"steps": 2, "optim": DECAY}]
    assert (
        staged("run", "optim.schedule=linear", "optim.warmup_steps=1", "optim.min_lr_ratio=0", stages=stages).code == 0
    )
    assert column("run", "lr") == pytest.approx([0.01, 0.009, 0.008, 0.007, 0.006, 0.003, 0])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"steps": 1, "data": {"path": "absent.txt"}}, "in stage 2, "),
        ({"steps": 1, "train": {"global_batch_size": 3}}, "stage 2 is not valid:\n  - train.global_batch_size=3"),
        ({"steps": 1, "train": {"seq_length": 10**6}}, "one sample needs 1000001"),
        ({"steps": 1, "model": {"hidden_size": 8}}, "a stage cannot change model.hidden_size"),
        ({"steps": 1, "optim": {"decay_steps": 1}}, "optim.decay_steps"),
        ({"steps": 1, "optim": {"lr": "fast"}, "name": "last"}, "stage 2 (last): optim.lr must be"),
        ({"steps": 1, "tokens": 5}, "either steps or tokens"),
        ({"steps": 1, "seq_length": 5}, "seq_length is none of"),
    ],
)
def test_a_fault_in_a_later_stage_is_refused_before_the_first_step(last, message, staged):
    assert message in staged("run", stages=[{"steps": 2}, last]).err
    assert not Path("run").exists()


def test_a_length_in_tokens_is_the_fewest_steps_that_have_them(train, staged):
    assert "set train.tokens=null" in train("run", "train.tokens=1e3", ok=False).err
    assert staged("run", "train.tokens=257", stages=None).code == 0
    assert column("run", "tokens") == [64, 128, 256, 384]


@given(st.integers(1, 4), st.integers(2, 9), st.integers(1, 30))
def test_a_ramp_rises_evenly_and_ends_after_its_steps(first, factor, steps):
    train = TrainConfig(global_batch_size=first * factor, ramp_batch_size=first, ramp_steps=steps)
    batches = [train.samples_of(step, after=(0, 0)) for step in range(1, steps + 4)]
    assert [len(batch) for batch in batches] == [
        first * min(1 + n * (factor - 1) // steps, factor) for n in range(steps + 3)
    ]
    assert [number for batch in batches for number in batch] == list(range(batches[-1].stop))


def test_the_z_loss_acts_and_is_the_same_on_a_split_vocabulary():
    plain, one = observe_all([small_config(LLAMA, optim={"z_loss": z}) for z in (0, 0.1)], steps=2)
    config = small_config(LLAMA, {"tensor": 2, "pipeline": 2}, optim={"z_loss": 0.1})
    assert_parity(observe_all([config], steps=2)[0], one)
    with pytest.raises(AssertionError):
        assert_parity(plain, one)


def test_an_average_is_the_mean_of_checkpoints_from_any_layouts(train, call):
    train("run", "checkpoint.milestone_every=2", "train.stop_at=2", "parallel.tensor=2")
    train("run", "checkpoint.milestone_every=2")
    assert call(average.main, *sorted(Path("run/checkpoints").iterdir()), "--out", "soup").code == 0
    parts = [stored_tensors("run", step) for step in (2, 4, 6)]
    for name, lazy in open_model("soup").tensors.items():
        assert lazy.load().equal(torch.stack([tensors[f"weight/{name}"] for tensors in parts]).double().mean(0).float())
    train("next", "init_from=soup", "train.steps=1")
    assert "exists already" in call(average.main, "run", "next", "--out", "soup").err
    train("other", "model.rotary_base=500", "train.steps=1")
    assert "model.rotary_base was 10000" in call(average.main, "run", "other", "--out", "bad").err


def planned(values):
    """Return each stage's tokens, and the rates of its first and last step."""
    configs = expand_stages(with_length(parse(Config, {"model": asdict(small_config(LLAMA).model)} | values)))
    ends, found = [0, *stage_ends(configs[0])], []
    for number, config in enumerate(configs):
        check(config)
        rate, tokens = Schedule.of(config, number).rate, config.train.global_batch_size * config.train.seq_length
        found.append([tokens * (ends[number + 1] - ends[number]), rate(ends[number] + 1), rate(ends[number + 1])])
    return found


def test_the_schedules_of_olmo_2_and_smollm3_each_fit_one_file():
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/campaigns.md").read_text(), re.DOTALL)[1]
    olmo = planned(yaml.safe_load(example))
    left_at = 3e-5 + 2.7e-4 * (1 + math.cos(math.pi * (3.9e12 / 2**22 - 2000) / 1190000)) / 2
    assert olmo[0] == pytest.approx([3.9e12, 3e-4 / 2000, left_at], rel=1e-3)
    assert olmo[1] == pytest.approx([50e9, left_at, 0], rel=1e-3)

    def longer(length, base):
        train = {"seq_length": length, "global_batch_size": 576 * 4096 // length}
        return {"tokens": 50e9, "train": train, "model": {"rotary_base": base}, "optim": {"lr": 2e-5}}

    blend = {"data": {"path": ["web", "code", "math"], "weights": [85, 12, 3]}}
    stages = [{"tokens": 8e12}, {"tokens": 2e12, "data": {"weights": [75, 15, 10]}}]
    stages += [
        {"tokens": 1.1e12, "data": {"weights": [63, 24, 13]}, "optim": {"schedule": "linear", "min_lr_ratio": 0}}
    ]
    smol = planned(
        blend
        | {"train": {"seq_length": 4096, "global_batch_size": 576}}
        | {"optim": {"lr": 2e-4, "warmup_steps": 2000, "schedule": "constant"}}
        | {"stages": [*stages, longer(32768, 1.5e6), longer(65536, 5e6)]}
    )
    wanted = [[8e12, 1e-7, 2e-4], [2e12, 2e-4, 2e-4], [1.1e12, 2e-4, 0], *[[50e9, 2e-5, 2e-5]] * 2]
    assert smol == [pytest.approx(stage, rel=1e-3) for stage in wanted]
