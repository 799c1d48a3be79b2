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
from shardwright.launch.inherit import resolve_models
from shardwright.launch.length import with_counted_length
from shardwright.launch.machine import set_cuda_max_connections

if TYPE_CHECKING:
    from shardwright.verify.differences import Tolerance
    from shardwright.verify.parity import StepRecord

_SHOWN = 5  # At most this many differences are shown for each step.


def checked(requested: Config, given: Collection[str]) -> Config:
    """Return the user's config with the model of `init_from`, unless it is invalid."""
    if started_ranks():
        raise UserError("verify starts its own ranks on one machine. Run it without torchrun.")
    requested = with_counted_length(resolve_models(requested, given), print)
    check_stages(requested)
    set_cuda_max_connections(requested)
    return requested


def distinct_stages(requested: Config, shrink: Callable[[Config], Config]) -> Iterator[tuple[Config, Config]]:
    """Yield each stage's config and what it shrinks to, unless an earlier stage shrinks to the same."""
    first_names: dict[str, str] = {}  # This maps a shrunken config's text to the first stage that has it.
    for name, _, config in workloads(requested):
        shrunken = shrink(config)
        first = first_names.setdefault(repr(shrunken), name)
        if first != name:
            print(f"Run      {name} shrinks to the same config as {first}")
            continue
        if name:
            print(f"Run      {name}")
        yield config, shrunken


def comparable(requested: Config, shrunken: Config, precision: str, is_compiled: bool) -> Config:
    """Settle the shrunken config, and take out what would differ between any two ways to compute it."""
    from shardwright.optim.groups import check_groups, is_trained_by_name

    check_groups(with_sizes(requested, shrunken.model.vocab_size))
    train = replace(shrunken.train, precision=precision)  # type: ignore[arg-type]
    if train.compile is None:
        train = replace(train, compile=is_compiled)
    # Some true gradients are zero, and with a small epsilon Adam would blow up their rounding.
    optim = replace(shrunken.optim, eps=max(shrunken.optim.eps, 1e-3))
    shrunken = replace(shrunken, model=replace(shrunken.model, precision=None), train=train, optim=optim)
    if optim.groups and not any(
        is_trained_by_name(shrunken).values()
    ):  # It has lost the layers that the groups unfreeze.
        return replace(shrunken, optim=replace(optim, groups=None))
    return shrunken


def reference_of(config: Config) -> Config:
    """Return the same run for one fp32 process that computes it in the plainest way."""
    train = replace(config.train, precision="fp32", compile=False, kernels="torch")
    return replace(config, model=config.model.plainly_computed(), parallel=ParallelConfig(data=1), train=train)


def print_changes(requested: Config, config: Config) -> None:
    """Print the keys in which the config that is compared differs from the user's."""
    before = flatten(asdict(requested))
    after = flatten(asdict(config))
    changed = [key for key in after if after[key] != before[key]]
    texts = [
        "(and the companions likewise)" if key == "companions" else f"{key}={spell(after[key])}" for key in changed
    ]
    print("Changed ", *texts, flush=True)


def report(
    ranks: Sequence[list["StepRecord"]], reference: list["StepRecord"], tolerance: "Tolerance", hint: str = ""
) -> None:
    """Print each step's worst differences. A mismatch is a `UserError`, which ends with `hint`."""
    from shardwright.verify.differences import step_differences
    from shardwright.verify.parity import STEPS

    for index, expected in enumerate(reference):
        number = index + 1
        records = [steps[index] for steps in ranks]
        differences = sorted(step_differences(records, expected, tolerance), reverse=True)
        losses = f"loss {records[0].result.loss:.6f}, and {expected.result.loss:.6f} in one process"
        print(f"Step {number}   {losses}. The worst are:")
        for share, relative, name in differences[:_SHOWN]:
            print(f"  {name:64} differs by {relative:8.1e} of its size, {share:9.3g} × what is allowed")
        wrong = sum(difference.share_of_tolerance > 1 for difference in differences)
        if wrong:
            raise UserError(f"{wrong} of {len(differences)} values differ from one process's in step {number}.{hint}")
    count = len({piece.name for piece in reference[0].gradients})
    print(f"The loss and all {count} gradients match one process, as do the weights' changes, in {STEPS} steps.")
