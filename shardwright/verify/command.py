"""A config on its layout against one process that computes it in the plainest way."""

import os
from collections.abc import Collection
from dataclasses import asdict, replace

from shardwright.conf.advice import spell
from shardwright.conf.checks import check_stages
from shardwright.conf.parse import flatten
from shardwright.conf.schema import Config, ParallelConfig, with_sizes
from shardwright.conf.stages import workloads
from shardwright.errors import UserError
from shardwright.launch.environment import started_ranks
from shardwright.launch.inherit import inherit_model
from shardwright.launch.local import run_ranks, warm_up
from shardwright.launch.machine import check_kernels, count_gpus, order_kernels
from shardwright.verify.shrink import shrink

_SHOWN = 5
_NEAR_TIE = " A near tie between two experts can do that too: try another seed."


def verify(wanted: Config, given: Collection[str] = ()) -> None:
    """Print the comparison. A mismatch is a `UserError`."""
    if started_ranks():
        raise UserError("verify starts its own ranks on one machine. Run it without torchrun.")
    wanted = inherit_model(wanted, given)
    check_stages(wanted)
    order_kernels(wanted)
    gpus = count_gpus()
    compared: dict[str, str] = {}
    for name, _, config in workloads(wanted):
        small = shrink(config, gpus)
        first = compared.setdefault(repr(small), name)
        if name:
            print(f"Run      {name}" + f" shrinks to the same config as {first}" * (first != name))
        if first == name:
            _compare(config, small, gpus)


def _compare(wanted: Config, config: Config, gpus: int) -> None:
    """`config` is what `wanted` has shrunk to."""
    on_gpus = gpus >= config.parallel.world_size
    if gpus and not on_gpus:
        print(f"Note     this needs {config.parallel.world_size} GPUs, so it checks neither their kernels nor NCCL")
    if not on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        warm_up(["shardwright.verify.parity"])
    config = _comparable(config, on_gpus)
    check_kernels(config, on_gpus)
    import torch

    from shardwright.optim.groups import check_groups, trained
    from shardwright.training.summary import describe_kernels, describe_layout
    from shardwright.verify.parity import STEPS, differences, take_steps

    check_groups(with_sizes(wanted, config.model.vocab_size))
    if config.optim.groups and not any(trained(config).values()):  # it has lost the layers that they thaw
        config = replace(config, optim=replace(config.optim, groups=None))
    print(f"Layout   {describe_layout(config.parallel, 'GPU' if on_gpus else 'CPU rank')}")
    print(f"Kernels  {describe_kernels(config, torch.device('cuda' if on_gpus else 'cpu'))}")
    before, after = flatten(asdict(wanted)), flatten(asdict(config))
    print("Changed ", *(f"{key}={spell(value)}" for key, value in after.items() if value != before[key]), flush=True)
    ranks = run_ranks(config.parallel, take_steps, config, on_gpus=on_gpus)
    plain = _plain(config)
    (reference,) = run_ranks(plain.parallel, take_steps, plain, on_gpus=on_gpus)

    for number, (steps, exact) in enumerate(zip(zip(*ranks, strict=True), reference, strict=True), 1):
        found = sorted(differences(steps, exact), reverse=True)
        print(f"Step {number}   loss {steps[0].loss:.6f}, and {exact.loss:.6f} in one process. The worst are:")
        for share, relative, name in found[:_SHOWN]:
            print(f"  {name:64} differs by {relative:8.1e} of its size, {share:9.3g} × what is allowed")
        if wrong := sum(difference.share_of_tolerance > 1 for difference in found):
            hint = _NEAR_TIE if config.model.moe_layers else ""
            raise UserError(f"{wrong} of {len(found)} values differ from one process's in step {number}.{hint}")
    count = len({piece.name for piece in reference[0].gradients})
    print(f"The loss and all {count} gradients match one process, as do the weights' changes, in {STEPS} steps.")


def _comparable(config: Config, on_gpus: bool) -> Config:
    """Without what would differ on any two layouts: the rounding of 16 bits."""
    model, train = config.model, config.train
    return replace(
        config,
        model=replace(model, precision=None),
        train=replace(train, precision="fp32", compile=on_gpus if train.compile is None else train.compile),
        # Some true gradients are zero, and with a small epsilon Adam would blow up their rounding.
        optim=replace(config.optim, eps=max(config.optim.eps, 1e-3)),
    )


def _plain(config: Config) -> Config:
    train = replace(config.train, compile=False, kernels="torch")
    return replace(config, model=config.model.plainly_computed(), parallel=ParallelConfig(data=1), train=train)
