"""What the checks of a layout and of the CUDA step share: the configs that they compare, and their report."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from shardwright.conf.advice import spell
from shardwright.conf.parse import flatten
from shardwright.conf.schema import Config, ParallelConfig, with_sizes
from shardwright.conf.stages import workloads
from shardwright.errors import UserError
from shardwright.launch.checks import check_stages
from shardwright.launch.environment import started_ranks
from shardwright.launch.inherit import inherit_model
from shardwright.launch.machine import order_kernels

if TYPE_CHECKING:
    from shardwright.verify.parity import Step, Tolerance

_SHOWN = 5


def checked(wanted: Config, given: Collection[str]) -> Config:
    """Return the user's config with the model of `init_from`, unless it is invalid."""
    if started_ranks():
        raise UserError("verify starts its own ranks on one machine. Run it without torchrun.")
    wanted = inherit_model(wanted, given)
    check_stages(wanted)
    order_kernels(wanted)
    return wanted


def distinct_stages(wanted: Config, shrink: Callable[[Config], Config]) -> Iterator[tuple[Config, Config]]:
    """Yield each stage's config and what it shrinks to, unless an earlier stage shrinks to the same."""
    compared: dict[str, str] = {}
    for name, _, config in workloads(wanted):
        small = shrink(config)
        first = compared.setdefault(repr(small), name)
        if name:
            print(f"Run      {name}" + f" shrinks to the same config as {first}" * (first != name))
        if first == name:
            yield config, small


def comparable(wanted: Config, small: Config, precision: str, is_compiled: bool) -> Config:
    """Settle the shrunken config, and take out what would differ between any two ways to compute it."""
    from shardwright.optim.groups import check_groups, trained

    check_groups(with_sizes(wanted, small.model.vocab_size))
    train, optim = small.train, small.optim
    train = replace(train, precision=precision, compile=is_compiled if train.compile is None else train.compile)  # type: ignore[arg-type]
    # Some true gradients are zero, and with a small epsilon Adam would blow up their rounding.
    optim = replace(optim, eps=max(optim.eps, 1e-3))
    small = replace(small, model=replace(small.model, precision=None), train=train, optim=optim)
    if optim.groups and not any(trained(small).values()):  # it has lost the layers that they thaw
        return replace(small, optim=replace(optim, groups=None))
    return small


def reference_of(config: Config) -> Config:
    """Return the same run for one fp32 process that computes it in the plainest way."""
    train = replace(config.train, precision="fp32", compile=False, kernels="torch")
    return replace(config, model=config.model.plainly_computed(), parallel=ParallelConfig(data=1), train=train)


def print_changes(wanted: Config, config: Config) -> None:
    before, after = flatten(asdict(wanted)), flatten(asdict(config))
    print("Changed ", *(f"{key}={spell(value)}" for key, value in after.items() if value != before[key]), flush=True)


def report(ranks: Sequence[list["Step"]], reference: list["Step"], tolerance: "Tolerance", hint: str = "") -> None:
    """Print each step's worst differences. A mismatch is a `UserError`, which ends with `hint`."""
    from shardwright.verify.parity import STEPS, differences

    for number, (steps, exact) in enumerate(zip(zip(*ranks, strict=True), reference, strict=True), 1):
        found = sorted(differences(steps, exact, tolerance), reverse=True)
        print(f"Step {number}   loss {steps[0].loss:.6f}, and {exact.loss:.6f} in one process. The worst are:")
        for share, relative, name in found[:_SHOWN]:
            print(f"  {name:64} differs by {relative:8.1e} of its size, {share:9.3g} × what is allowed")
        if wrong := sum(difference.share_of_tolerance > 1 for difference in found):
            raise UserError(f"{wrong} of {len(found)} values differ from one process's in step {number}.{hint}")
    count = len({piece.name for piece in reference[0].gradients})
    print(f"The loss and all {count} gradients match one process, as do the weights' changes, in {STEPS} steps.")
