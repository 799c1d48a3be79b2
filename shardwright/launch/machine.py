"""Fitting a config to the hardware that it will run on."""

import math
import os
from contextlib import suppress
from dataclasses import replace

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.parse import number_range
from shardwright.conf.schema import DEFAULT_PRECISIONS, Config
from shardwright.conf.stages import in_stages
from shardwright.errors import UserError
from shardwright.launch.checks import check_stages


def order_kernels(config: Config) -> None:
    """Keep kernels in launch order, which tensor-parallel layers need to overlap communication. CUDA reads it once.

    Not with FSDP, whose all-gathers and reduce-scatters would then hold up the kernels that they are to overlap.
    """
    if config.parallel.tensor > 1 and config.parallel.shard != "full":
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def count_gpus() -> int:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    import torch  # takes seconds, so not before the checks

    gpus = torch.cuda.device_count()
    if gpus and not torch.cuda.is_available():
        raise UserError(
            f"this machine has {gpus} GPU(s), and torch {torch.__version__} cannot use them. Update the driver, "
            "install a torch built for it, or train on the CPU with CUDA_VISIBLE_DEVICES=''."
        )
    return gpus


def check_device(config: Config, gpus: int) -> None:
    if config.run.device == "gpu" and not gpus:
        raise UserError("run.device=gpu, and the run would have no GPU. Give it one, or set run.device=null.")
    if config.run.device == "cpu" and gpus:
        raise UserError(
            "run.device=cpu, and the run would have GPUs. Hide them with CUDA_VISIBLE_DEVICES='', or under Slurm set "
            "launcher.gpus_per_node=0."
        )


def check_kernels(config: Config, on_gpus: bool) -> None:
    if config.train.kernels == "apex":
        from shardwright.kernels import apex

        apex.require(on_gpus)
    if config.train.precision == "fp8":
        from shardwright.kernels import fp8

        fp8.require(on_gpus)


def fit_to_machine(config: Config, gpus: int, ranks: int | None) -> Config:
    """Fill in what depends on the hardware. `ranks` is the world's size, where a launcher has fixed it."""
    layout, train = config.parallel, config.train
    available, replica = ranks or gpus, layout.replica_size
    unit = f"the job has {ranks} ranks" if ranks else f"this machine has {gpus} GPU(s)"
    sizes = f"parallel.tensor={layout.tensor} × parallel.pipeline={layout.pipeline}"
    if layout.context > 1:
        sizes += f" × parallel.context={layout.context}"
    if layout.data is None:
        if available % replica:
            raise UserError(
                f"{unit}, which is not a multiple of {sizes}. Change either"
                + ("." if ranks else ", set parallel.data, or train on the CPU with CUDA_VISIBLE_DEVICES=''.")
            )
        layout = replace(layout, data=available // replica or layout.expert)
    elif (ranks and layout.world_size != ranks) or (available and layout.world_size > available):
        raise UserError(f"{unit}, and {sizes} × parallel.data={layout.data} needs {layout.world_size}.")
    run = replace(config.run, device="gpu" if gpus else "cpu")
    precision = train.precision or DEFAULT_PRECISIONS[str(run.device)]
    train = replace(train, precision=precision, compile=gpus > 0 if train.compile is None else train.compile)
    if train.micro_batch_size is None:  # the fewest that give every stage one, unless that would change results
        batch = math.gcd(train.ramp_batch_size or 0, *(each.train.global_batch_size for each in in_stages(config)))
        size, left_over = divmod(batch, layout.world_size // replica * layout.pipeline)
        is_one = left_over or config.model.depends_on_micro_batch or train.deterministic
        train = replace(train, micro_batch_size=1 if is_one else size)
    config = replace(config, run=run, parallel=layout, train=train)
    check_stages(config)
    return config


def fit_to_cluster(config: Config) -> Config:
    """To the nodes that the launcher will ask for, or the most of a range. All of a range get one micro-batch size."""
    launcher = config.launcher
    if len(counts := number_range(launcher.nodes)) > 1 and config.parallel.data:
        raise UserError(f"with launcher.nodes={launcher.nodes}, the job picks the data size. Set parallel.data=null.")
    fitted, refusals = [], []
    for nodes in counts:
        try:
            fitted.append(_fit_to_nodes(config, nodes, is_range=len(counts) > 1))
        except UserError as error:
            refusals.append(f"with launcher.nodes={nodes} and launcher.gpus_per_node={launcher.gpus_per_node}, {error}")
    if not fitted:
        raise UserError(f"no number of nodes in {launcher.nodes} fits the run: " * (len(counts) > 1) + refusals[0])
    size = math.gcd(*(each.train.micro_batch_size or 1 for each in fitted))
    return replace(fitted[-1], train=replace(fitted[-1].train, micro_batch_size=size))


def _fit_to_nodes(config: Config, nodes: int, is_range: bool) -> Config:
    """A rank for each GPU. Without GPUs a node has one rank in a range, and otherwise as few as the layout allows."""
    gpus, layout = config.launcher.gpus_per_node, config.parallel
    ranks = nodes * gpus or (nodes if is_range else math.lcm(layout.world_size, nodes))
    if not gpus and layout.data and layout.world_size != ranks:
        raise UserError(f"the layout's {layout.world_size} rank(s) do not divide among launcher.nodes={nodes}.")
    return fit_to_machine(config, gpus, ranks)


def with_ranks(config: Config, ranks: int) -> Config:
    """A config that has been fitted, with the data size of so many ranks."""
    return fit_to_machine(
        replace(config, parallel=replace(config.parallel, data=None)), config.run.device == "gpu", ranks
    )


def usable_nodes(config: Config, launcher: LauncherConfig) -> tuple[list[int], int]:
    """For a config from `fit_to_cluster`: the numbers of nodes that it can run on, and the ranks of each node."""
    counts, usable = number_range(launcher.nodes), []
    if len(counts) == 1:
        return [*counts], config.parallel.world_size // counts[0]
    for nodes in counts:
        with suppress(UserError):
            with_ranks(config, nodes * (launcher.gpus_per_node or 1))
            usable.append(nodes)
    return usable, launcher.gpus_per_node or 1
