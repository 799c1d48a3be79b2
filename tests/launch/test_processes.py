"""Real command lines."""

import os
import re
from pathlib import Path

import pytest

from shardwright.data.order import permute
from tests.data.support import write_indexed
from tests.launch.support import ENDLESS, HOST, TORCHRUN, endless_run, has_ended
from tests.support import ROOT, SMALL_RUN, column, python, status, wait_until


def test_the_command_prints_each_line_once_and_no_warning(tmp_path, text):
    layout = ["parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2"]
    result = python(ROOT / "train.py", "+exp=tiny", *SMALL_RUN, f"data.path={text}", *layout, cwd=tmp_path)
    assert (result.code, result.err) == (0, "")
    lines = result.out.splitlines()
    assert len(set(lines)) == len(lines)
    assert "Layout  4 × CPU rank: data 1, tensor 2 with sequence, pipeline 2; fp32" in lines
    assert "validation loss" in lines[-6]
    assert (tmp_path / lines[-5].removeprefix("Checkpoint").strip() / "checkpoint.json").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_openmp_does_not_spin_for_long_beside_other_programs(tmp_path, text):
    """Each process that loads OpenMP says what it was given."""
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    environment["OMP_DISPLAY_ENV"] = "verbose"
    for command in (["train", *SMALL_RUN, f"data.path={text}", "run.dir=run"], ["generate", "run"]):
        result = python("-m", "shardwright", *command, cwd=tmp_path, env=environment)
        assert (result.code, set(re.findall(r"GOMP_SPINCOUNT = '(\w+)'", result.err))) == (0, {"1000"})


def test_a_ranks_imports_are_hidden_from_the_garbage_collector_which_then_runs_again():
    ask = "import gc, shardwright.launch.preload; print(gc.isenabled(), len(gc.get_objects()) < gc.get_freeze_count())"
    assert python("-c", ask, cwd=ROOT).out == "True True\n"


def test_under_torchrun_a_mistake_that_one_rank_meets_is_printed(call, tokenizer):
    """The corpus is two samples. Only the second rank gets the one with a stray token."""
    tokens = [1] * 33
    tokens[16 * permute(1, 2, (0, 0, 0)) + 5] = 60000
    write_indexed("pair", [[tokens]])
    data = ["data.path=pair", f"data.tokenizer={tokenizer}", "data.val_fraction=0"]
    result = python(
        *TORCHRUN, ROOT / "train.py", *SMALL_RUN, *data, "train.global_batch_size=2", "train.micro_batch_size=1"
    )
    assert result.code != 0
    assert result.err.startswith(f"error: rank 1 on {HOST}: ")
    assert "holds token 60000" in result.err


def test_torchrun_gives_the_same_run(trained, text):
    trained("bare")
    arguments = [
        ROOT / "train.py",
        *SMALL_RUN,
        f"data.path={text}",
        "run.dir=run",
        "data.cache_dir=cache-${oc.env:RANK}",
    ]
    result = python(*TORCHRUN, *arguments)
    assert result.code == 0, result.err
    assert result.out.count("Layout  2 × CPU rank: data 2") == 1
    assert len(list(Path().glob("cache-*/corpus-*/manifest.json"))) == 2  # as on hosts that share no cache
    assert column("run") == pytest.approx(column("bare"), abs=1e-5)


def test_a_second_writer_is_refused_and_a_killed_one_leaves_no_orphan(train, text):
    with endless_run(text) as process:
        assert "another process is training in run" in train("run", ENDLESS, ok=False).err
        assert status("run")[0] == "running"
        process.kill()
        wait_until(lambda: has_ended(process))
    step = len(Path("run/metrics.jsonl").read_text().splitlines()) + 2
    train("run", ENDLESS, f"train.stop_at={step}")
    assert column("run", "step") == list(range(1, step + 1))


def test_a_folder_that_is_not_a_run_is_left_alone(train):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious")
    assert "not a run folder" in train("mine", ok=False).err
    assert [path.read_text() for path in Path("mine").iterdir()] == ["precious"]
