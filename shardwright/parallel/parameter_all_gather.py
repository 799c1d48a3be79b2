"""Bringing updated weights from the ranks that own their slices, while the next forward pass is under way.

megatron-core's own overlap waits in a hook on every module. That would cut compiled graphs, and it misses a weight
that is read without its module being called. Here each segment of a stage waits for its own weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor


class ParameterAllGather:
    """Nothing is in flight between a `finish` and the next `begin`, and so between steps."""

    def __init__(self, wrapped: Sequence[Any]) -> None:
        self._buckets: list[tuple[Tensor, dist.ProcessGroup]] = []  # in the order of their use
        self._started: list[dist.Work | None] = []
        self._is_stale = False
        for each in wrapped:
            stage, needs = each.module, dict[Tensor, int]()
            order = {weight: number for number, weight in enumerate(stage.parameters())}
            buckets = [
                (bucket, buffer.data_parallel_group)
                for buffer in each.buffers + each.expert_parallel_buffers
                for bucket in buffer.buckets
                if buffer.data_parallel_group.size() > 1
            ]
            for bucket, group in sorted(buckets, key=lambda pair: min(map(order.__getitem__, pair[0].params))):
                self._buckets.append((bucket.param_data, group))
                needs |= dict.fromkeys(bucket.params, len(self._buckets))
            for module, weights in stage.segments().items():
                if count := max((needs.get(weight, 0) for weight in weights), default=0):
                    module.register_forward_pre_hook(partial(self._wait, count))

    def outdate(self) -> None:
        """This rank has changed its slices."""
        self._is_stale = True

    def begin(self) -> None:
        self._wait(0)

    def finish(self) -> None:
        self._wait(len(self._buckets))
        self._started, self._is_stale = [], False

    def _wait(self, count: int, *_: Any) -> None:
        """For the first `count` buckets. One more travels meanwhile: a queue of all would hold up other kernels."""
        if not self._is_stale:
            return
        for number, (weights, group) in enumerate(self._buckets[: count + 1]):
            if number == len(self._started):
                own = weights.chunk(group.size())[group.rank()]
                self._started.append(dist.all_gather_into_tensor(weights, own, group, async_op=True))
            if number < count and (work := self._started[number]) is not None:
                work.wait()  # on a GPU, it is the stream that waits
                self._started[number] = None
