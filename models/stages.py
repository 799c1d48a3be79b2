"""Which layers each pipeline stage of a run gets: those that balance the ranks' FLOPs. No torch here."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise

from shardwright.conf.schema import Config
from shardwright.models.flops import layer_flops, output_flops


def stage_layers(config: Config) -> list[range]:
    """Stage s runs on pipeline rank s mod `parallel.pipeline`."""
    model, layout = config.model, config.parallel
    costs = [layer_flops(config, number) for number in range(model.num_layers)]
    costs[0] += model.hidden_size  # the embedding, which only looks rows up
    costs[-1] += output_flops(config)
    return [range(*ends) for ends in pairwise(balanced_cuts(tuple(costs), layout.pipeline, layout.virtual_pipeline))]


@lru_cache(maxsize=256)
def balanced_cuts(costs: tuple[int, ...], ranks: int, virtual: int) -> list[int]:
    """Where each stage starts, and the last ends. From an even split, a stage hands a layer on while that helps."""
    count, before = ranks * virtual, list(accumulate(costs, initial=0))

    def loads(cuts: list[int]) -> tuple[list[int], list[int]]:
        stages = [before[stop] - before[start] for start, stop in pairwise(cuts)]
        return [sum(stages[rank::ranks]) for rank in range(ranks)], stages

    def badness(cuts: list[int]) -> tuple[object, ...]:
        """The busiest ranks count most. Where all else is equal, earlier ranks get less: they hold more activations."""
        by_rank, stages = loads(cuts)
        return sorted(by_rank, reverse=True), sum(stage**2 for stage in stages), by_rank

    cuts = [math.ceil(len(costs) * stage / count) for stage in range(count + 1)]
    while True:
        by_rank = loads(cuts)[0]
        moves = [
            [cut + (taker < n <= giver) - (giver < n <= taker) for n, cut in enumerate(cuts)]
            for giver in range(by_rank.index(max(by_rank)), count, ranks)
            for taker in range(count)
            if cuts[giver + 1] - cuts[giver] > 1
        ]
        if (best := min([cuts, *moves], key=badness)) == cuts:
            return cuts
        cuts = best
