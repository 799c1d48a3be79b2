"""Which layers each pipeline stage gets, so that the ranks' FLOPs are balanced. Nothing here imports torch."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise

from shardwright.conf.schema import Config
from shardwright.models.flops import layer_flops, output_flops
from shardwright.models.spec import model_spec


def stage_layers(config: Config) -> list[range]:
    """Return the layers of each stage. Stage s runs on pipeline rank s mod `parallel.pipeline`."""
    spec = model_spec(config.model)
    costs = [layer_flops(spec, layer, config) for layer in spec.layers]
    costs[0] += spec.model.hidden_size  # The embedding only looks rows up.
    costs[-1] += output_flops(spec, config)
    cuts = balanced_cuts(tuple(costs), config.parallel.pipeline, config.parallel.virtual_pipeline)
    return [range(start, stop) for start, stop in pairwise(cuts)]


@lru_cache(maxsize=256)
def balanced_cuts(costs: tuple[int, ...], ranks: int, stages_per_rank: int) -> list[int]:
    """Return the first layer of each stage, followed by the number of layers.

    The search starts from an even split, and moves one layer at a time away from the busiest rank while that helps.
    """
    stages = ranks * stages_per_rank
    cost_before = list(accumulate(costs, initial=0))

    def stage_costs(cuts: list[int]) -> list[int]:
        return [cost_before[stop] - cost_before[start] for start, stop in pairwise(cuts)]

    def rank_costs(cuts: list[int]) -> list[int]:
        by_stage = stage_costs(cuts)
        return [sum(by_stage[rank::ranks]) for rank in range(ranks)]

    def imbalance(cuts: list[int]) -> tuple[object, ...]:
        """The busiest ranks count most. Where all else is equal, earlier ranks get less: they hold more activations."""
        by_rank = rank_costs(cuts)
        return sorted(by_rank, reverse=True), sum(cost**2 for cost in stage_costs(cuts)), by_rank

    cuts = [math.ceil(len(costs) * stage / stages) for stage in range(stages + 1)]
    while True:
        by_rank = rank_costs(cuts)
        busiest = by_rank.index(max(by_rank))
        givers = [stage for stage in range(busiest, stages, ranks) if cuts[stage + 1] - cuts[stage] > 1]
        candidates = [_with_layer_moved(cuts, giver, taker) for giver in givers for taker in range(stages)]
        best = min([cuts, *candidates], key=imbalance)
        if best == cuts:
            return cuts
        cuts = best


def _with_layer_moved(cuts: list[int], giver: int, taker: int) -> list[int]:
    """Make the stage `giver` one layer shorter and the stage `taker` one longer, by shifting the cuts between them."""
    moved = list(cuts)
    for stage in range(min(giver, taker) + 1, max(giver, taker) + 1):
        moved[stage] += 1 if taker < giver else -1
    return moved
