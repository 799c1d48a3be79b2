"""What a Slurm dry run says of a job's GPU memory. Its lines are comments, since they follow a batch script."""

from shardwright.conf.schema import Config
from shardwright.devices import DEFAULT_DEVICE, DEVICES, RESERVE
from shardwright.errors import UserError
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.command import completed
from shardwright.plan.search import estimate
from shardwright.plan.trace import Traces


def print_memory(config: Config) -> None:
    """Print the memory that the fullest GPU needs. `config` must have been fitted to the launcher's nodes."""
    gpus = config.parallel.world_size
    device = DEVICES[DEFAULT_DEVICE]
    cluster = Cluster(gpus, config.launcher.gpus_per_node, DEFAULT_DEVICE, device, device.memory, RESERVE)
    try:
        plan = estimate(completed(config, cluster, _comment), cluster, Traces(device.capability))
    except UserError as error:  # For example, only the cluster may have the tokenizer.
        _comment(f"Memory  cannot be estimated here: {error}")
        return
    need = plan.memory.total / GIB
    too_small = [name for name, gpu in DEVICES.items() if gpu.memory * (1 - RESERVE) < need]
    line = f"Memory  the fullest GPU needs about {need:,.1f} GiB."
    if too_small:
        which = "any GPU that the planner knows" if len(too_small) == len(DEVICES) else ", ".join(too_small)
        line += f" That does not fit {which}. `shardwright plan --gpus {gpus}` lists the layouts that fit yours."
    _comment(line)


def _comment(text: str) -> None:
    print(*(f"# {line}" for line in text.splitlines()), sep="\n")
