"""The keys that say where a run trains and who watches it. docs/clusters.md says what each does."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from shardwright.conf.parse import Count, Natural, Rule, number_range


def seconds_of(time: str) -> int:
    """Of `[DAYS-]HOURS:MM:SS`, or 0. A bare number is left out: YAML makes one of an unquoted 4:00:00."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", time)
    return sum(int(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True)) if match else 0


Time = Annotated[str, Rule(lambda text: seconds_of(text) > 0, 'such as "4:00:00" or "2-00:00:00", quoted in a file')]
NodeRange = Annotated[str, Rule(lambda text: bool(number_range(text)), "a range of nodes, such as 8-16")]
Line = Annotated[str, Rule(str.isprintable, "one line")]
Flag = Annotated[str, Rule(lambda text: text.startswith("--") and text.isprintable(), "such as --mem=0")]


@dataclass(frozen=True, kw_only=True)
class LauncherConfig:
    kind: Literal["local", "slurm"] = "local"
    nodes: Count | NodeRange = 1
    gpus_per_node: Natural = 8
    cpus_per_rank: Count | None = None
    time: Time | None = None
    account: Line | None = None
    partition: Line | None = None
    container: Line | None = None
    mounts: list[Line] | None = None
    python: Line | list[Line] | None = None
    setup: list[str] | None = None
    sbatch_options: list[Flag] | None = None
    srun_options: list[Flag] | None = None
    max_restarts: Natural = 2
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class LoggerConfig:
    kind: Literal["none", "wandb", "tensorboard"] = "none"
    project: str = "shardwright"
    entity: str | None = None
    group: str | None = None
    offline: bool = False
