"""`launcher=slurm` on a real Slurm with two nodes."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.launch.support import ENDLESS, faulty, steps_done
from tests.support import (
    FOUR_MICRO_BATCHES,
    ROOT,
    SMALL_RUN,
    assert_identical,
    checkpoints,
    column,
    python,
    status,
    stored_tensors,
    wait_until,
)

pytestmark = pytest.mark.cluster
ON_TWO_NODES = ["launcher=slurm", "launcher.nodes=2", "launcher.gpus_per_node=0"]


@pytest.fixture
def submit(slurm, call, text):
    def submit(*overrides, before=()):
        program, *words = slurm.command(*before, sys.executable, ROOT / "train.py", *SMALL_RUN, f"data.path={text}")
        return python(*words, *overrides, executable=program)

    return submit


def with_fault(name):
    return "launcher.python=" + json.dumps(["env", f"PYTHONPATH={ROOT}", sys.executable, *faulty(name)])


def job_of(result):
    assert result.code == 0, result.err
    return result.out.partition("Submitted job ")[2].partition(".")[0]


def outcome(slurm, job):
    """Return the job's last state and its number of restarts."""
    wait_until(lambda: job not in slurm.run("squeue", "--noheader", "--format=%i").split(), pause=1)
    facts = dict(word.partition("=")[::2] for word in slurm.run("scontrol", "show", "job", job).split())
    return facts["JobState"], int(facts["Restarts"])


def test_a_signalled_job_requeues_itself_and_ends_as_an_uninterrupted_run(slurm, submit, train):
    name = """a b;$(touch made) `touch made` "#%j'"""
    settings = ["train.steps=120", "parallel.pipeline=2", "model.hidden_dropout=0.1", "eval.every=10"]
    place = "run.dir='" + name.replace("'", "\\'") + "'"
    secret = "launcher.setup=['export SECRET=hunter2']"
    job = job_of(submit(*settings, *ON_TWO_NODES, place, secret, with_fault("dawdle")))
    assert slurm.run("squeue", "--noheader", f"--jobs={job}", "--format=%j") == name
    assert f"in the queue already, as job {job}" in submit(*settings, *ON_TWO_NODES, place).err
    done = 0
    for flags in (["--signal=USR1"], ["--signal=TERM", "--batch"]):
        wait_until(lambda done=done: steps_done(name) > done + 5)
        slurm.run("scancel", *flags, job)
        wait_until(lambda: status(name)[0] == "stopped")
        done = steps_done(name)
    assert outcome(slurm, job) == ("COMPLETED", 2)

    train("whole", *settings)
    for key in ("step", "loss", "val_loss"):
        assert column(name, key) == column("whole", key)
    assert_identical(stored_tensors(name, 120), stored_tensors("whole", 120))
    assert Path(name, "slurm.log").read_text().count("Layout  2 × CPU rank") == 3
    assert sorted(path.name for path in Path().iterdir()) == [name, "whole"]
    assert [path.name for path in Path(name).rglob("*.*") if b"hunter2" in path.read_bytes()] == ["job.sh"]
    assert "There is nothing to do" in submit(*settings, *ON_TWO_NODES, place).out


def test_the_time_limit_requeues_and_a_cancelled_job_saves_and_stays_cancelled(slurm, submit):
    limit = ["launcher.time=0:02:00", "run.stop_margin=45", with_fault("hold_saves")]
    Path("release").touch()
    job = job_of(submit(ENDLESS, "checkpoint.every=1000000", *ON_TWO_NODES, "run.dir=run", *limit))
    wait_until(lambda: Path("run/checkpoints").exists() and status("run")[0] == "stopped")
    first = steps_done()
    wait_until(lambda: steps_done() > first + 5)
    Path("release").unlink()
    slurm.run("scancel", job)
    time.sleep(5)  # a save that takes a while
    Path("release").touch()
    assert outcome(slurm, job) == ("CANCELLED", 1)
    assert status("run") == ("stopped", steps_done())
    assert checkpoints("run") == [f"step_{first:08}", f"step_{steps_done():08}"]


def test_a_job_imports_its_plugins_as_they_were_submitted(slurm, submit):
    shutil.copy(ROOT / "examples/gated_attention.py", "mine.py")
    held = "launcher.sbatch_options=['--hold']"
    job = job_of(submit(*ON_TWO_NODES, "run.dir=run", "plugins=[mine]", "model.attention=gated", held))
    Path("mine.py").write_text("raise SystemExit('edited')")
    slurm.run("scontrol", "release", job)
    assert outcome(slurm, job) == ("COMPLETED", 0)
    assert "weight/decoder.layers.1.attention.gate_bias" in stored_tensors("run", 6)


def test_a_crash_loop_ends(slurm, submit):
    job = job_of(submit(*ON_TWO_NODES, "run.dir=run", "launcher.max_restarts=1", with_fault("crash")))
    assert outcome(slurm, job) == ("FAILED", 1)
    log = Path("run/slurm.log").read_text()
    assert log.count("error: rank 1 on login failed:\nTraceback") == 2
    assert log.index("error: rank 1") < log.index("srun: error")
    assert log.endswith("Giving up: 2 start(s) in a row saved no checkpoint.\n")
    assert status("run") == ("failed", 2)


def test_a_mistake_that_only_the_job_finds_is_recorded_and_not_requeued(slurm, submit):
    two_ranks_a_node = ["launcher.nodes=1", "parallel.data=2", "launcher.sbatch_options=['--nodes=2']"]
    job = job_of(submit(*ON_TWO_NODES, "run.dir=run", *two_ranks_a_node))
    assert outcome(slurm, job) == ("FAILED", 0)
    assert status("run") == ("failed", 0)
    assert "Slurm started 4 task(s) for a layout of 2" in Path("run/status.json").read_text()


def test_a_sweep_queues_side_by_side_and_ends_with_its_table(slurm, submit, train):
    arguments = ["-m", "optim.lr=0.01,1e30,0.02", *ON_TWO_NODES, "run.dir=sweep"]
    result = submit(*arguments)
    assert result.code == 1
    assert "1 of 3 trials failed" in result.err
    assert result.out.rindex("Submitted job") < result.out.index("2 running")
    states = [line.split()[1] for line in result.out.splitlines() if line.startswith("lr_")]
    assert states[:3] == ["finished", "finished", "failed"]
    assert outcome(slurm, next(Path().glob("sweep/lr_1e*/job.id")).read_text().strip()) == ("FAILED", 0)
    train("alone", "optim.lr=0.02", "parallel.data=2")
    assert column("sweep/lr_0.02") == column("alone")
    assert submit(*arguments).out.count("Submitted job") == 1


def test_under_a_users_own_srun_each_task_is_a_rank(submit, train):
    result = submit("run.dir=run", before=["srun", "--nodes=2", "--ntasks=2"])
    assert result.code == 0, result.err
    assert result.out.count("Layout  2 × CPU rank: data 2") == 1
    train("one")
    assert column("run") == pytest.approx(column("one"), abs=1e-5)


def test_slurms_refusal_is_passed_on(submit):
    result = submit("launcher=slurm", "launcher.gpus_per_node=1", "run.dir=run")
    assert result.code == 1
    assert "launcher.gpus_per_node=0" in result.err
    assert status("run") == ("failed", 0)


def test_a_requeued_job_goes_on_with_the_nodes_that_it_gets(slurm, submit, train):
    settings = ["train.steps=60", "train.deterministic=true", "model.num_layers=1", FOUR_MICRO_BATCHES]
    job = job_of(submit(*settings, *ON_TWO_NODES, "launcher.nodes=1-2", "run.dir=run", with_fault("dawdle")))
    wait_until(lambda: steps_done("run") > 3)
    slurm.run("scontrol", "update", "nodename=n2", "state=drain", "reason=test")
    try:
        slurm.run("scancel", "--signal=USR1", job)
        assert outcome(slurm, job) == ("COMPLETED", 1)
    finally:
        slurm.run("scontrol", "update", "nodename=n2", "state=resume")
    assert re.findall(r"Layout  (\d) × CPU rank", Path("run/slurm.log").read_text()) == ["2", "1"]
    train("whole", *settings)
    assert column("run", "fingerprint") == column("whole", "fingerprint")


def test_a_job_gets_what_was_asked_whatever_the_shell_has_set(slurm, submit):
    site = ["SBATCH_PARTITION=none", "SBATCH_EXPORT=NONE", "SBATCH_NO_REQUEUE=1", "SLURM_NTASKS=1", "SQUEUE_STATES=F"]
    crashing = ["launcher.max_restarts=1", with_fault("crash")]
    job = job_of(submit(*ON_TWO_NODES, "run.dir=run", "launcher.partition=main", *crashing, before=["env", *site]))
    assert outcome(slurm, job) == ("FAILED", 1)
    assert Path("run/slurm.log").read_text().count("Layout  2 × CPU rank") == 2
