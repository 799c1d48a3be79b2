"""A rank's memory at the fullest moment of its pipeline schedule."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from shardwright.conf.schema import Config
from shardwright.plan.stages import Sizes, StageLayers
from shardwright.plan.state import StateBytes, state_of
from shardwright.plan.trace import EMBEDDING, LOSS, MASKS, Traces, Use

# What a trace does not see: the workspaces of cuBLAS and cuBLASLt; and as a share of the activations, the allocator's
# rounding and the tensors that the compiler keeps where it could compute them again.
_WORKSPACES, _UNSEEN = 34 << 20, 0.06
BUSY_EXPERTS = 0.3  # assumed: by so much an MoE layer's activations grow on the rank whose experts get the most tokens


class Rank(NamedTuple):
    """The first of the `alike` pipeline ranks that have these stages. The later ones hold fewer micro-batches."""

    number: int
    alike: int
    stages: tuple[StageLayers, ...]
    state: StateBytes


class Memory(NamedTuple):
    """In bytes."""

    rank: int
    weights: int
    gradients: int
    optimizer: int
    activations: float  # saved for the backward pass
    working: float  # what else is alive at that moment
    margin: float = 0.0  # for unevenly loaded experts

    @property
    def total(self) -> float:
        return sum(self[1:])


def distinct_ranks(config: Config, traces: Traces) -> list[Rank]:
    """They are the same for any micro-batch size."""
    sizes = Sizes(config)
    ranks = [(sizes.stages(rank), state_of(sizes, traces, rank)) for rank in range(config.parallel.pipeline)]
    return [Rank(ranks.index(each), ranks.count(each), *each) for each in dict.fromkeys(ranks)]


def _with_even_experts(sizes: Sizes, rank: Rank, uses: Mapping[Hashable, Use]) -> Memory:
    by_stage = {stage: _use_of(sizes, stage, uses) for stage in set(rank.stages)}
    saved = [by_stage[stage].saved for stage in rank.stages]
    # A stage's output is not saved for its backward pass, and is kept until its gradient comes back.
    outputs = [0 if stage.is_last else sizes.between_stages for stage in rank.stages]
    activations = _peak(sizes, rank.number, saved)
    working = _peak(sizes, rank.number, [a + b for a, b in zip(saved, outputs, strict=True)]) - activations
    working += max(use.peak - use.saved for use in by_stage.values())
    if sizes.layout.pipeline > 1:  # an input and a gradient that arrive, and a gradient that leaves
        working += 3 * sizes.between_stages
    working += _UNSEEN * (activations + working) + _WORKSPACES + sizes.batch_bytes + rank.state.gathered
    working = max(working, rank.state.updating + _WORKSPACES - activations)
    if sizes.layout.shard != "full":  # at the start, the weights exist twice while they move into the buffers
        working = max(working, rank.state.weights - rank.state.optimizer - activations)
    return Memory(rank.number, *rank.state[:3], activations, working)


def memory_of(sizes: Sizes, rank: Rank, uses: Mapping[Hashable, Use]) -> Memory:
    memory = _with_even_experts(sizes, rank, uses)
    if sizes.layout.expert == 1:  # a rank then has all experts, however the tokens choose among them
        return memory
    busy = {
        part: Use(*(round(size * (1 + BUSY_EXPERTS)) for size in use)) if part in sizes.model.moe_layers else use
        for part, use in uses.items()
    }
    return memory._replace(margin=_with_even_experts(sizes, rank, busy).total - memory.total)


def _use_of(sizes: Sizes, stage: StageLayers, uses: Mapping[Hashable, Use]) -> Use:
    """Of one micro-batch in a stage."""
    groups, kept = sizes.recomputed(stage)
    parts = [uses[EMBEDDING] if stage.is_first else Use(sizes.between_stages, sizes.between_stages), uses[MASKS]]
    for group in groups:  # only its result is kept, and RETRO's encoded neighbours
        result = sizes.between_stages if set(group) & set(sizes.model.retrieval_layers[:1]) else sizes.stream
        parts.append(Use(result, result + _in_turn([uses[number] for number in group]).peak))
    parts += [uses[number] for number in kept]
    return _in_turn([*parts, uses[LOSS] if stage.is_last else Use(-sizes.stream, 0)])  # less its output


def _in_turn(parts: Sequence[Use]) -> Use:
    saved = peak = 0
    for part in parts:
        saved, peak = saved + part.saved, max(peak, saved + part.peak)
    return Use(saved, peak)


def _peak(sizes: Sizes, rank: int, saved: Sequence[float]) -> float:
    """Over megatron-core's schedules: the most bytes of stages that each save that much."""
    pipeline, virtual = sizes.layout.pipeline, len(saved)
    passes, later = sizes.micro_batches * virtual, pipeline - rank - 1
    held = min(1 + (later if virtual == 1 else 2 * later + (virtual - 1) * pipeline), passes)
    if len(set(saved)) == 1:
        return held * saved[0]
    # A stage takes `pipeline` micro-batches in turn. After the warm-up, backward and forward passes alternate.
    order = [each for each in saved for _ in range(pipeline)]
    now = peak = sum(order[number % len(order)] for number in range(held))
    for number in range(min(passes - held, len(order))):
        now += order[(held + number) % len(order)] - order[-1 - number]
        peak = max(peak, now)
    return peak
