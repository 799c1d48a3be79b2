"""How many rows an MoE layer exchanges and computes under expert parallelism. Nothing here imports torch."""

from math import comb
from typing import NamedTuple

from shardwright.conf.model_schema import ModelConfig

# The tokens travel in this many chunks, so that one chunk's all-to-all overlaps another's matmuls. Each further chunk
# would cost more launches, and another pass over the experts' weight gradients.
CHUNKS = 2


class Loads(NamedTuple):
    """One rank's counts in one pass through a layer. Each list has an entry for every chunk."""

    sent: list[list[int]]
    """The tokens that this rank sends to each rank."""
    received: list[list[int]]
    """The tokens that each rank sends to this one."""
    expert_rows: list[int]
    """The rows that this rank's experts compute: one for each choice of any of them."""


def ranks_per_token(model: ModelConfig, ranks: int) -> float:
    """Return to how many of the expert ranks a token goes on average, if all choices of experts are equally likely."""
    experts = model.num_moe_experts
    misses_a_rank = comb(experts - experts // ranks, model.moe_top_k) / comb(experts, model.moe_top_k)
    return ranks * (1 - misses_a_rank)


def even_loads(model: ModelConfig, ranks: int, tokens: int) -> Loads:
    """Return the loads that are expected if every rank has that many tokens, and they choose experts at random."""
    chunk_sizes = [(tokens + chunk) // CHUNKS for chunk in range(CHUNKS)]
    copies = [int(size * ranks_per_token(model, ranks)) for size in chunk_sizes]
    shares = [[(count + rank) // ranks for rank in range(ranks)] for count in copies]
    return Loads(shares, shares, [size * model.moe_top_k for size in chunk_sizes])
