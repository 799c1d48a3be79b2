"""The ranks that hold the same weights, and which elements of a parameter each of them owns."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.schema import ParallelConfig
from shardwright.parallel.gradients import narrowed
from shardwright.parallel.groups import Group
from shardwright.parallel.mcore import parallel_state


class Replicas(NamedTuple):
    """Those of `shard` share out the weights. With HSDP, those of `across` own the same share in the other groups."""

    ranks: Sequence[int]  # all, one group after another
    shard: dist.ProcessGroup
    across: Group = None


class Slice(NamedTuple):
    """A parameter that lies at `offset` in a flat bucket, of which each of `shards` replicas owns the next `share`."""

    parameter: Tensor
    replicas: Sequence[int]  # their ranks. Those after the first `shards` own copies
    shards: int
    share: int
    offset: int
    weight: Tensor  # this rank's elements, flat
    gradient: Tensor | None  # their sum over all replicas, in fp32. A frozen parameter has none
    exact: Tensor | None = None  # with `train.deterministic`, the fp64 sum from which that is made

    @property
    def replica(self) -> int:
        return self.replicas.index(dist.get_rank())

    def elements(self, replica: int) -> range:
        """Those of the flattened parameter that a replica owns."""
        first = replica % self.shards * self.share - self.offset
        return range(*(min(max(at, 0), self.parameter.numel()) for at in (first, first + self.share)))

    def owners(self) -> Iterator[int]:
        """The replicas that own some of it."""
        for shard in range(self.offset // self.share, (self.offset + self.parameter.numel() - 1) // self.share + 1):
            yield from range(shard, len(self.replicas), self.shards)


def slice_of(parameter: Tensor, replicas: Replicas, offset: int, weights: Tensor, gradients: Tensor | None) -> Slice:
    """`weights` and `gradients` are this rank's share of the bucket."""
    first = offset - replicas.shard.rank() * len(weights)
    own = slice(max(first, 0), max(first + parameter.numel(), 0))
    place = replicas.ranks, replicas.shard.size(), len(weights), offset
    if gradients is None:
        return Slice(parameter, *place, weights[own], None)
    total = gradients[own]
    return Slice(parameter, *place, weights[own], narrowed(total), total if total.dtype == torch.float64 else None)


def unsharded(tensor: Tensor, replicas: Replicas) -> Slice:
    """Of one that is not trained, and that each replica keeps whole."""
    return Slice(tensor, replicas.ranks, 1, tensor.numel(), 0, tensor.detach().view(-1), None)


def make_replicas(layout: ParallelConfig, of_experts: bool, timeout: int) -> Replicas:
    """All ranks call this together."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    group = parallel_state.get_expert_data_parallel_group() if of_experts else group
    ranks, shards = dist.get_process_group_ranks(group), layout.shards(of_experts)
    if shards == len(ranks):
        return Replicas(ranks, group)
    # In megatron-core's order, the ranks that split a weight are neighbours, and pipeline stages lie furthest apart.
    grid = torch.arange(layout.world_size).view(layout.pipeline, len(ranks) // shards, shards, -1)
    shard, across = (
        dist.new_subgroups_by_enumeration(grid.movedim(axis, -1).flatten(0, 2).tolist(), timedelta(seconds=timeout))[0]
        for axis in (2, 1)
    )
    assert set(dist.get_process_group_ranks(shard) + dist.get_process_group_ranks(across)) <= set(ranks)
    return Replicas(ranks, shard, across)
