"""How `shardwright plan` prints its assumptions, its table of layouts, and the details of the best one."""

from collections.abc import Iterator, Sequence

from shardwright.conf.advice import spell
from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.conf.stages import workloads
from shardwright.models.flops import training_flops
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.memory import BUSY_EXPERTS
from shardwright.plan.search import MICRO_BATCH, Plan, stage_micro_batches, value_of
from shardwright.plan.state import model_size
from shardwright.progress import quantity
from shardwright.report.table import aligned

_LAYOUT_COLUMNS = ("tensor", "pipeline", "context", "expert", "data", "shard", "micro", "recompute")
_ESTIMATE_COLUMNS = ("GiB", "bubble", "comm.", "step", "run", "MFU")


def spelled(config: Config, keys: Sequence[str]) -> str:
    """Return these keys' values as overrides for the command line."""
    return " ".join(f"{key}={spell(value_of(config, key))}" for key in keys)


def heading_lines(config: Config, fixed: Sequence[str], cluster: Cluster) -> Iterator[str]:
    """Yield the lines on the model, the cluster, the assumed rates, and the keys that the search has kept."""
    model = config.model
    size = model_size(config)
    steps = " and ".join(
        f"{count:,} steps of {workload.train.global_batch_size} × {workload.train.seq_length}"
        for _, count, workload in workloads(config)
    )
    yield f"Model       {quantity(size.parameters)} parameters; {steps} tokens in {config.train.precision}"

    disk = size.checkpoint_bytes * _checkpoints_on_disk(config)
    yield f"Checkpoint  {_size(size.checkpoint_bytes)} on any layout; the disk needs {_size(disk)}"
    yield (
        f"Cluster     {cluster.gpus} × {cluster.name}, {min(cluster.per_node, cluster.gpus)} a node; a rank may take "
        f"{cluster.room / GIB:.1f} of {cluster.memory:g} GiB"
    )

    assumed = (
        f"matmuls at {cluster.efficiency:.0%} of the peak; {cluster.device.link:g} GB/s within a node and "
        f"{cluster.device.network:g} GB/s between nodes"
    )
    if model.has_experts:
        assumed += f"; with expert parallelism, {BUSY_EXPERTS:.0%} more activations in MoE layers for busy experts"
    yield f"Assumed     {assumed}"

    if fixed:
        yield f"Kept        {spelled(config, fixed)}"
    for key, micro_batch_size in stage_micro_batches(config).items():
        yield f"Kept        {key}={micro_batch_size}"
    if model.depends_on_micro_batch and MICRO_BATCH not in fixed:
        yield f"Kept        {spelled(config, [MICRO_BATCH])}, since another would change this MoE's results"


def _checkpoints_on_disk(config: Config) -> int:
    """Count the most checkpoints that the run has at once, with the one that is being written."""
    every = config.checkpoint.milestone_every
    milestones = config.train.steps // every if every else 0
    stage_ends = len((config.stages or [])[:-1])  # The checkpoint at a stage's end stays too.
    return config.checkpoint.keep + 1 + milestones + stage_ends


def table_lines(plans: dict[str, Plan], cluster: Cluster) -> list[str]:
    """Return a table with a row for each plan, under its label."""
    rows = [["", *_LAYOUT_COLUMNS, *_ESTIMATE_COLUMNS, ""]]
    for label, plan in plans.items():
        verdict = "" if plan.fits(cluster) else "does not fit"
        rows.append([label, *_layout_cells(plan.config), *_estimate_cells(plan, cluster), verdict])
    first_estimate = 1 + len(_LAYOUT_COLUMNS)
    return aligned(rows, right=[0, *range(first_estimate, first_estimate + len(_ESTIMATE_COLUMNS))])


def _layout_cells(config: Config) -> list[str]:
    layout = config.parallel
    return [
        f"{layout.tensor} +seq" if layout.sequence else str(layout.tensor),
        f"{layout.pipeline} × {layout.virtual_pipeline}" if layout.virtual_pipeline > 1 else str(layout.pipeline),
        str(layout.context),
        str(layout.expert),
        str(layout.data),
        f"{layout.shard} by {layout.shard_size}" if layout.shard_size else layout.shard,
        str(config.train.micro_batch_size),
        _recomputation(config.model),
    ]


def _recomputation(model: ModelConfig) -> str:
    if model.activations_checkpoint_method == "block":
        return f"{model.activations_checkpoint_num_layers or 1} a stage"
    return model.activations_checkpoint_granularity or "none"


def _estimate_cells(plan: Plan, cluster: Cluster) -> list[str]:
    train = plan.config.train
    step_flops = training_flops(plan.config) * train.global_batch_size * train.seq_length
    peak_flops = cluster.gpus * (cluster.device.fp32 if train.precision == "fp32" else cluster.device.bf16) * 1e12
    return [
        f"{plan.memory.total / GIB:,.1f}",
        f"{plan.timing.bubble:.0%}",
        f"{plan.timing.communication:.0%}",
        _duration(plan.timing.seconds),
        _duration(plan.seconds),
        f"{step_flops / plan.timing.seconds / peak_flops:.0%}",
    ]


def detail_lines(plan: Plan) -> Iterator[str]:
    """Yield what fills the first layout's fullest rank, and what its GPUs send."""
    memory = plan.memory
    parts = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer": memory.optimizer,
        "activations": memory.activations,
        "working": memory.working,
        "margin for busy experts": memory.margin,
    }
    listed = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in parts.items() if size)
    when = f", in the run's {plan.fullest_stage}" if plan.fullest_stage else ""
    yield f"Layout 1 is fullest on pipeline rank {memory.rank}{when}. In GiB: {listed}."

    collectives = plan.timing.collectives
    sent = [f"{kind} {_size(collective.size)}" for kind, collective in collectives.items() if collective.size]
    if sent:
        step = "each step of the first stage" if plan.fullest_stage else "each step"
        yield f"A GPU sends in {step}: {', '.join(sent)}."


def _size(size: float) -> str:
    for unit, name in ((2**40, "TiB"), (GIB, "GiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 2**20:,.1f} MiB"


def _duration(seconds: float) -> str:
    """Spell a time in the largest unit of which it has at least two."""
    units = {"days": 86400, "h": 3600, "min": 60, "s": 1, "ms": 0.001}
    name = next((name for name, unit in units.items() if seconds >= 2 * unit), "ms")
    count = seconds / units[name]
    return f"{count:,.0f} {name}" if count >= 100 else f"{count:.3g} {name}"
