"""A rank's memory at the fullest moment of its pipeline schedule."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from shardwright.conf.schema import Config
from shardwright.plan.stages import Sizes, StageLayers
from shardwright.plan.state import StateBytes, StateCounter
from shardwright.plan.trace import EMBEDDING, LOSS, MASKS, Traces, Use

# A trace does not see the workspaces of cuBLAS and cuBLASLt.
_WORKSPACES = 34 << 20
# Nor does it see the allocator's rounding, or the tensors that the compiler keeps where it could compute them again.
# They are taken as this share of the activations.
_UNSEEN = 0.06
# An MoE layer's activations are assumed to grow by this share on the rank whose experts get the most tokens.
BUSY_EXPERTS = 0.3


class PipelineRank(NamedTuple):
    """The first of the `alike` pipeline ranks that have these stages. The later ones hold fewer micro-batches."""

    number: int
    alike: int
    stages: tuple[StageLayers, ...]
    state: StateBytes


class Memory(NamedTuple):
    """The peak memory of a pipeline rank, in bytes."""

    rank: int
    weights: int
    gradients: int
    optimizer: int
    activations: float  # saved for the backward pass
    working: float  # what else is alive at that moment
    margin: float = 0.0  # for unevenly loaded experts

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.working + self.margin


def distinct_ranks(config: Config, traces: Traces) -> list[PipelineRank]:
    """Return the pipeline ranks that differ in their stages or state. They are the same for any micro-batch size."""
    sizes = Sizes(config)
    counter = StateCounter(sizes, traces)
    contents = [(sizes.stages(rank), counter.of_rank(rank)) for rank in range(config.parallel.pipeline)]
    return [
        PipelineRank(contents.index((stages, state)), alike, stages, state)
        for (stages, state), alike in Counter(contents).items()
    ]


def memory_of(sizes: Sizes, rank: PipelineRank, uses: Mapping[Hashable, Use]) -> Memory:
    """Estimate a rank's peak memory, from the traced memory of each part of the model."""
    memory = _with_even_experts(sizes, rank, uses)
    if sizes.layout.expert == 1:  # A rank then has all experts, however the tokens choose among them.
        return memory
    busy_uses = dict(uses)
    moe_layers = sizes.spec.moe_layers
    for part, use in uses.items():
        if part in moe_layers:
            busy_uses[part] = Use(round(use.saved * (1 + BUSY_EXPERTS)), round(use.peak * (1 + BUSY_EXPERTS)))
    return memory._replace(margin=_with_even_experts(sizes, rank, busy_uses).total - memory.total)


def _with_even_experts(sizes: Sizes, rank: PipelineRank, uses: Mapping[Hashable, Use]) -> Memory:
    state = rank.state
    by_stage = {stage: _stage_use(sizes, stage, uses) for stage in set(rank.stages)}
    saved = [by_stage[stage].saved for stage in rank.stages]
    activations = _peak_in_flight(sizes, rank.number, saved)

    # A stage's output is not saved for its backward pass, but is kept until its gradient comes back.
    with_outputs = [by_stage[stage].saved + (0 if stage.is_last else sizes.between_stages) for stage in rank.stages]
    working = _peak_in_flight(sizes, rank.number, with_outputs) - activations
    working += max(use.peak - use.saved for use in by_stage.values())
    if sizes.layout.pipeline > 1:  # An input and a gradient arrive, and a gradient leaves.
        working += 3 * sizes.between_stages
    working += _UNSEEN * (activations + working) + _WORKSPACES + sizes.batch_bytes + state.gathered

    # The peak may instead lie in the update, when there are no activations.
    working = max(working, state.updating + _WORKSPACES - activations)
    if sizes.layout.shard != "full":  # At the start, the weights exist twice while they move into the buffers.
        working = max(working, state.weights - state.optimizer - activations)
    return Memory(rank.number, state.weights, state.gradients, state.optimizer, activations, working)


def _stage_use(sizes: Sizes, stage: StageLayers, uses: Mapping[Hashable, Use]) -> Use:
    """Return the memory of one micro-batch in a stage."""
    recomputed_groups, kept_layers = sizes.recomputed(stage)
    parts = [uses[EMBEDDING] if stage.is_first else Use(sizes.between_stages, sizes.between_stages), uses[MASKS]]
    for group in recomputed_groups:
        # Only a group's output is kept, which with RETRO's encoder includes the encoded neighbours.
        has_encoder = set(group) & set(sizes.spec.retrieval_layers[:1])
        output = sizes.between_stages if has_encoder else sizes.stream
        parts.append(Use(output, output + _one_after_another([uses[number] for number in group]).peak))
    parts += [uses[number] for number in kept_layers]
    # The output of an earlier stage is taken off here, because the caller counts it as working memory.
    parts.append(uses[LOSS] if stage.is_last else Use(-sizes.stream, 0))
    return _one_after_another(parts)


def _one_after_another(parts: Sequence[Use]) -> Use:
    """Combine the memory of parts that run in this order, each on top of what the earlier ones have saved."""
    saved = peak = 0
    for part in parts:
        peak = max(peak, saved + part.peak)
        saved += part.saved
    return Use(saved, peak)


def _peak_in_flight(sizes: Sizes, rank: int, saved: Sequence[float]) -> float:
    """Return the most bytes that a rank holds in megatron-core's 1F1B schedules.

    `saved` has the bytes that one micro-batch leaves behind in each of the rank's stages.
    """
    pipeline = sizes.layout.pipeline
    virtual = len(saved)
    passes = sizes.micro_batches * virtual
    later_ranks = pipeline - rank - 1
    warm_up = later_ranks if virtual == 1 else 2 * later_ranks + (virtual - 1) * pipeline
    in_flight = min(1 + warm_up, passes)
    if len(set(saved)) == 1:
        return in_flight * saved[0]
    # A stage takes `pipeline` micro-batches in turn. After the warm-up, backward and forward passes alternate.
    order = [size for size in saved for _ in range(pipeline)]
    current = peak = sum(order[number % len(order)] for number in range(in_flight))
    for number in range(min(passes - in_flight, len(order))):
        current += order[(in_flight + number) % len(order)] - order[-1 - number]
        peak = max(peak, current)
    return peak
