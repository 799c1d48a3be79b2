"""ZeRO-1's all-gather of the updated weights, overlapped with the next forward pass.

megatron-core's own overlap waits in a hook on every module. That would break compiled graphs, and it misses a weight
that is read without its module being called. Here each segment of a stage waits for its own weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from shardwright.parallel.ddp import DDP
from shardwright.parallel.groups import local_chunk


class _Bucket(NamedTuple):
    parameters: set[Tensor]
    weights: Tensor  # This is flat, and has a shard for each rank of the group.
    group: dist.ProcessGroup


class ParameterAllGather:
    """Gathers the weight buckets of a rank's stages in the order of their use.

    No collective is in flight between a `finish` and the next `begin`, and so none between steps.
    """

    def __init__(self, wrappers: Sequence[DDP]) -> None:
        self._buckets: list[_Bucket] = []
        # Each bucket has an entry, which is None once it has been waited for.
        self._started: list[dist.Work | None] = []
        self._is_stale = False
        for wrapper in wrappers:
            # This maps a weight to the number of buckets up to and including its own.
            buckets_needed: dict[Tensor, int] = {}
            for bucket in _buckets_in_order_of_use(wrapper):
                self._buckets.append(bucket)
                buckets_needed |= dict.fromkeys(bucket.parameters, len(self._buckets))
            for module, weights in wrapper.module.segments().items():
                count = max((buckets_needed.get(weight, 0) for weight in weights), default=0)
                if count:
                    module.register_forward_pre_hook(partial(self._wait, count))

    def mark_stale(self) -> None:
        """Note that the ranks have changed their shards, so that the next pass gathers them."""
        self._is_stale = True

    def begin(self) -> None:
        """Start to gather the first bucket. Call this before a forward pass."""
        self._wait(0)

    def finish(self) -> None:
        """Gather all buckets that are left, so that the model's weights are up to date."""
        self._wait(len(self._buckets))
        self._started = []
        self._is_stale = False

    def _wait(self, count: int, *_: Any) -> None:
        """Wait for the first `count` buckets, and prefetch one more. A queue of all would hold up other kernels."""
        if not self._is_stale:
            return
        for number, bucket in enumerate(self._buckets[: count + 1]):
            if number == len(self._started):
                shard = local_chunk(bucket.weights, bucket.group)
                self._started.append(dist.all_gather_into_tensor(bucket.weights, shard, bucket.group, async_op=True))
            work = self._started[number]
            if number < count and work is not None:
                work.wait()  # On a GPU, it is the stream that waits.
                self._started[number] = None


def _buckets_in_order_of_use(wrapper: DDP) -> list[_Bucket]:
    """Return the buckets that are sharded over more than one rank, sorted by their first parameter in the stage."""
    position = {weight: number for number, weight in enumerate(wrapper.module.parameters())}
    buckets = [
        _Bucket(bucket.params, bucket.param_data, buffer.data_parallel_group)
        for buffer in wrapper.flat_buffers()
        for bucket in buffer.buckets
        if buffer.data_parallel_group.size() > 1
    ]
    return sorted(buckets, key=lambda bucket: min(position[weight] for weight in bucket.parameters))
