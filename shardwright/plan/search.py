"""The valid layouts of a config on a cluster, each with its estimates."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.conf.stages import workloads
from shardwright.errors import UserError
from shardwright.launch.checks import check_stages
from shardwright.plan.cluster import Cluster
from shardwright.plan.memory import Memory, Rank, distinct_ranks, memory_of
from shardwright.plan.stages import Sizes
from shardwright.plan.timing import Timing, timing_of
from shardwright.plan.trace import Traces
from shardwright.progress import Progress

LAYOUT = tuple(f"parallel.{option.name}" for option in fields(ParallelConfig))
MICRO_BATCH = "train.micro_batch_size"
RECOMPUTATION = tuple(f"model.activations_checkpoint_{name}" for name in ("granularity", "method", "num_layers"))
SEARCHED = (*LAYOUT, MICRO_BATCH, *RECOMPUTATION)
# Beyond this share of its room a plan ranks as if it were slower: by that much when it is full.
_ROOMY, _COST_OF_FULL = 0.8, 0.08

Ranks = dict[int, list[Rank]]  # by sequence length, since pipeline stages are cut by FLOPs


class Plan(NamedTuple):
    config: Config
    memory: Memory  # of the fullest rank, in the stage of the run that needs most
    fullest: str  # that stage's name
    timing: Timing  # of a step in the first stage
    seconds: float  # of the whole run

    def cost(self, cluster: Cluster) -> float:
        """For ranking. Running out of memory costs more than a few percent of speed."""
        tightness = max(self.memory.total / cluster.room - _ROOMY, 0) / (1 - _ROOMY)
        return self.seconds * (1 + _COST_OF_FULL * tightness)


def value_of(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def fixed_keys(config: Config, given: Collection[str]) -> list[str]:
    """Those of `SEARCHED` that the command line set, by name or by a `parallel` preset."""
    named = [key for key in SEARCHED if key in given or (key in LAYOUT and "parallel" in given)]
    return [key for key in named if key in RECOMPUTATION or value_of(config, key) is not None]


def stage_micro_batches(config: Config) -> dict[str, int]:
    """By their keys, the sizes that stages set for themselves. A search keeps them."""
    sizes = [stage.get("train", {}).get("micro_batch_size") for stage in config.stages or ()]
    return {f"stages.{number}.{MICRO_BATCH}": size for number, size in enumerate(sizes) if size}


def with_smallest_stage_micro_batches(config: Config) -> tuple[Config, str]:
    """With those sizes at 1, and the overrides for that. There are none where it would change results."""
    keys = [key for key, size in stage_micro_batches(config).items() if size > 1]
    if not keys or config.model.depends_on_micro_batch or config.train.deterministic:
        return config, ""
    stages = [
        stage | {"train": stage["train"] | {"micro_batch_size": 1}} if f"stages.{n}.{MICRO_BATCH}" in keys else stage
        for n, stage in enumerate(config.stages or ())
    ]
    return replace(config, stages=stages), " ".join(f"{key}=1" for key in keys)


def estimate(config: Config, cluster: Cluster, traces: Traces, ranks: Ranks | None = None) -> Plan:
    """For a valid config with nothing left to derive."""
    plans, ranks = [], ranks or _ranks_by_length(config, traces)
    for name, steps, each in workloads(config):
        sizes, uses, its = Sizes(each), traces.uses(each), ranks[each.train.seq_length]
        memory = max((memory_of(sizes, rank, uses) for rank in its), key=lambda memory: memory.total)
        layers = {number: uses[number].saved for rank in its for stage in rank.stages for number in stage.layers}
        timing = timing_of(sizes, its, layers, cluster)
        whole_steps = each.train.samples_through(steps) / each.train.global_batch_size  # a ramp's are shorter
        plans.append(Plan(config, memory, name, timing, timing.seconds * whole_steps))
    fullest = max(plans, key=lambda plan: plan.memory.total)
    return fullest._replace(timing=plans[0].timing, seconds=sum(plan.seconds for plan in plans))


def _ranks_by_length(config: Config, traces: Traces) -> Ranks:
    return {each.train.seq_length: distinct_ranks(each, traces) for *_, each in workloads(config)}


class Search:
    """Keys in `fixed` keep their values, and so does all that changes results."""

    def __init__(self, config: Config, fixed: Collection[str], cluster: Cluster, traces: Traces) -> None:
        if config.model.depends_on_micro_batch:
            config = replace(config, train=replace(config.train, micro_batch_size=config.train.micro_batch_size or 1))
            fixed = [*fixed, MICRO_BATCH]
        self.config, self.fixed, self.cluster, self.traces = config, fixed, cluster, traces
        self.refusals: list[str] = []

    def plans(self) -> Iterator[Plan]:
        """For each way to split the GPUs, its best plan that fits, or else its smallest."""
        for split in _with_progress(list(self._splits()), self.cluster):
            plans = [plan for layout in self._interleavings(split) for plan in self._plans_of(layout)]
            if fitting := [plan for plan in plans if plan.memory.total <= self.cluster.room]:
                yield min(fitting, key=lambda plan: plan.cost(self.cluster))
            elif plans:
                yield min(plans, key=lambda plan: plan.memory.total)

    def _choices(self, key: str, values: Sequence[Any]) -> Sequence[Any]:
        return [value_of(self.config, key)] if key in self.fixed else values

    def _splits(self) -> Iterator[ParallelConfig]:
        gpus, model = self.cluster.gpus, self.config.model
        # `check` would refuse larger ones too, but takes long to word its advice for them.
        most = {"tensor": model.num_attention_heads, "pipeline": model.num_layers, "context": model.num_attention_heads}
        sizes = (self._choices(f"parallel.{name}", [n for n in divisors(gpus) if n <= most[name]]) for name in most)
        for tensor, pipeline, context in itertools.product(*sizes):
            data, left_over = divmod(gpus, tensor * pipeline * context)
            if not left_over and data in self._choices("parallel.data", [data]):
                for expert in self._choices("parallel.expert", divisors(math.gcd(model.num_moe_experts, data))):
                    split = ParallelConfig(tensor=tensor, pipeline=pipeline, context=context, data=data, expert=expert)
                    yield from self._shardings(split)

    def _shardings(self, split: ParallelConfig) -> Iterator[ParallelConfig]:
        """Full sharding is over all replicas, or those in a node. A pipeline's many micro-batches do not suit it."""
        in_a_node = math.gcd(split.replicas(), max(self.cluster.per_node // split.tensor, 1))
        sizes = [None, in_a_node] if 1 < in_a_node < split.replicas() else [None]
        shards = ["optimizer", "full"] if split.pipeline == 1 < split.replicas() else ["optimizer"]
        for shard in self._choices("parallel.shard", ["full"] if "parallel.shard_size" in self.fixed else shards):
            for size in self._choices("parallel.shard_size", sizes if shard == "full" else [None]):
                yield replace(split, shard=shard, shard_size=size)

    def _interleavings(self, split: ParallelConfig) -> Iterator[ParallelConfig]:
        layers = self.config.model.num_layers
        virtuals = divisors(layers // split.pipeline or 1) if split.pipeline > 1 else [1]
        for virtual in self._choices("parallel.virtual_pipeline", virtuals):
            # Sequence parallelism saves memory for the same collectives, so it is on wherever it is valid.
            for sequence in self._choices("parallel.sequence", [True, False] if split.tensor > 1 else [False]):
                layout = replace(split, virtual_pipeline=virtual, sequence=sequence)
                if self._is_valid(self._with(layout, self._micro_batches(layout)[0], self._recomputations(layout)[0])):
                    yield layout
                    break
            else:
                return  # more stages mend nothing

    def _micro_batches(self, layout: ParallelConfig) -> Sequence[int]:
        unit = (layout.data or 1) * (layout.pipeline if layout.virtual_pipeline > 1 else 1)
        return self._choices(MICRO_BATCH, divisors(self.config.train.global_batch_size // unit or 1))

    def _recomputations(self, layout: ParallelConfig) -> list[ModelConfig]:
        """From the least work to the least memory."""
        model = self.config.model
        if set(RECOMPUTATION) & set(self.fixed):  # the three make one choice
            return [model]
        layers = math.ceil(model.num_layers / layout.pipeline) // layout.virtual_pipeline
        some = sorted({layers * eighths // 8 for eighths in (1, 2, 4, 6)} - {0})
        selective = [("selective", None, None)] * (not model.has_fused_attention)  # a fused kernel keeps no scores
        ways = [(None, None, None), *selective, *(("full", "block", n) for n in some)]
        names = [key.removeprefix("model.") for key in RECOMPUTATION]
        return [replace(model, **dict(zip(names, way, strict=True))) for way in (*ways, ("full", None, None))]  # type: ignore[arg-type]

    def _plans_of(self, layout: ParallelConfig) -> Iterator[Plan]:
        """Each micro-batch size with as much recomputation as leaves room to spare, until one does not fit at all."""
        models, ranks = self._recomputations(layout), Ranks()
        for size in self._micro_batches(layout):
            while self._is_valid(config := self._with(layout, size, models[0])):
                ranks = ranks or _ranks_by_length(config, self.traces)
                yield (plan := estimate(config, self.cluster, self.traces, ranks))
                if plan.memory.total <= self.cluster.room * (_ROOMY if len(models) > 1 else 1):
                    break
                if len(models) == 1:
                    return
                is_hopeless = plan.memory.total - plan.memory.activations > self.cluster.room
                models = models[-1:] if is_hopeless else models[1:]

    def _with(self, layout: ParallelConfig, size: int, model: ModelConfig) -> Config:
        train = replace(self.config.train, micro_batch_size=size)
        return replace(self.config, model=model, parallel=layout, train=train)

    def _is_valid(self, config: Config) -> bool:
        try:
            check_stages(config)
        except UserError as error:
            self.refusals.append(str(error))
            return False
        return True


def _with_progress(splits: Sequence[ParallelConfig], cluster: Cluster) -> Iterator[ParallelConfig]:
    with Progress(len(splits)) as progress:
        for done, split in enumerate(splits):
            progress.update(done, f"Trying way {done + 1} of {len(splits)} to split {cluster.gpus} GPUs")
            yield split


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
