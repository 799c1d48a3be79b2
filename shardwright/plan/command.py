"""What `tools/plan.py` says: the layouts that fit, or what to change so that one does."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from shardwright.conf.advice import spell
from shardwright.conf.schema import Config, DataConfig, with_sizes
from shardwright.conf.stages import longest_sequence, workloads
from shardwright.data.resolve import DEFAULT_VOCAB_SIZE
from shardwright.data.tokenizer import load_tokenizer
from shardwright.devices import check_precision
from shardwright.errors import UserError, refuse
from shardwright.launch.checks import check_choices
from shardwright.launch.inherit import inherit_model
from shardwright.launch.machine import fit_to_machine
from shardwright.models.flops import training_flops
from shardwright.optim.groups import check_groups
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.memory import BUSY_EXPERTS
from shardwright.plan.search import (
    MICRO_BATCH,
    SEARCHED,
    Plan,
    Search,
    estimate,
    fixed_keys,
    stage_micro_batches,
    value_of,
    with_smallest_stage_micro_batches,
)
from shardwright.plan.state import whole_model
from shardwright.plan.trace import Traces
from shardwright.progress import quantity
from shardwright.report.table import aligned

_LARGE_VOCABULARY = 131_072
_HEADINGS = "tensor pipeline context expert data shard micro recompute GiB bubble comm. step run MFU"


def plan(config: Config, given: Collection[str], cluster: Cluster, top: int) -> None:
    """Print the `top` layouts. It is a `UserError` if none fits."""
    config = completed(inherit_model(config, given), cluster)
    fixed, traces = fixed_keys(config, given), Traces(cluster.device.capability)
    if any(name.startswith("decoder") for name in traces.frozen(config)):
        print("Note: some layers are frozen. They need fewer activations and less time than these estimates say.")
    search = Search(config, fixed, cluster, traces)
    plans = sorted(search.plans(), key=lambda plan: plan.cost(cluster))
    if not plans:
        raise UserError(_why_none_is_valid(config, fixed, search))
    print(*_heading(plans[0].config, fixed, cluster), "", sep="\n")
    fitting = [plan for plan in plans if plan.memory.total <= cluster.room]
    shown = fitting[:top] or [min(plans, key=lambda plan: plan.memory.total)]
    rows = [(str(number), plan) for number, plan in enumerate(shown, 1)]
    with suppress(UserError):  # its own layout may be for another number of GPUs
        rows.append(("yours", estimate(fit_to_machine(config, cluster.gpus, cluster.gpus), cluster, traces)))
    if fitting:
        print(f"{len(fitting)} of {len(plans)} valid ways to split the GPUs fit. The best, by time and free memory:\n")
    else:
        print(f"None of {len(plans)} valid ways to split the GPUs fits. Estimates for the closest:\n")
    print(*_table(rows, cluster), "", *_details(shown[0]), sep="\n", flush=True)
    if not fitting:
        need = f"nothing fits: the closest needs {shown[0].memory.total / GIB:,.1f} GiB of {cluster.room / GIB:,.1f}"
        refuse(f"{need}. Change one of these", list(_remedies(config, fixed, cluster, traces, shown[0])))
    print("\nAdd to your command:")
    for label, each in rows[: len(shown)]:
        print(f"{label:>3}  {' '.join(overrides(search.config, each.config)) or '(nothing)'}")


def overrides(config: Config, planned: Config) -> list[str]:
    """From one to the other. `parallel.data` is left to fill the GPUs, unless the config has a value of its own."""
    keys = [key for key in SEARCHED if key != "parallel.data" or config.parallel.data]
    return [f"{key}={spell(value)}" for key in keys if (value := value_of(planned, key)) != value_of(config, key)]


def completed(config: Config, cluster: Cluster, say: Callable[[str], None] = print) -> Config:
    """With what a run on GPUs would derive, apart from its layout."""
    model, train = config.model, config.train
    check_choices(config)
    check_precision(cluster.name, train.precision)
    config = with_sizes(config, model.vocab_size or _vocabulary(config.data, say), longest_sequence(config))
    config = replace(config, train=replace(train, precision=train.precision or "bf16"))
    check_groups(config)
    return config


def _vocabulary(data: DataConfig, say: Callable[[str], None]) -> int:
    if data.tokenizer:
        return load_tokenizer(data.tokenizer).vocab_size
    if data.path is None:
        return DEFAULT_VOCAB_SIZE
    say(f"Note: without data, this assumes a vocabulary of {_LARGE_VOCABULARY:,}. Give model.vocab_size=N.")
    return _LARGE_VOCABULARY


def _spelled(config: Config, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={spell(value_of(config, key))}" for key in keys)


def _why_none_is_valid(config: Config, fixed: Sequence[str], search: Search) -> str:
    kept = f" with {_spelled(config, fixed)}" if fixed else ""
    start = f"no layout of {search.cluster.gpus} GPUs is valid{kept}."
    if not search.refusals:
        return f"{start} Tensor × pipeline × context × data must be --gpus. Change that, or leave a size out."
    nearest = min(search.refusals, key=lambda message: message.count("\n"))
    return f"{start} For the one that breaks the fewest rules, {nearest}"


def _remedies(config: Config, fixed: Sequence[str], cluster: Cluster, traces: Traces, closest: Plan) -> Iterator[str]:
    def fits(kept: Sequence[str], cluster: Cluster, config: Config = config) -> bool:
        return any(plan.memory.total <= cluster.room for plan in Search(config, kept, cluster, traces).plans())

    if fixed and fits([], cluster):
        yield f"leave out {_spelled(config, fixed)}: another layout fits"
    smaller, settings = with_smallest_stage_micro_batches(config)
    if settings and fits(fixed, cluster, smaller):
        yield f"smaller micro-batches in a stage: a layout fits with {settings}"
    counts = [cluster.gpus * 2**doublings for doublings in range(1, 7 if cluster.gpus < 64 else 3)]
    if gpus := next((count for count in counts if fits(fixed, replace(cluster, gpus=count))), None):
        yield f"more GPUs: a layout fits with --gpus {gpus}"
    memory = math.ceil(closest.memory.total / cluster.room * cluster.memory)
    yield f"larger GPUs: this layout fits with --memory {memory}"
    if not config.model.has_fused_attention:
        yield "model.use_flash_attention=true, which never holds all of attention's scores"
    yield "a smaller model or train.seq_length, which makes it another run"


def _heading(config: Config, fixed: Sequence[str], cluster: Cluster) -> Iterator[str]:
    model, train, device = config.model, config.train, cluster.device
    parameters, checkpoint = whole_model(config)
    steps = " and ".join(
        f"{count:,} steps of {each.train.global_batch_size} × {each.train.seq_length}"
        for _, count, each in workloads(config)
    )
    yield f"Model       {quantity(parameters)} parameters; {steps} tokens in {train.precision}"
    milestones = train.steps // config.checkpoint.milestone_every if config.checkpoint.milestone_every else 0
    milestones += len((config.stages or [])[:-1])  # the checkpoint at a stage's end stays too
    disk = checkpoint * (config.checkpoint.keep + 1 + milestones)
    yield f"Checkpoint  {_size(checkpoint)} on any layout; the disk needs {_size(disk)}"
    yield (
        f"Cluster     {cluster.gpus} × {cluster.name}, {min(cluster.per_node, cluster.gpus)} a node; a rank may take "
        f"{cluster.room / GIB:.1f} of {cluster.memory:g} GiB"
    )
    busy = f"; with expert parallelism, {BUSY_EXPERTS:.0%} more activations in MoE layers for busy experts"
    yield (
        f"Assumed     matmuls at {cluster.efficiency:.0%} of the peak; {device.link:g} GB/s within a node and "
        f"{device.network:g} GB/s between nodes" + busy * bool(model.moe_layers)
    )
    if fixed:
        yield f"Kept        {_spelled(config, fixed)}"
    for key, size in stage_micro_batches(config).items():
        yield f"Kept        {key}={size}"
    if model.depends_on_micro_batch and MICRO_BATCH not in fixed:
        yield f"Kept        {_spelled(config, [MICRO_BATCH])}, since another would change this MoE's results"


def _table(rows: Sequence[tuple[str, Plan]], cluster: Cluster) -> list[str]:
    cells = [["", *_HEADINGS.split(), ""]]
    for label, (config, memory, _, timing, seconds) in rows:
        model, layout, train = config.model, config.parallel, config.train
        peak = cluster.gpus * (cluster.device.fp32 if train.precision == "fp32" else cluster.device.bf16) * 1e12
        is_partial = model.activations_checkpoint_method == "block"
        some = f"{model.activations_checkpoint_num_layers or 1} a stage" if is_partial else None
        row = [
            label,
            f"{layout.tensor}" + " +seq" * layout.sequence,
            f"{layout.pipeline}" + f" × {layout.virtual_pipeline}" * (layout.virtual_pipeline > 1),
            *map(str, (layout.context, layout.expert, layout.data)),
            layout.shard + (f" by {layout.shard_size}" if layout.shard_size else ""),
            str(train.micro_batch_size),
            some or model.activations_checkpoint_granularity or "none",
            f"{memory.total / GIB:,.1f}",
            f"{timing.bubble:.0%}",
            f"{timing.communication:.0%}",
            _time(timing.seconds),
            _time(seconds),
            f"{training_flops(config) * train.global_batch_size * train.seq_length / timing.seconds / peak:.0%}",
            "does not fit" * (memory.total > cluster.room),
        ]
        cells.append(row)
    return aligned(cells, right=[0, *range(9, 15)])


def _details(plan: Plan) -> Iterator[str]:
    rank, *parts = plan.memory
    names = ("weights", "gradients", "optimizer", "activations", "working", "margin for busy experts")
    listed = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in zip(names, parts, strict=True) if size)
    when = f", in the run's {plan.fullest}" if plan.fullest else ""
    yield f"Layout 1 is fullest on pipeline rank {rank}{when}. In GiB: {listed}."
    if sent := [f"{kind} {_size(each.size)}" for kind, each in plan.timing.collectives.items() if each.size]:
        yield f"A GPU sends in each step{' of the first stage' * bool(plan.fullest)}: {', '.join(sent)}."


def _size(size: float) -> str:
    unit, name = next((each for each in ((2**40, "TiB"), (GIB, "GiB")) if size >= each[0]), (2**20, "MiB"))
    return f"{size / unit:,.1f} {name}"


def _time(seconds: float) -> str:
    units = ((86400, "days"), (3600, "h"), (60, "min"), (1, "s"))
    unit, name = next((each for each in units if seconds >= 2 * each[0]), (0.001, "ms"))
    return f"{seconds / unit:,.0f} {name}" if seconds >= 100 * unit else f"{seconds / unit:.3g} {name}"
