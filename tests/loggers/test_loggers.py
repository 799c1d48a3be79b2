"""W&B, offline only, and TensorBoard: their files are read back."""

import json
import os
import re
import signal
import struct
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import wandb
from tensorboard.backend.event_processing.directory_watcher import DirectoryDeletedError
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from shardwright.conf.launch_schema import LoggerConfig
from shardwright.loggers import follower
from shardwright.models.flops import training_flops
from shardwright.stored.checkpoint import open_checkpoint
from tests.launch.support import at_step
from tests.support import ROOT, SMALL_RUN, column, python, rows, status, wait_until
from tests.training.test_rollback import WATCHED, plant_garbage

SETTINGS = ["train.steps=8", "checkpoint.every=3", "checkpoint.background=false"]
DIE_IN_STEP_6 = partial(at_step, 6, partial(signal.raise_signal, signal.SIGKILL))


@pytest.fixture(autouse=True)
def _without_a_key(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_") or name == "NETRC"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which each part of a record has a header of 7 bytes."""
    content, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = struct.unpack_from("<4xHB", content, at)
        whole += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # all of a record, or its last part
            yield Record.FromString(whole)
            whole = b""


def wandb_starts(run):
    """For each start of the run, its description and its rows."""
    for path in sorted(Path(run).glob("wandb/offline-run-*/*.wandb")):
        found = list(records(path))
        items = [record.history.item for record in found if record.HasField("history")]
        history = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in items]
        yield next(record.run for record in found if record.HasField("run")), history


def test_wandb_has_every_step_in_one_run_across_a_crash(train, tamper):
    settings = [
        *SETTINGS,
        "logger=wandb",
        "logger.offline=true",
        "moe=mixtral",
        "parallel.data=2",
        "train.peak_tflops=1",
    ]
    tamper(DIE_IN_STEP_6)
    train("run", *settings, ok=False)
    tamper(None)
    train("run", *settings)
    (first, before), (second, after) = wandb_starts("run")
    assert (first.run_id, first.display_name, first.project) == (second.run_id, "run", "shardwright")
    assert first.resume and second.resume  # or `wandb sync` would replace the first start with the second
    assert json.loads(next(item.value_json for item in first.config.update if item.key == "optim"))["lr"] == 0.01
    assert ([row["step"] for row in before], [row["step"] for row in after]) == ([1, 2, 3, 4, 5], [4, 5, 6, 7, 8])
    assert [{key: x for key, x in row.items() if key[0] != "_"} for row in before[:3] + after] == rows("run")
    assert {"loss", "val_loss", "tokens_per_s", "mfu", "memory_gb", "moe_imbalance/0"} < after[-1].keys()
    flops = training_flops(open_checkpoint(Path("run")).config)
    assert after[-1]["mfu"] == pytest.approx(after[-1]["tokens_per_s"] * flops / 2e12, rel=1e-2)


@pytest.mark.slow
def test_without_a_key_a_sweep_logs_offline_in_one_group_and_says_so(text, tmp_path):
    arguments = [*SMALL_RUN, f"data.path={text}", "-m", "seed=1,2", "logger=wandb", "run.dir=sweep"]
    result = python(ROOT / "train.py", *arguments, cwd=tmp_path)
    assert (result.code, result.err) == (0, "")
    assert result.out.count("W&B     offline, since there is no key") == 2
    [(one, _)], [(two, history)] = (wandb_starts(tmp_path / f"sweep/seed_{seed}") for seed in (1, 2))
    assert (one.run_group, two.run_group) == ("sweep", "sweep")
    assert one.run_id != two.run_id
    assert len(history) == 6


@pytest.mark.parametrize(
    "trouble", ["raise ConnectionError", pytest.param("import time; time.sleep(1e4)", marks=pytest.mark.slow)]
)
def test_a_logger_in_trouble_costs_no_step_and_catches_up_later(train, monkeypatch, trouble):
    settings = ["logger=wandb", "logger.offline=true"]
    Path("broken").mkdir()
    Path("broken/wandb.py").write_text(trouble)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", "broken", prepend=os.pathsep)
        assert "wandb may lack the last steps" in train("run", *settings, "train.stop_at=4").err
    assert status("run") == ("stopped", 4)
    train("run", *settings)
    [(_, history)] = wandb_starts("run")
    assert [row["loss"] for row in history] == column("run")


def test_tensorboard_shows_each_step_once_across_a_crash(train, tamper):
    tamper(DIE_IN_STEP_6)
    train("run", *SETTINGS, "logger=tensorboard", ok=False)
    tamper(None)
    train("run", *SETTINGS, "logger=tensorboard")
    events = EventAccumulator("run/tensorboard").Reload().Tensors("loss")
    assert [event.step for event in events] == list(range(1, 9))
    assert [event.tensor_proto.float_val[0] for event in events] == pytest.approx(column("run"))


def follow(monkeypatch, kind, *events):
    """Follow a run, whose events are rows of (step, loss) and things that happen between them."""

    def lines(_):
        for event in events:
            if callable(event):
                event()
            else:
                yield json.dumps({"step": event[0], "loss": event[1]}).encode()

    Path("run").mkdir()
    Path("run/metrics.jsonl").touch()
    Path("run/config.yaml").write_text(
        json.dumps({"run": {"name": "run", "dir": "run"}, "logger": asdict(LoggerConfig(offline=True))})
    )
    Path(f"run/{kind}.json").write_text(json.dumps({"id": "a", "sent": -1}))
    monkeypatch.setattr(follower, "_tail_lines", lines)
    follower.follow(kind, Path("run"))
    return json.loads(Path(f"run/{kind}.json").read_text())["sent"]


@pytest.mark.slow
def test_after_a_rollback_the_repeated_steps_replace_the_spike(train, tamper):
    tamper(spike_until_it_is_logged)
    train("run", *WATCHED, "logger=tensorboard")
    assert Path("run/rollbacks.json").exists()
    events = EventAccumulator("run/tensorboard").Reload().Tensors("loss")
    losses = {row["step"]: row["loss"] for row in rows("run") if row["loss"]}
    assert [event.step for event in events] == list(losses)
    assert [event.tensor_proto.float_val[0] for event in events] == pytest.approx(list(losses.values()))


def spike_until_it_is_logged(world):
    """The run waits until TensorBoard has a step of the spike."""
    plant_garbage(range(44, 49), world)
    at_step(45, partial(wait_until, has_logged_step_44), world)


def has_logged_step_44():
    with suppress(KeyError, DirectoryDeletedError):
        return any(event.step == 44 for event in EventAccumulator("run/tensorboard").Reload().Tensors("loss"))


def end_wandb_core():
    """As Slurm's SIGTERM to all of a job's processes does. It is this process's own child."""
    children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    (core,) = [pid for pid in children if re.search(r"\(wandb-core\) [^Z]", Path("/proc", pid, "stat").read_text())]
    os.kill(int(core), signal.SIGTERM)
    os.waitid(os.P_PID, int(core), os.WEXITED | os.WNOWAIT)


def test_sigterm_loses_no_row_and_repeats_none_and_a_rollback_sends_its_steps(call, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    before, after_rollback = [(1, 3.0), (2, 9.0), (3, 9.0)], [(1, 3.0), (2, 2.0), (3, 1.0)]
    events = [*before[:2], end_wandb_core, before[2], *after_rollback, end_wandb_core]
    try:
        assert follow(monkeypatch, "wandb", *events) == 3
    finally:
        wandb.teardown()
    starts = sorted((history for _, history in wandb_starts("run") if history), key=len)
    assert [(row["step"], row["loss"]) for history in starts for row in history] == [*before, *after_rollback[1:]]
