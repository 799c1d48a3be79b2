"""What `tools/verify.py --rehearse` says: each pipeline rank's figures, or what would stop the job and its remedy."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from shardwright.conf.schema import Config
from shardwright.conf.stages import workloads
from shardwright.errors import UserError
from shardwright.launch.checks import check
from shardwright.launch.environment import started_ranks
from shardwright.launch.inherit import inherit_model
from shardwright.launch.machine import fit_to_machine
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.command import completed, overrides
from shardwright.plan.search import LAYOUT, Search, estimate, with_smallest_stage_micro_batches
from shardwright.plan.trace import Traces
from shardwright.training.summary import describe_layout
from shardwright.verify.mock.gpu import Crash, Mock, mock_gpu
from shardwright.verify.rehearsal.printing import micro_batches, print_rank, speed_lines
from shardwright.verify.rehearsal.result import Failed, Rehearsed

# What to try where a step crashes, by what it costs.
_FALLBACKS: dict[str, Callable[[Config], Config]] = {
    "train.compile=false": lambda config: replace(config, train=replace(config.train, compile=False)),
    "model.use_flash_attention=false": lambda config: replace(
        config, model=replace(config.model, use_flash_attention=False)
    ),
}


def rehearse(wanted: Config, given: Collection[str], cluster: Cluster) -> None:
    """Print the figures. It is a `UserError` if the job would not fit or run, or would stall."""
    if started_ranks():
        raise UserError("a rehearsal plays each rank in turn, in one process. Run it without torchrun or srun.")
    wanted = inherit_model(wanted, given)
    check(wanted)
    wanted = completed(wanted, cluster)
    config = fit_to_machine(wanted, cluster.per_node, cluster.gpus)
    train, peaks = config.train, dict[str, int]()
    with mock_gpu(cluster.name, cluster.device) as mock:
        compiled = ", compiled" if train.compile else ""
        print(f"Layout   {describe_layout(config.parallel, f'mock {cluster.name}')}; {train.precision}{compiled}")
        for name, _, each in workloads(config):
            if name:
                print(f"\nRun      {name}")
            peaks |= _peaks(mock, each, cluster, f" in the run's {name}" if name else "")
    fullest = max(peaks, key=peaks.__getitem__)
    need = f"{peaks[fullest] / GIB:,.2f} GiB"
    room = f"{cluster.room / GIB:,.1f} of the {cluster.name}'s {cluster.memory:g} GiB"
    if peaks[fullest] > cluster.room:
        remedy = next(_remedies(wanted, config, cluster), "Use more GPUs or larger ones: tools/plan.py finds how many.")
        raise UserError(f"{fullest} would run out of memory: it needs {need}, and may take {room}. {remedy}")
    print(f"\nThe job runs, and its fullest rank needs {need}. It may take {room}.")


def _peaks(mock: Mock, config: Config, cluster: Cluster, when: str) -> Iterator[tuple[str, int]]:
    """Print the figures of one rank of each pipeline stage, and the speed. Yields a rank's name and peak memory."""
    layout, train = config.parallel, config.train
    count, prices = micro_batches(config), []
    even = "; evenly loaded experts" * bool(config.model.moe_layers)
    print(f"Step     {count:,} micro-batch(es) of {train.micro_batch_size} × {train.seq_length}{even}", flush=True)
    for stage, rank in enumerate(range(0, layout.world_size, layout.world_size // layout.pipeline)):
        result, name = on_mock(mock, config, cluster, rank), f"rank {rank}{when}"
        if isinstance(result, Failed):
            fix = "" if result.is_refusal else f"\n{_fallback(mock, config, cluster, rank)}"
            raise UserError(f"{name} cannot run on this GPU ({cluster.name}): {result.cause}{fix}")
        print_rank(stage, rank, result)
        if result.faults:
            listed = "".join(f"\n  - {fault}" for fault in result.faults)
            raise UserError(f"{name} would stall its GPU. Keep these values on the device:{listed}")
        prices.append(result.price)
        yield name, result.peak
    print("", *speed_lines(config, cluster, prices), sep="\n")


def on_mock(mock: Mock, config: Config, cluster: Cluster, rank: int) -> Rehearsed | Failed:
    try:
        return mock.call(_in_child, config, cluster, rank)
    except Crash as crash:
        return Failed(str(crash), is_refusal=False)


def _in_child(config: Config, cluster: Cluster, rank: int) -> Rehearsed | Failed:
    from shardwright.verify.rehearsal.rank import rehearse_rank  # which needs the mock, and a CUDA build of torch

    return rehearse_rank(config, cluster, rank)


def _fallback(mock: Mock, config: Config, cluster: Cluster, rank: int) -> str:
    for setting, change in _FALLBACKS.items():
        if change(config) != config:
            print(f"Trying   {setting}", flush=True)
            if isinstance(on_mock(mock, change(config), cluster, rank), Rehearsed):
                return f"Its step runs with {setting}."
    return f"Neither {' nor '.join(_FALLBACKS)} helps, so the code at that place must change."


def _remedies(wanted: Config, config: Config, cluster: Cluster) -> Iterator[str]:
    """By the planner, whose figures lie above a rehearsal's: on the same layout, on another, or on more GPUs."""
    traces = Traces(cluster.device.capability)
    smaller, settings = with_smallest_stage_micro_batches(config)
    if settings and estimate(smaller, cluster, traces).memory.total <= cluster.room:
        yield f"It fits with {settings}"
    for gpus, fixed in ((1, LAYOUT), (1, ()), (2, ()), (4, ()), (8, ())):
        larger = replace(cluster, gpus=gpus * cluster.gpus)
        plans = Search(config, fixed, larger, traces).plans()
        if fitting := [plan for plan in plans if plan.memory.total <= cluster.room]:
            best = min(fitting, key=lambda plan: plan.cost(larger)).config
            more = [f"--gpus {larger.gpus}"] * (gpus > 1)
            yield f"It fits with {' '.join([*overrides(wanted, best), *more])}"
