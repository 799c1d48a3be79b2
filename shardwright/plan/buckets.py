"""The flat buckets of a stage's weights and gradients, as the real data-parallel wrappers lay them out."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from shardwright.conf.schema import ParallelConfig
from shardwright.parallel import mcore
from shardwright.parallel.cpu import megatron_buffers_on_meta
from shardwright.parallel.ddp import bucket_size_of, ddp_settings, offset_in_bucket
from shardwright.parallel.fsdp import bucket_layout
from shardwright.plan.operators import fake_default_group
from shardwright.plan.stage_parameters import FsdpBucket, StageParameter


class Bucket(NamedTuple):
    """Parameters in one flat buffer. Either all or none of them are frozen, and the same goes for being experts."""

    parameters: list[StageParameter]
    offsets: Sequence[int]
    shard_size: int  # in elements, with padding
    shards: int
    segments: tuple[int, ...] = ()  # with FSDP, the numbers of the segments that read it

    @property
    def size(self) -> int:
        return self.shard_size * self.shards

    @property
    def is_frozen(self) -> bool:
        return self.parameters[0].is_frozen

    @property
    def is_expert(self) -> bool:
        return self.parameters[0].is_expert


def fsdp_bucket(contents: FsdpBucket, layout: ParallelConfig) -> Bucket:
    """Lay out one of FSDP's buckets."""
    shards = layout.shards(contents.parameters[0].is_expert)
    offsets, shard_size = bucket_layout((parameter.size for parameter in contents.parameters), shards)
    return Bucket(contents.parameters, offsets, shard_size, shards, contents.segments)


def ddp_buckets(parameters: Sequence[StageParameter], layout: ParallelConfig, is_first_stage: bool) -> list[Bucket]:
    """Return ZeRO-1's buckets. A frozen parameter lies in none, and counts as an unsharded bucket of its own."""
    buckets = [Bucket([parameter], [0], parameter.size, 1) for parameter in parameters if parameter.is_frozen]
    trained = [parameter for parameter in parameters if not parameter.is_frozen]
    stand_ins = tuple(
        _StandIn(parameter.size, parameter.is_expert, parameter.is_shared_by_stages) for parameter in trained
    )
    # Without experts their replicas cannot matter, and leaving them out lets more layouts share a cached answer.
    has_experts = any(parameter.is_expert for parameter in trained)
    expert_replicas = layout.replicas(of_experts=True) if has_experts else 1
    bucket_size = bucket_size_of(layout.data or 1, is_first_stage)
    for numbers, offsets, size in _ask_megatron(stand_ins, layout.replicas(), expert_replicas, bucket_size):
        members = [trained[number] for number in numbers]
        shards = layout.replicas(members[0].is_expert)
        buckets.append(Bucket(members, offsets, size // shards, shards))
    return buckets


class _StandIn(NamedTuple):
    """All that megatron-core's wrapper reads of a parameter."""

    size: int
    is_expert: bool
    is_shared_by_stages: bool


class _MegatronBucket(NamedTuple):
    numbers: list[int]  # of its parameters
    offsets: list[int]
    size: int


@cache
def _ask_megatron(
    stand_ins: tuple[_StandIn, ...], replicas: int, expert_replicas: int, bucket_size: int | None
) -> list[_MegatronBucket]:
    """Wrap meta tensors in megatron-core's DDP with a run's settings, and return the buckets that it has made."""
    module = nn.Module()
    number_of = {}
    for number, stand_in in enumerate(stand_ins):
        parameter = nn.Parameter(torch.empty(stand_in.size, device="meta"))
        mcore.mark(parameter, allreduce=not stand_in.is_expert, shared_embedding=stand_in.is_shared_by_stages)
        module.register_parameter(str(number), parameter)
        number_of[parameter] = number
    groups = mcore.ProcessGroupCollection(
        dp=_group_of(replicas),
        dp_cp=_group_of(replicas),
        expt_dp=_group_of(expert_replicas),
        tp=_group_of(1),
        pp=_group_of(1),
        ep=_group_of(1),
    )
    settings = ddp_settings(replicas, bucket_size)
    with fake_default_group(world_size=1), megatron_buffers_on_meta():
        wrapper = mcore.DistributedDataParallel(_any_config(), module=module, pg_collection=groups, **settings)
    wrapper.grad_accs.clear()  # Their hooks refer to the wrapper, in a cycle that would keep it alive.
    return [
        _MegatronBucket(
            numbers=[number_of[parameter] for parameter in bucket.params_list],
            offsets=[offset_in_bucket(parameter, bucket) for parameter in bucket.params_list],
            size=bucket.grad_data.numel(),
        )
        for buffer in wrapper.buffers + wrapper.expert_parallel_buffers
        for bucket in buffer.buckets
    ]


def _group_of(ranks: int) -> dist.ProcessGroup:
    """Return a group without a backend, in which this is rank 0. The wrapper's constructor needs no more."""
    return dist.ProcessGroup(dist.HashStore(), 0, ranks)


@cache
def _any_config() -> mcore.TransformerConfig:
    """Return a config for the wrapper, which needs one, though its buckets do not depend on it."""
    return mcore.TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1)
