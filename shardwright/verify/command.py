"""What `shardwright verify` does by default: compare a config's layout with one plain process, both in fp32."""

import os
from collections.abc import Collection
from functools import partial

from shardwright.conf.schema import Config
from shardwright.launch.local import PRELOAD, run_ranks, warm_up
from shardwright.launch.machine import check_kernels, count_gpus
from shardwright.verify.comparison import checked, comparable, distinct_stages, print_changes, reference_of, report
from shardwright.verify.shrink import shrink

_NEAR_TIE = " A near tie between two experts can do that too: try another seed."


def verify(requested: Config, given: Collection[str] = ()) -> None:
    """Print the comparison. `given` has the keys that the command line set. A mismatch is a `UserError`."""
    requested = checked(requested, given)
    gpus = count_gpus()
    for stage, shrunken in distinct_stages(requested, partial(shrink, gpus=gpus)):
        _compare(stage, shrunken, gpus)


def _compare(requested: Config, config: Config, gpus: int) -> None:
    """Compare one stage of a run. `config` is what `requested` has shrunk to."""
    on_gpus = gpus >= config.parallel.world_size
    if gpus and not on_gpus:
        print(f"Note     this needs {config.parallel.world_size} GPUs, so it checks neither their kernels nor NCCL")
    if not on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        warm_up([PRELOAD, "shardwright.verify.parity"])
    config = comparable(requested, config, "fp32", is_compiled=on_gpus)
    check_kernels(config, on_gpus)

    # These imports take seconds, so they come after the checks, and after the ranks' server has started.
    import torch

    from shardwright.training.kernels_in_use import describe_kernels
    from shardwright.training.summary import describe_layout
    from shardwright.verify.differences import tolerance_of
    from shardwright.verify.parity import take_steps

    print(f"Layout   {describe_layout(config.parallel, 'GPU' if on_gpus else 'CPU rank')}")
    print(f"Kernels  {describe_kernels(config, torch.device('cuda' if on_gpus else 'cpu'))}")
    print_changes(requested, config)
    ranks = run_ranks(config.parallel, take_steps, config, on_gpus=on_gpus)
    plain = reference_of(config)
    (reference,) = run_ranks(plain.parallel, take_steps, plain, on_gpus=on_gpus)
    report(ranks, reference, tolerance_of(config), _NEAR_TIE if config.model.has_experts else "")
