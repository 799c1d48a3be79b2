"""Fitting a config to the hardware that it will run on."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.parse import number_range
from shardwright.conf.schema import DEFAULT_PRECISIONS, Config, ParallelConfig
from shardwright.conf.stages import expand_stages
from shardwright.errors import UserError
from shardwright.launch.checks import check_stages


class JobSizes(NamedTuple):
    """The sizes at which a job can run."""

    node_counts: list[int]  # These are in ascending order.
    ranks_per_node: int

    @property
    def is_range(self) -> bool:
        return len(self.node_counts) > 1


def set_cuda_max_connections(config: Config) -> None:
    """Keep kernels in launch order, which tensor-parallel layers need to overlap communication. CUDA reads it once.

    Not with FSDP, whose all-gathers and reduce-scatters would then hold up the kernels that they are to overlap.
    """
    if config.parallel.tensor > 1 and config.parallel.shard != "full":
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def count_gpus() -> int:
    """Count the visible GPUs, and refuse ones that torch cannot use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    import torch  # This import takes seconds, which must not delay a config's errors.

    gpus = torch.cuda.device_count()
    if gpus and not torch.cuda.is_available():
        raise UserError(
            f"this machine has {gpus} GPU(s), and torch {torch.__version__} cannot use them. Update the driver, "
            "install a torch built for it, or train on the CPU with CUDA_VISIBLE_DEVICES=''."
        )
    return gpus


def check_device(config: Config, gpus: int) -> None:
    """Refuse a `run.device` that is not what the run would get."""
    if config.run.device == "gpu" and not gpus:
        raise UserError("run.device=gpu, and the run would have no GPU. Give it one, or set run.device=null.")
    if config.run.device == "cpu" and gpus:
        raise UserError(
            "run.device=cpu, and the run would have GPUs. Hide them with CUDA_VISIBLE_DEVICES='', or for a job set "
            "launcher.gpus_per_node=0."
        )


def check_kernels(config: Config, on_gpus: bool) -> None:
    """Refuse Apex, FlashAttention 4 or fp8 where the package or the device is missing."""
    if config.train.kernels == "apex":
        from shardwright.kernels import apex

        apex.require(on_gpus)
    if config.train.kernels == "flash4":
        from shardwright.kernels import flash4

        flash4.require(on_gpus)
    if config.train.precision == "fp8":
        from shardwright.kernels import fp8

        fp8.require(on_gpus)


def fit_to_machine(config: Config, gpus: int, ranks: int | None) -> Config:
    """Fill in the keys that depend on the hardware, and check the result.

    `ranks` is the world size, where a launcher has fixed it.
    """
    layout = _fit_layout(config.parallel, gpus, ranks)
    run = replace(config.run, device="gpu" if gpus else "cpu")
    train = config.train
    train = replace(
        train,
        precision=train.precision or DEFAULT_PRECISIONS[str(run.device)],
        compile=gpus > 0 if train.compile is None else train.compile,
        micro_batch_size=train.micro_batch_size or _default_micro_batch_size(config, layout),
    )
    config = replace(config, run=run, parallel=layout, train=train)
    check_stages(config)
    return config


def _fit_layout(layout: ParallelConfig, gpus: int, ranks: int | None) -> ParallelConfig:
    """Fill in the data-parallel size that uses all ranks or GPUs, or check the one that is given."""
    available = ranks or gpus  # This is 0 on a CPU without a launcher, where any number of ranks can start.
    hardware = f"the job has {ranks} ranks" if ranks else f"this machine has {gpus} GPU(s)"
    sizes = f"parallel.tensor={layout.tensor} × parallel.pipeline={layout.pipeline}"
    if layout.context > 1:
        sizes += f" × parallel.context={layout.context}"
    if layout.data is None:
        if available % layout.replica_size:
            alternatives = "" if ranks else ", set parallel.data, or train on the CPU with CUDA_VISIBLE_DEVICES=''"
            raise UserError(f"{hardware}, which is not a multiple of {sizes}. Change either{alternatives}.")
        return replace(layout, data=available // layout.replica_size or layout.expert)
    if (ranks and layout.world_size != ranks) or (available and layout.world_size > available):
        raise UserError(f"{hardware}, and {sizes} × parallel.data={layout.data} needs {layout.world_size}.")
    return layout


def _default_micro_batch_size(config: Config, layout: ParallelConfig) -> int:
    """Return the largest size that gives each pipeline stage a micro-batch, or 1 where the size changes results."""
    batch_sizes = [stage_config.train.global_batch_size for stage_config in expand_stages(config)]
    common_divisor = math.gcd(config.train.ramp_batch_size or 0, *batch_sizes)
    data_size = layout.world_size // layout.replica_size
    size, remainder = divmod(common_divisor, data_size * layout.pipeline)
    if remainder or config.model.depends_on_micro_batch or config.train.deterministic:
        return 1
    return size


def fit_to_cluster(config: Config) -> Config:
    """Fit the config to the nodes that the launcher will ask for, or to the most that fit out of a range.

    All sizes in a range get the same micro-batch size.
    """
    launcher = config.launcher
    node_counts = number_range(launcher.nodes)
    is_range = len(node_counts) > 1
    if is_range and config.parallel.data:
        raise UserError(f"with launcher.nodes={launcher.nodes}, the job picks the data size. Set parallel.data=null.")
    fitted_configs = []
    refusals = []
    for nodes in node_counts:
        try:
            fitted_configs.append(_fit_to_nodes(config, nodes, is_range))
        except UserError as error:
            refusals.append(f"with launcher.nodes={nodes} and launcher.gpus_per_node={launcher.gpus_per_node}, {error}")
    if not fitted_configs:
        heading = f"no number of nodes in {launcher.nodes} fits the run: " if is_range else ""
        raise UserError(heading + refusals[0])
    micro_batch_size = math.gcd(*(fitted.train.micro_batch_size or 1 for fitted in fitted_configs))
    largest = fitted_configs[-1]
    return replace(largest, train=replace(largest.train, micro_batch_size=micro_batch_size))


def _fit_to_nodes(config: Config, nodes: int, is_range: bool) -> Config:
    """Fit the config to a rank per GPU. A node without GPUs has one rank in a range, and otherwise as few as fit."""
    gpus = config.launcher.gpus_per_node
    layout = config.parallel
    if gpus:
        return fit_to_machine(config, gpus, nodes * gpus)
    ranks = nodes if is_range else math.lcm(layout.world_size, nodes)
    if layout.data and layout.world_size != ranks:
        raise UserError(f"the layout's {layout.world_size} rank(s) do not divide among launcher.nodes={nodes}.")
    return fit_to_machine(config, gpus, ranks)


def with_ranks(config: Config, ranks: int) -> Config:
    """Fit an already fitted config again, with the data-parallel size that fills `ranks`."""
    without_data_size = replace(config, parallel=replace(config.parallel, data=None))
    return fit_to_machine(without_data_size, gpus=1 if config.run.device == "gpu" else 0, ranks=ranks)


def cpus_per_rank(launcher: LauncherConfig) -> int:
    return launcher.cpus_per_rank or (8 if launcher.gpus_per_node else 1)


def job_sizes(config: Config, launcher: LauncherConfig) -> JobSizes:
    """Return the sizes out of `launcher.nodes` at which a config from `fit_to_cluster` can run."""
    node_counts = number_range(launcher.nodes)
    if len(node_counts) == 1:
        return JobSizes(list(node_counts), config.parallel.world_size // node_counts[0])
    ranks_per_node = launcher.gpus_per_node or 1
    usable_counts = []
    for nodes in node_counts:
        with suppress(UserError):
            with_ranks(config, nodes * ranks_per_node)
            usable_counts.append(nodes)
    return JobSizes(usable_counts, ranks_per_node)
