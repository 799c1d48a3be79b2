"""What `verify --rehearse` says: each pipeline rank's figures, or what would stop the job and its remedy."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from shardwright.conf.schema import Config
from shardwright.conf.stages import workloads
from shardwright.errors import UserError
from shardwright.launch.checks import check
from shardwright.launch.environment import started_ranks
from shardwright.launch.inherit import resolve_models
from shardwright.launch.length import with_counted_length
from shardwright.launch.machine import fit_to_machine
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.command import completed, overrides
from shardwright.plan.search import LAYOUT, Search, estimate, with_smallest_stage_micro_batches
from shardwright.plan.stages import Sizes
from shardwright.plan.trace import Traces
from shardwright.training.summary import describe_layout
from shardwright.verify.mock.gpu import Crash, Mock, mock_gpu
from shardwright.verify.rehearsal.printing import print_rank, speed_lines
from shardwright.verify.rehearsal.result import Failed, Rehearsed

# These settings are tried where a step crashes, the cheapest first.
_FALLBACKS: dict[str, Callable[[Config], Config]] = {
    "train.compile=false": lambda config: replace(config, train=replace(config.train, compile=False)),
    "model.use_flash_attention=false": lambda config: replace(
        config, model=replace(config.model, use_flash_attention=False)
    ),
}


def rehearse(requested: Config, given: Collection[str], cluster: Cluster) -> None:
    """Print the figures. It is a `UserError` if the job would not fit or run, or would stall."""
    if started_ranks():
        raise UserError("a rehearsal plays each rank in turn, in one process. Run it without torchrun or srun.")
    requested = with_counted_length(resolve_models(requested, given), print)
    check(requested)
    if requested.train.kernels == "flash4":
        print("Note     the mock cannot run FlashAttention 4, so flex attention stands in for it")
        requested = replace(requested, train=replace(requested.train, kernels="torch"))
    requested = completed(requested, cluster)
    config = fit_to_machine(requested, cluster.per_node, cluster.gpus)
    train = config.train
    peaks: dict[str, int] = {}
    with mock_gpu(cluster.name, cluster.device) as mock:
        compiled = ", compiled" if train.compile else ""
        print(f"Layout   {describe_layout(config.parallel, f'mock {cluster.name}')}; {train.precision}{compiled}")
        for name, _, workload in workloads(config):
            if name:
                print(f"\nRun      {name}")
            peaks |= _rehearse_ranks(mock, workload, cluster, f" in the run's {name}" if name else "")
    fullest = max(peaks, key=peaks.__getitem__)
    need = f"{peaks[fullest] / GIB:,.2f} GiB"
    room = f"{cluster.room / GIB:,.1f} of the {cluster.name}'s {cluster.memory:g} GiB"
    if peaks[fullest] > cluster.room:
        remedy = next(
            _remedies(requested, config, cluster), "Use more GPUs or larger ones: `shardwright plan` finds how many."
        )
        raise UserError(f"{fullest} would run out of memory: it needs {need}, and may take {room}. {remedy}")
    print(f"\nThe job runs, and its fullest rank needs {need}. It may take {room}.")


def _rehearse_ranks(mock: Mock, config: Config, cluster: Cluster, when: str) -> dict[str, int]:
    """Rehearse one rank of each pipeline stage, and print its figures and the step's speed.

    Return the ranks' peak memory by their names, which end with `when`.
    """
    layout = config.parallel
    sizes = Sizes(config)
    even = "; evenly loaded experts" if config.model.has_experts else ""
    print(f"Step     {sizes.micro_batches:,} micro-batch(es) of {sizes.batch} × {sizes.seq_length}{even}", flush=True)
    prices = []
    peaks = {}
    for stage, rank in enumerate(range(0, layout.world_size, layout.world_size // layout.pipeline)):
        result = on_mock(mock, config, cluster, rank)
        name = f"rank {rank}{when}"
        if isinstance(result, Failed):
            fix = "" if result.is_refusal else f"\n{_fallback(mock, config, cluster, rank)}"
            raise UserError(f"{name} cannot run on this GPU ({cluster.name}): {result.cause}{fix}")
        print_rank(stage, rank, result)
        if result.faults:
            listed = "".join(f"\n  - {fault}" for fault in result.faults)
            raise UserError(f"{name} would stall its GPU. Keep these values on the device:{listed}")
        prices.append(result.price)
        peaks[name] = result.peak
    print("", *speed_lines(config, cluster, prices), sep="\n")
    return peaks


def on_mock(mock: Mock, config: Config, cluster: Cluster, rank: int) -> Rehearsed | Failed:
    """Rehearse one rank, in a new process."""
    return call_or_fail(mock, _in_child, config, cluster, rank)


def call_or_fail(mock: Mock, function: Callable[..., Rehearsed | Failed], *args: Any) -> Rehearsed | Failed:
    """Call a function that rehearses a rank in a new process, and return a crash of that process as a failure."""
    try:
        return mock.call(function, *args)
    except Crash as crash:
        return Failed(str(crash), is_refusal=False)


def _in_child(config: Config, cluster: Cluster, rank: int) -> Rehearsed | Failed:
    from shardwright.verify.rehearsal.rank import rehearse_rank  # This needs the mock, and a CUDA torch.

    return rehearse_rank(config, cluster, rank)


def _fallback(mock: Mock, config: Config, cluster: Cluster, rank: int) -> str:
    """Try the fallbacks on a rank that has crashed, and say which of them works."""
    for setting, change in _FALLBACKS.items():
        if change(config) != config:
            print(f"Trying   {setting}", flush=True)
            if isinstance(on_mock(mock, change(config), cluster, rank), Rehearsed):
                return f"Its step runs with {setting}."
    return f"Neither {' nor '.join(_FALLBACKS)} helps, so the code at that place must change."


def _remedies(requested: Config, config: Config, cluster: Cluster) -> Iterator[str]:
    """Yield settings with which the job fits: on the same layout, on another, or on more GPUs.

    They come from the planner, whose figures lie above a rehearsal's.
    """
    traces = Traces(cluster.device.capability)
    smaller, settings = with_smallest_stage_micro_batches(config)
    if settings and estimate(smaller, cluster, traces).fits(cluster):
        yield f"It fits with {settings}"
    for factor, fixed in ((1, LAYOUT), (1, ()), (2, ()), (4, ()), (8, ())):
        larger = replace(cluster, gpus=factor * cluster.gpus)
        fitting = [plan for plan in Search(config, fixed, larger, traces).plans() if plan.fits(larger)]
        if fitting:
            best = min(fitting, key=lambda plan: plan.cost(larger))
            arguments = overrides(requested, best.config)
            if factor > 1:
                arguments.append(f"--gpus {larger.gpus}")
            yield f"It fits with {' '.join(arguments)}"
