"""What `launcher=slurm` checks and writes. tests/cluster has it on a real Slurm."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright import urls
from shardwright.data.cache import default_cache
from shardwright.launch import command
from tests.support import ROOT, SMALL_RUN, python, status

BIG = ["+exp=llama_8b", "data.path=/data/web", "launcher=slurm", "launcher.nodes=16"]
CLUSTER = """\
defaults: [slurm]
account: lab 1
partition: h100
time: "4:00:00"
container: /images/ours.sqsh
mounts: ["/data:/data"]
setup: ["module load cuda", "export NCCL_DEBUG=WARN"]
sbatch_options: [--mem=0, --exclusive]
"""


def mounts_of(script):
    return set(re.findall(r"--container-mounts=(\S*)", script)[0].split(","))


def stand_in(monkeypatch, **programs):
    """Put shell scripts with these names first on the PATH."""
    Path("bin").mkdir()
    for name, body in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)


def test_a_dry_run_prints_a_clusters_script_and_needs_no_data_gpu_or_slurm(call):
    Path("mine/launcher").mkdir(parents=True)
    Path("mine/launcher/ours.yaml").write_text(CLUSTER)
    result = call(command.main, *BIG, "--config-dir", "mine", "launcher=ours", "launcher.dry_run=true")
    assert (result.code, result.err) == (0, "")
    lines = result.out.splitlines()
    for option in (
        'account="lab 1"',
        "time=4:00:00",
        "nodes=16",
        "ntasks-per-node=8",
        "gres=gpu:8",
        "mem=0",
        "requeue",
    ):
        assert lines.index(f"#SBATCH --{option}") < lines.index("module load cuda")
    assert mounts_of(result.out) == {f"{path}:{path}" for path in (Path.cwd(), default_cache(), "/data")}
    assert sys.executable not in result.out
    subprocess.run(["bash", "-n"], input=result.out, text=True, check=True)
    assert [path.name for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["launcher.nodes=3"], "launcher.nodes=3 and launcher.gpus_per_node=8"),
        (["launcher.time=240"], "quoted in a file"),
        (["launcher.time=0:05:00"], "leaves no time to train"),
        (["launcher.partition='a\nreboot'"], "one line"),
        (["run.name='a\nreboot'"], "line break"),
        (["launcher.sbatch_options=[mem]"], "such as --mem=0"),
        (["launcher.mounts=[a]"], "no effect"),
        (["launcher=local"], "add launcher=slurm"),
        (["logger.project=x"], "no effect with logger=none"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(call, overrides, message):
    result = call(command.main, *BIG, *overrides)
    assert result.code == 1
    assert message in result.err
    assert list(Path().iterdir()) == []


def test_a_machine_without_slurm_says_so(train, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "login node" in train("run", "launcher=slurm", "launcher.gpus_per_node=0", ok=False).err


def test_a_job_runs_the_code_that_was_submitted(call, text, tmp_path, monkeypatch):
    """This test has a checkout of its own, and an sbatch that only takes the script."""
    shutil.copytree(ROOT / "shardwright", "shardwright", ignore=shutil.ignore_patterns("__pycache__"))
    stand_in(monkeypatch, sbatch="echo 7", squeue="", srun='shift 3; exec "$@"')
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    settings = *SMALL_RUN, f"data.path={text}", "run.dir=run", "launcher=slurm", "launcher.gpus_per_node=0"
    submitted = python("-m", "shardwright", "train", *settings, "logger=tensorboard", env=environment)
    assert submitted.code == 0, submitted.err
    Path("shardwright/__init__.py").write_text("raise SystemExit('edited')")
    job = subprocess.run(["bash", "run/job.sh"], env=environment, capture_output=True, text=True, timeout=600)
    assert (job.returncode, status("run")) == (0, ("finished", 6))
    assert "edited" not in job.stderr


def test_a_range_of_nodes_asks_only_for_numbers_that_fit(call):
    script = call(command.main, *BIG, "launcher.nodes=3-20", "launcher.dry_run=true").out
    assert "#SBATCH --nodes=4-16\n#SBATCH --mincpus=64\n#SBATCH --gres=gpu:8\n" in script
    choice = next(line for line in script.splitlines() if line.startswith("for count in"))
    for given, used in [(4, 4), (7, 4), (15, 8), (16, 16)]:
        shell = f"SLURM_JOB_NUM_NODES={given}; {choice}; echo $nodes"
        assert subprocess.check_output(["bash", "-c", shell], text=True) == f"{used}\n"
    for override, message in [
        ("launcher.nodes=5-7", "no number of nodes in 5-7 fits the run"),
        ("launcher.nodes=4-2", "a range of nodes"),
        ("parallel.data=8", "the job picks the data size"),
    ]:
        assert message in call(command.main, *BIG, "launcher.nodes=3-20", override).err


def test_a_container_gets_every_folder_that_the_job_reads(call, tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    for name in ("web/manifest.json", "pairs/a.idx", "raw/0.txt", "val/v.txt", "tasks/t.jsonl", "far/v.txt", "blobs/1"):
        (disk / name).parent.mkdir()
        (disk / name).touch()
    Path("linked").symlink_to(disk / "far")
    (disk / "bpe").mkdir()
    (disk / "bpe/tokenizer.json").symlink_to(disk / "blobs/1")
    settings = [
        f"data.path=[{disk}/web,{disk}/pairs/a,s3://bucket/a]",
        f"stages=[{{steps:500}},{{steps:5,data:{{path:'{disk}/raw/*.txt'}}}}]",
        f"data.val_path=[{disk}/val/v.txt,linked/v.txt]",
        f"data.tokenizer={disk}/bpe",
        f"eval.tasks={disk}/tasks/t.jsonl",
        f"data.cache_dir={disk}/cache",
        f"run.dir={disk}/run",
    ]
    result = call(
        command.main, "+exp=tiny", *settings, "launcher=slurm", "launcher.container=x", "launcher.dry_run=true"
    )
    assert result.err == ""
    names = ["web", "pairs", "raw", "val", "far", "bpe", "blobs", "tasks", "cache", "run"]
    assert mounts_of(result.out) == {f"{path}:{path}" for path in (Path.cwd(), *(disk / name for name in names))}


@pytest.mark.parametrize(
    ("override", "asked"),
    [
        ("launcher.gpus_per_node=8", ["--mem=0"]),
        ("launcher.gpus_per_node=2", ["--mem-per-gpu=64G"]),
        ("launcher.sbatch_options=['--mem-per-cpu=9G']", ["--mem-per-cpu=9G"]),
    ],
)
def test_a_job_asks_for_memory(call, override, asked):
    assert re.findall(r"--mem\S*", call(command.main, *BIG, override, "launcher.dry_run=true").out) == asked


def test_the_shells_variables_do_not_change_the_job(train, monkeypatch):
    stand_in(monkeypatch, sbatch='env >variables; echo "$@" >flags; echo 7', squeue="")
    kept = {"SBATCH_ACCOUNT": "lab", "SBATCH_PARTITION": "debug", "SLURM_CONF": "ours", urls.VARIABLE: "http://a:b@c"}
    stale = {"SBATCH_EXPORT": "NONE", "SBATCH_NO_REQUEUE": "1", "SLURM_NTASKS": "1", "SLURM_JOB_END_TIME": "1"}
    for name, value in (kept | stale).items():
        monkeypatch.setenv(name, value)
    train("run", "launcher=slurm", "launcher.gpus_per_node=0", "launcher.partition=main")
    names = {line.partition("=")[0] for line in Path("variables").read_text().splitlines()}
    assert names & (kept | stale).keys() == kept.keys()
    assert {"--partition=main", "--export=ALL"} <= set(Path("flags").read_text().split())


@pytest.mark.parametrize(("state", "tries", "code"), [("RUNNING", 3, 0), ("COMPLETING", 1, 75)])
def test_a_requeue_is_tried_again_unless_the_job_is_cancelled_meanwhile(train, monkeypatch, state, tries, code):
    script = train("run", "launcher=slurm", "launcher.gpus_per_node=0", "launcher.dry_run=true").out
    Path("run").mkdir()
    stand_in(
        monkeypatch,
        srun="exit 75",
        sleep="",
        squeue=f"if [ -e tries ]; then echo {state}; else echo RUNNING; fi",
        scontrol="echo >>tries; [ $(wc -l <tries) = 3 ]",
    )
    job = subprocess.run(["bash", "-c", script], env=os.environ | {"SLURM_JOB_ID": "7"}, capture_output=True)
    assert (Path("tries").read_text().count("\n"), job.returncode) == (tries, code)
