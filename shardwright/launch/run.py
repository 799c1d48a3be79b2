"""From a config to a finished run: on this machine, as one rank under torchrun or srun, or as a Slurm job."""

from collections.abc import Collection
from dataclasses import replace
from importlib import import_module

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config
from shardwright.convert.formats import describe_formats
from shardwright.errors import UserError
from shardwright.launch import slurm
from shardwright.launch.checks import check
from shardwright.launch.environment import started_ranks
from shardwright.launch.inherit import inherit_model
from shardwright.launch.local import PRELOAD, run_ranks, warm_up
from shardwright.launch.machine import (
    check_device,
    check_kernels,
    count_gpus,
    fit_to_cluster,
    fit_to_machine,
    order_kernels,
)
from shardwright.launch.rank import run_as_rank, train_rank
from shardwright.launch.start import plan_start
from shardwright.loggers.follower import check_logger, following
from shardwright.progress import say
from shardwright.training.run_folder import RunFolder
from shardwright.training.stopping import Stop


def settle(config: Config, given: Collection[str] = ()) -> Config:
    """Check `config`, and fill in what follows from `init_from` and the hardware. The user has set the keys `given`."""
    config = inherit_model(config, given)
    check(config)
    if config.launcher.kind == "slurm":
        if started_ranks():
            raise UserError("launcher=slurm submits a job. Under torchrun or srun, leave it out.")
        check_device(config, config.launcher.gpus_per_node)
        return fit_to_cluster(config)
    if started_ranks():
        order_kernels(config)
    gpus = count_gpus()
    check_device(config, gpus)
    check_kernels(config, gpus > 0)
    check_logger(config.logger)
    return fit_to_machine(config, gpus, started_ranks())


def launch(config: Config) -> Stop | None:
    """Run what is left of a settled run, or submit it. Returns what stopped it early."""
    if config.launcher.kind == "slurm":
        slurm.submit(replace(config, launcher=LauncherConfig()), config.launcher)
        say("# " * config.launcher.dry_run + describe_formats(config))  # a dry run has printed a script
        return None
    if not started_ranks():
        return _run_here(config)
    import_module(PRELOAD)
    return run_as_rank(config)


def _run_here(config: Config) -> Stop | None:
    order_kernels(config)
    on_gpus = count_gpus() > 0
    if not on_gpus:
        warm_up([PRELOAD])  # while the data is prepared
    start = plan_start(config, say)
    folder = RunFolder(start.folder)
    if not start.has_work:
        say(folder.settle(start))
        return None
    with folder.claimed(start), following(start):
        say(describe_formats(config, start.extras.context))
        timeout = config.run.timeout
        return run_ranks(config.parallel, train_rank, start, on_gpus=on_gpus, timeout=timeout, can_stop=True)[0]
