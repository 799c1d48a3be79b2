"""The valid layouts of a config on a cluster, each with its estimates."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, Literal, NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.conf.stages import workloads
from shardwright.errors import UserError
from shardwright.launch.checks import check_stages
from shardwright.plan.cluster import Cluster
from shardwright.plan.companions import companion_costs
from shardwright.plan.memory import Memory, PipelineRank, distinct_ranks, memory_of
from shardwright.plan.stages import Sizes
from shardwright.plan.timing import Timing, timing_of
from shardwright.plan.trace import Traces
from shardwright.progress import Progress

LAYOUT = tuple(f"parallel.{option.name}" for option in fields(ParallelConfig))
MICRO_BATCH = "train.micro_batch_size"
RECOMPUTATION = tuple(f"model.activations_checkpoint_{name}" for name in ("granularity", "method", "num_layers"))
SEARCHED = (*LAYOUT, MICRO_BATCH, *RECOMPUTATION)
_ROOMY = 0.8  # A plan that takes more than this share of the memory ranks as if it were slower.
_COST_OF_FULL = 0.08  # One that takes all of it ranks as slower by this share.

RanksByLength = dict[
    int, list[PipelineRank]
]  # Pipeline stages are cut by FLOPs, so they depend on the sequence length.


class Plan(NamedTuple):
    """A config with a whole layout, and its estimated memory and time."""

    config: Config
    memory: Memory  # of the fullest rank, in the stage of the run that needs most
    fullest_stage: str  # that stage's name, which is empty in a run without stages
    timing: Timing  # of a step in the first stage
    seconds: float  # of the whole run

    def fits(self, cluster: Cluster) -> bool:
        return self.memory.total <= cluster.room

    def cost(self, cluster: Cluster) -> float:
        """Return the run's seconds with a penalty for tight memory, since running out costs more than some speed."""
        tightness = max(self.memory.total / cluster.room - _ROOMY, 0) / (1 - _ROOMY)
        return self.seconds * (1 + _COST_OF_FULL * tightness)


def value_of(config: Config, key: str) -> Any:
    """Return the value of a key such as `parallel.tensor`."""
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def fixed_keys(config: Config, given: Collection[str]) -> list[str]:
    """Return the keys of `SEARCHED` that the command line set, by name or by a `parallel` preset."""
    named = [key for key in SEARCHED if key in given or (key in LAYOUT and "parallel" in given)]
    return [key for key in named if key in RECOMPUTATION or value_of(config, key) is not None]


def stage_micro_batches(config: Config) -> dict[str, int]:
    """Return the micro-batch sizes that the run's stages set for themselves, by their keys. A search keeps them."""
    sizes = [stage.get("train", {}).get("micro_batch_size") for stage in config.stages or ()]
    return {f"stages.{number}.{MICRO_BATCH}": size for number, size in enumerate(sizes) if size}


def with_smallest_stage_micro_batches(config: Config) -> tuple[Config, str]:
    """Set the stages' own micro-batch sizes to 1, unless that changes results. Return the config and the overrides."""
    keys = [key for key, size in stage_micro_batches(config).items() if size > 1]
    if not keys or config.model.depends_on_micro_batch or config.train.deterministic:
        return config, ""
    stages = list(config.stages or ())
    for number, stage in enumerate(stages):
        if f"stages.{number}.{MICRO_BATCH}" in keys:
            stages[number] = stage | {"train": stage["train"] | {"micro_batch_size": 1}}
    return replace(config, stages=stages), " ".join(f"{key}=1" for key in keys)


def estimate(config: Config, cluster: Cluster, traces: Traces, ranks_by_length: RanksByLength | None = None) -> Plan:
    """Estimate the memory and time of a valid config that has nothing left to derive."""
    ranks_by_length = ranks_by_length or _ranks_by_length(config, traces)
    plans = []
    for name, steps, workload in workloads(config):
        sizes = Sizes(workload)
        uses = traces.uses(workload)
        ranks = ranks_by_length[workload.train.seq_length]
        memories = [memory_of(sizes, rank, uses) for rank in ranks]
        stages = [stage for rank in ranks for stage in rank.stages]
        saved_by_layer = {number: uses[number].saved for stage in stages for number in stage.layers}
        timing = timing_of(sizes, ranks, saved_by_layer, cluster)
        for companion in companion_costs(workload, cluster, traces):
            memories = [companion.added_to(memory) for memory in memories]
            timing = timing._replace(seconds=timing.seconds + companion.seconds)
        memory = max(memories, key=lambda memory: memory.total)
        # The steps of a batch-size ramp count as parts of a step.
        whole_steps = workload.train.samples_through(steps) / workload.train.global_batch_size
        plans.append(Plan(config, memory, name, timing, timing.seconds * whole_steps))
    fullest = max(plans, key=lambda plan: plan.memory.total)
    return fullest._replace(timing=plans[0].timing, seconds=sum(plan.seconds for plan in plans))


def _ranks_by_length(config: Config, traces: Traces) -> RanksByLength:
    return {workload.train.seq_length: distinct_ranks(workload, traces) for *_, workload in workloads(config)}


class Search:
    """A search over layouts, micro-batch sizes and activation checkpointing.

    The keys in `fixed` keep their values, and so does all that would change the run's results.
    """

    def __init__(self, config: Config, fixed: Collection[str], cluster: Cluster, traces: Traces) -> None:
        if config.model.depends_on_micro_batch:
            config = replace(config, train=replace(config.train, micro_batch_size=config.train.micro_batch_size or 1))
            fixed = [*fixed, MICRO_BATCH]
        self.config = config
        self.fixed = fixed
        self.cluster = cluster
        self.traces = traces
        self.refusals: list[str] = []  # why each invalid layout so far was refused

    def plans(self) -> Iterator[Plan]:
        """Yield for each way to split the GPUs its best plan that fits, or else its smallest."""
        for split in _with_progress(list(self._splits()), self.cluster):
            plans = [plan for layout in self._interleavings(split) for plan in self._plans_of(layout)]
            fitting = [plan for plan in plans if plan.fits(self.cluster)]
            if fitting:
                yield min(fitting, key=lambda plan: plan.cost(self.cluster))
            elif plans:
                yield min(plans, key=lambda plan: plan.memory.total)

    def _choices(self, key: str, values: Sequence[Any]) -> Sequence[Any]:
        """Return the `values` to try for a key, or only the config's own if the key is fixed."""
        return [value_of(self.config, key)] if key in self.fixed else values

    def _splits(self) -> Iterator[ParallelConfig]:
        """Yield the ways to split the GPUs among the kinds of parallelism, each with its shardings."""
        gpus = self.cluster.gpus
        model = self.config.model

        def sizes(key: str, limit: int) -> Sequence[int]:
            # The config's checks would refuse larger sizes too, but take long to word their advice for them.
            return self._choices(key, [size for size in divisors(gpus) if size <= limit])

        tensors = sizes("parallel.tensor", model.num_attention_heads)
        pipelines = sizes("parallel.pipeline", model.num_layers)
        contexts = sizes("parallel.context", model.num_attention_heads)
        for tensor, pipeline, context in itertools.product(tensors, pipelines, contexts):
            data, left_over = divmod(gpus, tensor * pipeline * context)
            if not left_over and data in self._choices("parallel.data", [data]):
                for expert in self._choices("parallel.expert", divisors(math.gcd(model.num_moe_experts, data))):
                    split = ParallelConfig(tensor=tensor, pipeline=pipeline, context=context, data=data, expert=expert)
                    yield from self._shardings(split)

    def _shardings(self, split: ParallelConfig) -> Iterator[ParallelConfig]:
        """Yield `split` with ZeRO-1, with FSDP over all replicas, and with FSDP over those in a node."""
        in_a_node = math.gcd(split.replicas(), max(self.cluster.per_node // split.tensor, 1))
        sizes = [None, in_a_node] if 1 < in_a_node < split.replicas() else [None]
        if "parallel.shard_size" in self.fixed:
            shards = ["full"]
        elif split.pipeline == 1 and split.replicas() > 1:  # A pipeline's many micro-batches do not suit FSDP.
            shards = ["optimizer", "full"]
        else:
            shards = ["optimizer"]
        for shard in self._choices("parallel.shard", shards):
            for size in self._choices("parallel.shard_size", sizes if shard == "full" else [None]):
                yield replace(split, shard=shard, shard_size=size)

    def _interleavings(self, split: ParallelConfig) -> Iterator[ParallelConfig]:
        """Yield `split` with each valid number of virtual stages."""
        layers = self.config.model.num_layers
        virtuals = divisors(layers // split.pipeline or 1) if split.pipeline > 1 else [1]
        for virtual in self._choices("parallel.virtual_pipeline", virtuals):
            # Sequence parallelism saves memory for the same collectives, so it is on wherever it is valid.
            for sequence in self._choices("parallel.sequence", [True, False] if split.tensor > 1 else [False]):
                layout = replace(split, virtual_pipeline=virtual, sequence=sequence)
                first_try = self._config_with(layout, self._micro_batches(layout)[0], self._recomputations(layout)[0])
                if self._is_valid(first_try):
                    yield layout
                    break
            else:
                return  # More virtual stages would not be valid either.

    def _micro_batches(self, layout: ParallelConfig) -> Sequence[int]:
        """Return the micro-batch sizes that divide the global batch on a layout, smallest first."""
        unit = (layout.data or 1) * (layout.pipeline if layout.virtual_pipeline > 1 else 1)
        return self._choices(MICRO_BATCH, divisors(self.config.train.global_batch_size // unit or 1))

    def _recomputations(self, layout: ParallelConfig) -> list[ModelConfig]:
        """Return the model with each kind of activation checkpointing, from the least work to the least memory."""
        model = self.config.model
        if set(RECOMPUTATION) & set(self.fixed):  # The three keys make one choice.
            return [model]
        layers = math.ceil(model.num_layers / layout.pipeline) // layout.virtual_pipeline
        models = [_with_recomputation(model, None)]
        if not model.has_fused_attention:  # A fused kernel keeps no scores anyway.
            models.append(_with_recomputation(model, "selective"))
        elif self.config.train.compile is not False:
            models.append(_with_recomputation(model, "pointwise"))
        for count in sorted({layers * eighths // 8 for eighths in (1, 2, 4, 6)} - {0}):
            models.append(_with_recomputation(model, "full", layers_per_stage=count))
        return [*models, _with_recomputation(model, "full")]

    def _plans_of(self, layout: ParallelConfig) -> Iterator[Plan]:
        """Yield plans for growing micro-batch sizes, until one does not fit at all.

        Each size gets more and more recomputation until it leaves room to spare, and the next size starts from there.
        """
        models = self._recomputations(layout)
        ranks: RanksByLength = {}
        for size in self._micro_batches(layout):
            while True:
                config = self._config_with(layout, size, models[0])
                if not self._is_valid(config):
                    break
                ranks = ranks or _ranks_by_length(config, self.traces)
                plan = estimate(config, self.cluster, self.traces, ranks)
                yield plan
                if plan.memory.total <= self.cluster.room * (_ROOMY if len(models) > 1 else 1):
                    break
                if len(models) == 1:
                    return
                fits_without_activations = plan.memory.total - plan.memory.activations <= self.cluster.room
                models = models[1:] if fits_without_activations else models[-1:]

    def _config_with(self, layout: ParallelConfig, micro_batch_size: int, model: ModelConfig) -> Config:
        train = replace(self.config.train, micro_batch_size=micro_batch_size)
        return replace(self.config, model=model, parallel=layout, train=train)

    def _is_valid(self, config: Config) -> bool:
        try:
            check_stages(config)
        except UserError as error:
            self.refusals.append(str(error))
            return False
        return True


def _with_recomputation(
    model: ModelConfig,
    granularity: Literal["pointwise", "selective", "full"] | None,
    layers_per_stage: int | None = None,
) -> ModelConfig:
    return replace(
        model,
        activations_checkpoint_granularity=granularity,
        activations_checkpoint_method="block" if layers_per_stage else None,
        activations_checkpoint_num_layers=layers_per_stage,
    )


def _with_progress(splits: Sequence[ParallelConfig], cluster: Cluster) -> Iterator[ParallelConfig]:
    with Progress(len(splits)) as progress:
        for done, split in enumerate(splits):
            progress.update(done, f"Trying way {done + 1} of {len(splits)} to split {cluster.gpus} GPUs")
            yield split


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
