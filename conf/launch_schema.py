"""The keys that say where a run trains and who watches it."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from shardwright.conf.parse import Constraint, Count, Natural, number_range


def seconds_of(time: str) -> int:
    """Convert `[DAYS-]HOURS:MM:SS` to seconds, and anything else to 0.

    A bare number is not accepted, because YAML makes one of an unquoted 4:00:00.
    """
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", time)
    if not match:
        return 0
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


Time = Annotated[
    str, Constraint(lambda text: seconds_of(text) > 0, 'such as "4:00:00" or "2-00:00:00", quoted in a file')
]
NodeRange = Annotated[str, Constraint(lambda text: bool(number_range(text)), "a range of nodes, such as 8-16")]
Line = Annotated[str, Constraint(str.isprintable, "one line")]
KubernetesName = Annotated[
    str, Constraint(lambda text: bool(re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", text)), "a name such as my-name")
]
Flag = Annotated[str, Constraint(lambda text: text.startswith("--") and text.isprintable(), "such as --mem=0")]


@dataclass(frozen=True, kw_only=True)
class LauncherConfig:
    """The `launcher` section: where a run trains."""

    kind: Literal["local", "slurm", "kubernetes"] = "local"
    """`local` trains on this machine, `slurm` submits a job, and `kubernetes` writes a manifest (docs/kubernetes.md).
    Choose it with the preset, as in `launcher=slurm`."""
    nodes: Count | NodeRange = 1
    """The number of nodes. With a range such as `8-16`, a Slurm job goes on with the nodes that it gets, also when it
    is requeued, and picks the data-parallel size. See docs/reproducibility.md#a-range-of-nodes."""
    gpus_per_node: Natural = 8
    """The job has one task for each GPU, and `parallel.data` fills them. With 0, the layout's ranks are spread over the
    nodes as CPU ranks."""
    cpus_per_rank: Count | None = None
    """The CPUs of each task. The default is 8, or 1 without GPUs."""
    time: Time | None = None
    """The time limit of each start of the job. The run may be longer, because the job requeues itself. The default is
    the partition's limit."""
    account: Line | None = None
    """The Slurm account."""
    partition: Line | None = None
    """The Slurm partition."""
    container: Line | None = None
    """An image. For Slurm's Pyxis it must have shardwright's dependencies installed, and for Kubernetes shardwright
    too. This has never been run with a real container."""
    namespace: KubernetesName | None = None
    """The Kubernetes namespace. The default is kubectl's."""
    secret: KubernetesName | None = None
    """The name of a Kubernetes Secret, whose entries become environment variables of the pods."""
    service_account: KubernetesName | None = None
    """The pods' Kubernetes service account, where that gives them access to the bucket."""
    mounts: list[Line] | None = None
    """More `HOST:INSIDE` mounts, for what a plugin reads. The working folder, the run folder, the cache
    and the folders of all paths in the config are always mounted."""
    python: Line | list[Line] | None = None
    """The program that runs a rank, or a list of words such as `[apptainer,exec,--nv,ours.sif,python]`. The default is
    the Python that submits the job, or `python` in a container."""
    setup: list[str] | None = None
    r"""Shell lines that the job runs first. A line that fails ends the job. These are the only values that are run as
    code, and only `job.sh` stores them. Write a shell variable as `$NAME` or `\${NAME}`."""
    sbatch_options: list[Flag] | None = None
    """More flags for sbatch, each as `--name=value`. They must not change the number of tasks."""
    srun_options: list[Flag] | None = None
    """More flags for srun, each as `--name=value`. They must not change the number of tasks."""
    max_restarts: Natural = 2
    """A job whose ranks crash or hang starts them again. It gives up after this many restarts in a row without a new
    checkpoint."""
    dry_run: bool = False
    """Only print the batch script or the manifest. This needs neither Slurm nor the data."""


@dataclass(frozen=True, kw_only=True)
class LoggerConfig:
    """The `logger` section: where a run's metrics are copied to."""

    kind: Literal["none", "wandb", "tensorboard"] = "none"
    """Choose it with a preset: `logger=wandb` or `logger=tensorboard`. See docs/clusters.md#wb-and-tensorboard."""
    project: str = "shardwright"
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user. The default is your own."""
    group: str | None = None
    """The W&B group. The default is a sweep's name."""
    offline: bool = False
    """Write only to `wandb/` in the run folder, for a later `wandb sync`."""
