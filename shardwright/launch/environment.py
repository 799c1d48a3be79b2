"""What the environment says of this process: whether torchrun or srun has started it, and where its peers meet."""

import os
import re
import signal

from shardwright.training import stopping

_PORTS = range(20000, 30000)  # These lie below the ports that Linux gives to outgoing connections.
_FIRST_PARENT_PID = os.getppid()


def started_ranks() -> int | None:
    """Return the number of ranks that torchrun or srun has started, or None if this process is not one of them."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def is_first_rank() -> bool:
    """Tell whether this process is rank 0, or is no rank of a launcher."""
    return os.environ.get("RANK", "0") == "0"


def has_lost_torchrun() -> bool:
    """Tell whether the torchrun that started this rank has died, as it does of SIGUSR1."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _FIRST_PARENT_PID


def adopt_launcher() -> None:
    """Prepare this process to be a rank of torchrun or srun, if it is one. A command calls this before all else."""
    _adopt_srun()
    if started_ranks():  # If Slurm's warning comes during start-up, the run stops after its first step.
        stopping.listen([signal.SIGUSR1])


def _adopt_srun() -> None:
    """Set torchrun's variables in a task of srun. A single task, such as a shell, starts its own ranks."""
    env = os.environ
    if started_ranks() or int(env.get("SLURM_STEP_NUM_TASKS", "1")) == 1:
        return
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
    env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
    # Jobs, their steps and their restarts may share a host, and each needs a port of its own.
    job = int(env.get("SLURM_JOB_ID", "0"))
    step = int(env.get("SLURM_STEP_ID", "0"))
    restart = int(env.get("SLURM_RESTART_COUNT", "0"))
    env.setdefault("MASTER_PORT", str(_PORTS[(job + 997 * step + 101 * restart) % len(_PORTS)]))


def first_host(hosts: str) -> str:
    """Return the first host of a Slurm list such as `gpu[07-09,12],cpu1`, without `scontrol`, which containers lack."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
