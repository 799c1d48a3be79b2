"""Submitting a run to Slurm, and asking after it."""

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
from shardwright.launch.batch_script import FROZEN, LOG, SCRIPT, batch_script, sbatch_flags
from shardwright.launch.mounts import cache_folder
from shardwright.launch.snapshot import snapshot
from shardwright.launch.start import plan_start
from shardwright.loggers.follower import check_logger
from shardwright.progress import say
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import run_folder

SUBMITTED = "submitted to Slurm"  # the reason in status.json, until the job starts
_JOB_ID = "job.id"
_LONGEST_PAUSE = 60
# Such variables change what Slurm's commands do, or are left from the allocation that the user submits from.
_SLURMS_PREFIXES = ("SBATCH_", "SLURM_", "SQUEUE_", "SRUN_", "MASTER_ADDR")
# These say how to reach the cluster, or are a site's defaults for what the launcher leaves open.
_KEPT_VARIABLES = {
    *(f"SLURM_{name}" for name in ("CONF", "CONF_SERVER", "CLUSTERS", "JWT", "MPI_TYPE")),
    *(f"SBATCH_{name}" for name in ("ACCOUNT", "CLUSTERS", "PARTITION", "QOS", "RESERVATION", "TIMELIMIT", "WCKEY")),
    *(f"SBATCH_{name}" for name in ("CONSTRAINT", "EXCLUSIVE", "NETWORK", "MEM_PER_CPU", "MEM_PER_NODE")),
}


def submit(config: Config, launcher: LauncherConfig) -> None:
    """`config` has no launcher of its own: set-up lines may hold secrets, which must not reach a checkpoint."""
    folder = RunFolder(run_folder(config))
    run = folder.path.absolute()
    script = batch_script(config, launcher, run)
    if launcher.dry_run:
        say(script.rstrip())
        return
    if not launcher.container and not launcher.python:
        check_logger(config.logger)
    if (job := job_of(run)) in _queue():
        raise AlreadyQueued(f"{folder.path} is in the queue already, as job {job}. To replace it: scancel {job}")
    start = plan_start(config, say)
    if not start.has_work:
        say(folder.settle(start))
        return
    with folder.claimed(start):
        frozen = asdict(replace(config, run=replace(config.run, dir=str(run))))
        write_whole(run / FROZEN, yaml.safe_dump(frozen, sort_keys=False, allow_unicode=True))
        write_whole(run / SCRIPT, script)
        snapshot(run, config.plugins or ())
        folder.set_status("stopped", start.counters.step, SUBMITTED)
        if launcher.container:
            cache_folder(config).mkdir(parents=True, exist_ok=True)  # or it could not be mounted
        # The script has the same flags, but there an SBATCH_* variable would win over them.
        flags = sbatch_flags(config, launcher, run)
        job = _ask("sbatch", "--parsable", *flags, str(run / SCRIPT)).strip().partition(";")[0]
        write_whole(run / _JOB_ID, job + "\n")
        folder.log(f"submitted as job {job}")
    say(f"Submitted job {job}. Follow it with: tail -F {shlex.quote(str(folder.path / LOG))}")


class AlreadyQueued(UserError):
    """The run has a job that waits or runs."""


def job_of(run: Path) -> str | None:
    return (run / _JOB_ID).read_text().strip() if (run / _JOB_ID).exists() else None


def wait_for(runs: Collection[Path]) -> None:
    """Until none of these runs has a job in the queue."""
    jobs, said, pause = {job_of(run) for run in runs}, "", 1.0
    while True:
        with suppress(UserError):  # a busy controller does not always answer
            states = [state for job, state in _queue().items() if job in jobs]
            if not states:
                return
            news = ", ".join(f"{states.count(state)} {state.lower()}" for state in sorted(set(states)))
            if news != said:
                say(f"Jobs: {news}")
            said = news
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_PAUSE)


def _queue() -> dict[str, str]:
    """This user's jobs, with their states."""
    lines = _ask("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %T").splitlines()
    return dict(line.split() for line in lines)


def _ask(*command: str) -> str:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(_SLURMS_PREFIXES)
    }
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=environment)
    except FileNotFoundError:
        raise UserError(
            f"there is no {command[0]} here. Submit from the cluster's login node, or print the script with "
            "launcher.dry_run=true."
        ) from None
    if done.returncode:
        hint = "\nFor nodes without GPUs, set launcher.gpus_per_node=0." * ("gres" in done.stderr.lower())
        if "memory" in done.stderr.lower():
            hint += "\nTo ask for other memory, add --mem=SIZE to launcher.sbatch_options."
        raise UserError(f"Slurm refused:\n{done.stderr.strip()}{hint}")
    return done.stdout
