"""What a recipe's frozen companion models add to a step's memory and time."""

from shardwright.conf.schema import Config
from shardwright.plan.cluster import Cluster
from shardwright.plan.memory import Memory, distinct_ranks
from shardwright.plan.stages import Sizes
from shardwright.plan.state import StateCounter
from shardwright.plan.timing import timing_of
from shardwright.plan.trace import Traces

_FORWARD_SHARE = 1 / 3  # A forward pass takes this share of the time of a forward and a backward pass.


class CompanionCost:
    """The cost of one companion, whose `config` is one of `Config.companion_configs()`."""

    def __init__(self, config: Config, cluster: Cluster, traces: Traces) -> None:
        self._sizes = Sizes(config)
        self._state = StateCounter(self._sizes, traces)
        uses = traces.uses(config)
        ranks = distinct_ranks(config, traces)
        kinds = {kind for rank in ranks for stage in rank.stages for kind in stage.layers}
        self._largest_block = max(uses[kind].peak for kind in kinds)
        saved_bytes = {kind: uses[kind].saved for kind in kinds}
        self.seconds = _FORWARD_SHARE * timing_of(self._sizes, ranks, saved_bytes, cluster).seconds

    def added_to(self, memory: Memory) -> Memory:
        """Return a rank's peak memory with the companion's share."""
        sizes = self._sizes
        state = self._state.of_rank(memory.rank)
        weights = state.weights
        hidden_states = 0
        if memory.rank == sizes.layout.pipeline - 1:
            hidden_states = sizes.micro_batches * sizes.stream_tokens * sizes.model.hidden_size * sizes.element
            if sizes.layout.shard == "full":  # The output layer stays whole.
                weights += sizes.table_rows * sizes.table_columns * sizes.element
        # The companion runs before the trained model, so its own working memory counts only if that is more.
        working = max(memory.working, self._largest_block + state.gathered - memory.activations)
        return memory._replace(weights=memory.weights + weights, working=working + hidden_states)


def companion_costs(config: Config, cluster: Cluster, traces: Traces) -> list[CompanionCost]:
    return [
        CompanionCost(companion, cluster, traces.of_companion(name))
        for name, companion in config.companion_configs().items()
    ]
