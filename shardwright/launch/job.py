"""The program of each rank of a Slurm or Kubernetes job. It runs the frozen config, without Hydra or its files."""

import argparse
import os
import sys
from pathlib import Path

import yaml

from shardwright.conf.schema import Config
from shardwright.cores import spin_briefly
from shardwright.errors import RankError, UserError, reported
from shardwright.launch.batch_script import JOB_FOLDER_VARIABLE, note_refusal
from shardwright.launch.environment import adopt_launcher, started_ranks
from shardwright.launch.failures import this_host
from shardwright.launch.machine import check_kernels, count_gpus, set_cuda_max_connections, with_ranks
from shardwright.launch.run import launch
from shardwright.plugins import load_plugins
from shardwright.stored.migrations.configs import stored_config
from shardwright.training.run_folder import STATUS, RunFolder
from shardwright.training.stopping import Stop


def main() -> None:
    """Run this task's rank, and record an error that prevents training where the batch script and the user see it."""
    spin_briefly()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--gpus", action="store_true", help="fail where there are none")
    parser.add_argument("--any-size", action="store_true", help="take the data size from the number of tasks")
    args = parser.parse_args()
    adopt_launcher()
    folder = args.config.parent
    os.environ[JOB_FOLDER_VARIABLE] = str(folder)
    with reported():
        try:
            config = stored_config(yaml.safe_load(args.config.read_bytes()))
            stop = _run(config, args.gpus, args.any_size)
        except UserError as error:
            note_refusal(error)
            if (folder / STATUS).exists():  # Slurm's job has its files in the run folder.
                RunFolder(folder).record_failed_start(str(error))
            raise
    sys.exit(stop.exit_status if stop else 0)


def _run(config: Config, on_gpus: bool, has_any_size: bool) -> Stop | None:
    """Make the checks that need the job's own nodes, and launch."""
    ranks = started_ranks() or 1
    if ranks != config.parallel.world_size and not has_any_size:
        raise UserError(
            f"Slurm started {ranks} task(s) for a layout of {config.parallel.world_size}. Choose the size with "
            "launcher.nodes and launcher.gpus_per_node, and not with flags for sbatch or srun."
        )
    set_cuda_max_connections(config)
    load_plugins(config.plugins)
    if on_gpus:
        _require_gpus()
    check_kernels(config, on_gpus)
    return launch(with_ranks(config, ranks) if has_any_size else config)


def _require_gpus() -> None:
    """Raise a transient error if this node has no usable GPU, since the next start of the job may get another node."""
    try:
        gpus = count_gpus()
    except UserError as error:
        raise RankError(f"on {this_host()}, {error}") from None
    if not gpus:
        raise RankError(f"the job asked for GPUs, and torch finds none on {this_host()}.")


if __name__ == "__main__":
    main()
