"""Whether this process is one rank that torchrun or srun has started, and where its peers meet."""

import os
import re
import signal

from shardwright.training import stopping

_PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections


def started_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def is_first_rank() -> bool:
    """Tell whether this process is rank 0, or is no rank of a launcher."""
    return os.environ.get("RANK", "0") == "0"


def adopt_launcher() -> None:
    """The first thing that a command which may be a rank does."""
    _adopt_srun()
    if started_ranks():  # a warning that comes during start-up counts after the first step
        stopping.listen([signal.SIGUSR1])


def _adopt_srun() -> None:
    """Set torchrun's variables in a task of srun. A single task, such as a shell, starts its own ranks."""
    env = os.environ
    if started_ranks() or int(env.get("SLURM_STEP_NUM_TASKS", "1")) == 1:
        return
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
    env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
    # Jobs, their steps and their restarts may share a host, and each needs a port of its own.
    job, step, restart = (int(env.get(f"SLURM_{name}", "0")) for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    env.setdefault("MASTER_PORT", str(_PORTS[(job + 997 * step + 101 * restart) % len(_PORTS)]))


def first_host(hosts: str) -> str:
    """Of a list such as `gpu[07-09,12],cpu1`. `scontrol` would tell, and containers lack it."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
