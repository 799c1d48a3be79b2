"""Fitting a config to the hardware that it will run on."""

import math
import os
from dataclasses import replace

from shardwright.conf.checks import check_stages
from shardwright.conf.schema import DEFAULT_PRECISIONS, Config
from shardwright.conf.stages import in_stages
from shardwright.errors import UserError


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
        train = replace(train, micro_batch_size=1 if left_over or config.model.depends_on_micro_batch else size)
    config = replace(config, run=run, parallel=layout, train=train)
    check_stages(config)
    return config


def fit_to_cluster(config: Config) -> Config:
    """To the nodes that the launcher will ask for: a rank for each GPU, or else as few as give each node the same."""
    launcher, layout = config.launcher, config.parallel
    ranks = launcher.nodes * launcher.gpus_per_node or math.lcm(layout.world_size, launcher.nodes)
    if not launcher.gpus_per_node and layout.data and layout.world_size != ranks:
        raise UserError(
            f"the layout's {layout.world_size} rank(s) do not divide among launcher.nodes={launcher.nodes}."
        )
    try:
        return fit_to_machine(config, launcher.gpus_per_node, ranks)
    except UserError as error:
        asked = f"launcher.nodes={launcher.nodes} and launcher.gpus_per_node={launcher.gpus_per_node}"
        raise UserError(f"with {asked}, {error}") from None
