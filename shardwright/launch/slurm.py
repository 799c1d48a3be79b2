"""Submitting a run to Slurm, and waiting for its job."""

import os
import shlex
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.files import write_whole
from shardwright.launch.batch_script import FROZEN, LOG, SCRIPT, sbatch_flags
from shardwright.launch.mounts import cache_folder
from shardwright.launch.snapshot import snapshot
from shardwright.loggers.follower import check_logger
from shardwright.progress import say
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import run_folder

SUBMITTED = "submitted to Slurm"  # status.json has this reason until the job starts.
_JOB_ID = "job.id"
_MAX_POLL_SECONDS = 60
# Such variables change what Slurm's commands do, or are left from the allocation that the user submits from.
_DROPPED_PREFIXES = ("SBATCH_", "SLURM_", "SQUEUE_", "SRUN_", "MASTER_ADDR")
# These say how to reach the cluster, or are a site's defaults for what the launcher leaves open.
_KEPT_VARIABLES = {
    *(f"SLURM_{name}" for name in ("CONF", "CONF_SERVER", "CLUSTERS", "JWT", "MPI_TYPE")),
    *(f"SBATCH_{name}" for name in ("ACCOUNT", "CLUSTERS", "PARTITION", "QOS", "RESERVATION", "TIMELIMIT", "WCKEY")),
    *(f"SBATCH_{name}" for name in ("CONSTRAINT", "EXCLUSIVE", "NETWORK", "MEM_PER_CPU", "MEM_PER_NODE")),
}


class AlreadyQueued(UserError):
    """The run has a job that waits or runs."""


def job_folder(config: Config) -> Path:
    """Return the run's folder, which under Slurm is on a disk."""
    folder = run_folder(config)
    assert isinstance(folder, Path)
    return folder


def check_submission(config: Config, launcher: LauncherConfig) -> None:
    """Refuse a run that is in the queue already, and a logger that the job's Python would lack."""
    if not launcher.container and not launcher.python:  # The job then uses this Python.
        check_logger(config.logger)
    run = job_folder(config)
    job = job_of(run)
    if job in _queue():
        raise AlreadyQueued(f"{run} is in the queue already, as job {job}. To replace it: scancel {job}")


def submit(config: Config, launcher: LauncherConfig, script: str, step: int) -> None:
    """Write the config, the script and a copy of the code into the run folder, and submit the job.

    The caller has claimed the folder, and the run has done `step` steps.
    """
    folder = RunFolder(run_folder(config))
    run = job_folder(config).absolute()
    frozen = asdict(replace(config, run=replace(config.run, dir=str(run))))
    write_whole(run / FROZEN, yaml.safe_dump(frozen, sort_keys=False, allow_unicode=True))
    write_whole(run / SCRIPT, script)
    snapshot(run, config.plugins or ())
    folder.set_status("stopped", step, SUBMITTED)
    if launcher.container:
        cache_folder(config).mkdir(parents=True, exist_ok=True)  # Only an existing folder can be mounted.
    # The script has the same flags, but there an SBATCH_* variable would win over them.
    output = _run_slurm_command("sbatch", "--parsable", *sbatch_flags(config, launcher, run), str(run / SCRIPT))
    job = output.strip().partition(";")[0]
    write_whole(run / _JOB_ID, job + "\n")
    folder.log(f"submitted as job {job}")
    say(f"Submitted job {job}. Follow it with: tail -F {shlex.quote(str(folder.path / LOG))}")


def job_of(run: Path) -> str | None:
    """Return the ID of the run's latest job, if it has had one."""
    return (run / _JOB_ID).read_text().strip() if (run / _JOB_ID).exists() else None


def wait_for(runs: Collection[Path]) -> None:
    """Wait until none of these runs has a job in the queue, and print the jobs' states whenever they change."""
    jobs = {job_of(run) for run in runs}
    last_summary = ""
    pause = 1.0
    while True:
        with suppress(UserError):  # A busy controller does not always answer.
            states = [state for job, state in _queue().items() if job in jobs]
            if not states:
                return
            summary = ", ".join(f"{states.count(state)} {state.lower()}" for state in sorted(set(states)))
            if summary != last_summary:
                say(f"Jobs: {summary}")
            last_summary = summary
        time.sleep(pause)
        pause = min(pause * 1.1, _MAX_POLL_SECONDS)


def _queue() -> dict[str, str]:
    """Return the state of each of this user's jobs, by job ID."""
    output = _run_slurm_command("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %T")
    return dict(line.split() for line in output.splitlines())


def _run_slurm_command(*command: str) -> str:
    """Run a Slurm command without the variables that would change its meaning, and return its output."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(_DROPPED_PREFIXES)
    }
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=environment)
    except FileNotFoundError:
        raise UserError(
            f"there is no {command[0]} here. Submit from the cluster's login node, or print the script with "
            "launcher.dry_run=true."
        ) from None
    if done.returncode:
        hint = ""
        if "gres" in done.stderr.lower():
            hint += "\nFor nodes without GPUs, set launcher.gpus_per_node=0."
        if "memory" in done.stderr.lower():
            hint += "\nTo ask for other memory, add --mem=SIZE to launcher.sbatch_options."
        raise UserError(f"Slurm refused:\n{done.stderr.strip()}{hint}")
    return done.stdout
