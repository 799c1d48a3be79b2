"""The data-parallel ranks that hold the same weights, and which elements of a parameter each of them owns."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.schema import ParallelConfig
from shardwright.parallel.exact_sums import fp32_view
from shardwright.parallel.groups import Group
from shardwright.parallel.mcore import parallel_state


class Replicas(NamedTuple):
    """The ranks that train the same weights as this one."""

    ranks: Sequence[int]  # This lists all replicas, one shard group after another.
    shard_group: dist.ProcessGroup  # Each of these ranks owns a different shard of the weights.
    replicate_group: Group = None  # With HSDP, these ranks own this rank's shard in the other shard groups.


class ParameterSlice(NamedTuple):
    """The elements of a parameter that this rank owns, and where the other replicas' elements lie.

    The parameter starts at `offset` in a flat bucket, which is cut into `shards` shards of `shard_size` elements.
    """

    parameter: Tensor
    replica_ranks: Sequence[int]  # Those after the first `shards` own copies of the shards.
    shards: int
    shard_size: int
    offset: int
    weight: Tensor  # These are this rank's elements, flattened.
    # This is their fp32 gradient, summed over all replicas, or None if the parameter is frozen.
    gradient: Tensor | None
    exact: Tensor | None = None  # With `train.deterministic`, `gradient` is made from this fp64 sum.

    @property
    def replica(self) -> int:
        """This rank's number among the replicas."""
        return self.replica_ranks.index(dist.get_rank())

    def elements(self, replica: int) -> range:
        """Return the indices into the flattened parameter that a replica owns."""
        return owned_elements(self.parameter.numel(), self.offset, replica % self.shards, self.shard_size)

    def owners(self) -> Iterator[int]:
        """Yield the replicas that own at least one element of the parameter."""
        first_shard = self.offset // self.shard_size
        last_shard = (self.offset + self.parameter.numel() - 1) // self.shard_size
        for shard in range(first_shard, last_shard + 1):
            yield from range(shard, len(self.replica_ranks), self.shards)


def owned_elements(size: int, offset: int, shard: int, shard_size: int) -> range:
    """Return which of the `size` elements of a parameter at `offset` of a bucket lie in the bucket's `shard`."""
    start = shard * shard_size - offset
    stop = start + shard_size
    return range(min(max(start, 0), size), min(max(stop, 0), size))


def slice_of(
    parameter: Tensor, replicas: Replicas, offset: int, weight_shard: Tensor, gradient_shard: Tensor | None
) -> ParameterSlice:
    """Find a parameter that starts at `offset` of a bucket in this rank's shard of that bucket."""
    shard_size = len(weight_shard)
    start = offset - replicas.shard_group.rank() * shard_size
    elements = slice(max(start, 0), max(start + parameter.numel(), 0))
    gradient = exact = None
    if gradient_shard is not None:
        buffer = gradient_shard[elements]
        gradient = fp32_view(buffer)
        exact = buffer if buffer.dtype == torch.float64 else None
    shards = replicas.shard_group.size()
    weight = weight_shard[elements]
    return ParameterSlice(parameter, replicas.ranks, shards, shard_size, offset, weight, gradient, exact)


def unsharded(tensor: Tensor, replicas: Replicas) -> ParameterSlice:
    """Describe a tensor that is not trained, and that every replica keeps whole."""
    weight = tensor.detach().view(-1)
    return ParameterSlice(tensor, replicas.ranks, 1, shard_size=len(weight), offset=0, weight=weight, gradient=None)


def make_replicas(layout: ParallelConfig, of_experts: bool, timeout: int) -> Replicas:
    """Return the replicas of the dense weights or of the experts. All ranks must call this together."""
    if of_experts:
        group = parallel_state.get_expert_data_parallel_group()
    else:
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    ranks = dist.get_process_group_ranks(group)
    shards = layout.shards(of_experts)
    if shards == len(ranks):
        return Replicas(ranks, group)
    # In megatron-core's order, the ranks that split a weight are neighbours, and pipeline stages lie furthest apart.
    grid = torch.arange(layout.world_size).view(layout.pipeline, len(ranks) // shards, shards, -1)

    def group_along(axis: int) -> dist.ProcessGroup:
        members = grid.movedim(axis, -1).flatten(0, 2).tolist()
        this_ranks_group, _ = dist.new_subgroups_by_enumeration(members, timedelta(seconds=timeout))
        assert set(dist.get_process_group_ranks(this_ranks_group)) <= set(ranks)
        return this_ranks_group

    return Replicas(ranks, shard_group=group_along(2), replicate_group=group_along(1))
