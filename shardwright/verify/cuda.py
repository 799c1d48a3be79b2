"""What `shardwright verify --cuda` does: the CUDA step, in the run's own precision, against one fp32 CPU process."""

import os
import pickle
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING
from unittest.mock import patch

from shardwright.conf.schema import DEFAULT_PRECISIONS, Config
from shardwright.devices import DEFAULT_DEVICE, DEVICES, check_precision
from shardwright.errors import UserError
from shardwright.launch.local import PRELOAD, run_ranks, warm_up
from shardwright.launch.machine import check_kernels, count_gpus
from shardwright.verify.comparison import checked, comparable, distinct_stages, print_changes, reference_of, report
from shardwright.verify.emulation.launch import run_emulated_ranks
from shardwright.verify.mock.gpu import mock_gpu
from shardwright.verify.shrink import FOR_CUDA, shrink

if TYPE_CHECKING:
    from shardwright.parallel.world import World
    from shardwright.verify.cuda_steps import CudaRank

_EMULATION = (
    "Note     no GPU runs this. Triton's kernels run in its interpreter, and library kernels by their CPU forms.\n"
    "         That checks the compiled graphs and generated kernels, and not cuBLAS, cuDNN, NCCL or stream order."
)


def verify_cuda(requested: Config, given: Collection[str] = (), device: str | None = None) -> None:
    """Print the comparison. A mismatch is a `UserError`. A `device` is emulated, even beside a real GPU."""
    requested = checked(requested, given)
    check_precision(device or DEFAULT_DEVICE, requested.train.precision)
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        warm_up([PRELOAD, "shardwright.verify.cuda_steps"])  # The reference runs on the CPU.
    gpus = 0 if device else count_gpus()
    for stage, shrunken in distinct_stages(requested, partial(shrink, gpus=gpus, limits=FOR_CUDA)):
        _compare(stage, shrunken, gpus, device or DEFAULT_DEVICE)


def _compare(requested: Config, shrunken: Config, gpus: int, device: str) -> None:
    """Compare one stage of a run, on this machine's GPUs if there are enough, and otherwise on emulated ones."""
    from shardwright.training.summary import describe_layout
    from shardwright.verify.cuda_steps import take_reference_steps
    from shardwright.verify.differences import tolerance_of

    precision = shrunken.train.precision or DEFAULT_PRECISIONS["gpu"]
    config = comparable(requested, shrunken, precision, is_compiled=True)
    on_gpus = gpus >= shrunken.parallel.world_size
    if config.train.kernels != "torch" and not on_gpus:
        library = "Apex" if config.train.kernels == "apex" else "FlashAttention 4"
        raise UserError(f"{library}'s kernels cannot be emulated. Run this on GPUs, or set train.kernels=torch.")
    check_kernels(config, on_gpus)
    layout = describe_layout(config.parallel, "GPU" if on_gpus else f"emulated {device}")
    print(f"Layout   {layout}; {precision}{', compiled' if config.train.compile else ''}")
    if gpus and not on_gpus:
        print(f"Note     this layout needs {config.parallel.world_size} GPUs, and this machine has {gpus}")
    print_changes(requested, config)
    if on_gpus:
        ranks = run_ranks(config.parallel, _in_rank, config, on_gpus=True)
    else:
        print(_EMULATION, flush=True)
        with mock_gpu(device, DEVICES[device]) as mock:
            ranks = run_emulated_ranks(mock, config.parallel, _in_rank, config)
    print(f"Kernels  {ranks[0].kernels}")
    plain = reference_of(config)
    # The records go as bytes, since each tensor among a process's arguments would take a file descriptor.
    (reference,) = run_ranks(plain.parallel, take_reference_steps, plain, pickle.dumps(ranks))
    report([rank.steps for rank in ranks], reference, tolerance_of(config))


def _in_rank(world: "World", config: Config) -> "CudaRank":
    from shardwright.verify.cuda_steps import take_cuda_steps  # Passing `_in_rank` around must not import torch.

    return take_cuda_steps(world, config)
