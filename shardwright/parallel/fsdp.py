"""`parallel.shard=full` (FSDP, ZeRO-3): a segment's weights and gradients are whole only while the segment runs.

A segment is one of a stage's blocks, or all that comes before or after them. See `Stage.segments`.

PyTorch's FSDP2 and megatron-core's FSDP replace each parameter by a DTensor. FSDP2 also reduces only the gradients that
autograd brings, where ours go straight to fp32 buffers, and megatron-core's is built on CUDA streams.

Autograd runs a pass's operations in exactly their reverse order. So a hook on the residual stream between two segments
tells when the later one's backward pass has ended, and the earlier one's begins.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.conf.schema import round_up
from shardwright.kernels.table import kernel_options_of
from shardwright.parallel import mcore
from shardwright.parallel.config import extended
from shardwright.parallel.exact_sums import addend, buffer_dtype
from shardwright.parallel.gradients import give_buffer, remove_buffer
from shardwright.parallel.groups import local_chunk
from shardwright.parallel.layers import is_expert, is_shared_by_stages
from shardwright.parallel.placement import info_of
from shardwright.parallel.replicas import ParameterSlice, Replicas, slice_of
from shardwright.parallel.stage import Stage
from shardwright.parallel.world import World

M = TypeVar("M", bound=nn.Module)
_ALIGNMENT = 64  # elements, so that kernels and collectives get addresses that suit them


class BucketContents(NamedTuple):
    """Parameters that are all-gathered and reduce-scattered together."""

    parameters: list[Tensor]
    segments: tuple[int, ...]  # the numbers of the segments that read them


def group_into_buckets(stage: Stage) -> list[BucketContents]:
    """Group a stage's parameters by the segments that read them, by their replicas, and by whether they are trained."""
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for number, weights in enumerate(stage.segments().values()):
        for weight in weights:
            readers[weight].append(number)
    buckets: dict[object, BucketContents] = {}
    for weight, numbers in readers.items():
        segments = tuple(numbers)
        # A weight that stages share has a bucket to itself, so that they own the same elements of it.
        key = id(weight) if is_shared_by_stages(weight) else (segments, is_expert(weight), weight.requires_grad)
        buckets.setdefault(key, BucketContents([], segments)).parameters.append(weight)
    return list(buckets.values())


def bucket_layout(sizes: Iterable[int], shards: int) -> tuple[list[int], int]:
    """Return the offsets of parameters of these sizes in a flat bucket, and the size of one rank's shard of it."""
    *offsets, end = accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    return offsets, round_up(end, _ALIGNMENT * shards) // shards


def free_until_sharded(config: mcore.ModelParallelConfig, block: M) -> M:
    """Free the zeros of a new block if FSDP is going to shard it, since all blocks together might not fit a rank."""
    if extended(config).shard == "full":
        for parameter in block.parameters():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
    return block


class _Bucket:
    """A rank's shard of some parameters, and the flat buffers that hold their whole weights and gradients when needed.

    Freeing a buffer only shrinks its storage, so the views that autograd has saved are valid again once it is refilled.
    """

    def __init__(self, contents: BucketContents, replicas: Replicas, gradient_dtype: torch.dtype) -> None:
        self.parameters = contents.parameters
        self.segments = contents.segments
        self.replicas = replicas
        self._group = replicas.shard_group
        first = self.parameters[0]
        self.is_trained = first.requires_grad
        self._offsets, shard_size = bucket_layout((weight.numel() for weight in self.parameters), self._group.size())

        self.weight_shard = first.new_zeros(shard_size, dtype=torch.float32 if self.is_trained else first.dtype)
        self.gradient_shard = torch.zeros_like(self.weight_shard, dtype=gradient_dtype) if self.is_trained else None
        self.slices = [
            slice_of(parameter, replicas, offset, self.weight_shard, self.gradient_shard)
            for parameter, offset in zip(self.parameters, self._offsets, strict=True)
        ]

        self._weights = first.new_empty(shard_size * self._group.size())
        self._gradients = torch.empty_like(self._weights, dtype=gradient_dtype)
        self._weight_views = self._views_of(self._weights)
        self._gradient_views = self._views_of(self._gradients)
        # A parameter holds NaNs while it is not gathered, so that reading it then cannot go unnoticed.
        self._placeholders = [first.new_full((), torch.nan).expand(parameter.shape) for parameter in self.parameters]
        self._unwritten_flags = [
            torch.ones(1, dtype=torch.bool, device="cpu") if info_of(parameter).has_matmul_gradient else None
            for parameter in self.parameters
        ]
        self._gradients_to_clear = self._apart_from_matmul_gradients()
        self._all_gather: dist.Work | None = None
        self._reduce_scatter: dist.Work | None = None
        self._has_weights = True
        self.release()

    def _views_of(self, flat: Tensor) -> list[Tensor]:
        return [
            flat[offset : offset + parameter.numel()].view(parameter.shape)
            for parameter, offset in zip(self.parameters, self._offsets, strict=True)
        ]

    def _apart_from_matmul_gradients(self) -> list[Tensor]:
        """Return views of all the whole gradients, padding included, that no matmul is going to overwrite."""
        bounds = [0]
        for parameter, offset in zip(self.parameters, self._offsets, strict=True):
            if info_of(parameter).has_matmul_gradient:
                bounds += [offset, offset + parameter.numel()]
        bounds.append(len(self._gradients))
        return [self._gradients[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True) if start < end]

    def start_all_gather(self) -> None:
        """Start to gather the whole weights, unless they are here or on their way."""
        if not self._has_weights:
            self._has_weights = True
            self._weights.untyped_storage().resize_(self._weights.nbytes)
            shard = local_chunk(self._weights, self._group).copy_(self.weight_shard)
            self._all_gather = dist.all_gather_into_tensor(self._weights, shard, self._group, async_op=True)

    def install(self) -> None:
        """Wait for the whole weights, and point the parameters at them and at their gradient buffers."""
        self._finish_all_gather()
        if self.is_trained and torch.is_grad_enabled():
            # A compiled forward pass takes the gradient buffers as inputs too, and leaves them as they are.
            self._allocate_gradients()
        views = zip(self.parameters, self._weight_views, self._gradient_views, self._unwritten_flags, strict=True)
        for parameter, weight, gradient, is_unwritten in views:
            parameter.data = weight
            give_buffer(parameter, gradient, is_unwritten)

    def release(self) -> None:
        """Free the whole weights, and the whole gradients unless they are being reduced."""
        if self._has_weights:
            self._finish_all_gather()
            for parameter, placeholder in zip(self.parameters, self._placeholders, strict=True):
                parameter.data = placeholder
                remove_buffer(parameter)
            self._weights.untyped_storage().resize_(0)
            self._has_weights = False
        if self._reduce_scatter is None:
            self._gradients.untyped_storage().resize_(0)

    def clear_gradients(self) -> None:
        """Prepare the whole gradients for a backward pass. A matmul's first write clears its own, which is cheaper."""
        self.finish_reduce_scatter()
        self._allocate_gradients()
        for gradient in self._gradients_to_clear:
            gradient.zero_()
        for is_unwritten in self._unwritten_flags:
            if is_unwritten is not None:
                is_unwritten.fill_(True)

    def start_reduce_scatter(self) -> None:
        """Add the gradients that autograd has brought to the buffer, and start to reduce it."""
        views = zip(self.parameters, self._gradient_views, self._unwritten_flags, strict=True)
        for parameter, gradient, is_unwritten in views:
            if is_unwritten is not None and is_unwritten:  # No matmul has had a gradient for it.
                gradient.zero_()
            if parameter.grad is not None:
                gradient.add_(addend(gradient, parameter.grad))
                parameter.grad = None
        shard = local_chunk(self._gradients, self._group)
        self._reduce_scatter = dist.reduce_scatter_tensor(shard, self._gradients, group=self._group, async_op=True)

    def finish_reduce_scatter(self) -> None:
        """Add the result of a pending reduce-scatter to this rank's shard, and free the whole gradients."""
        if self._reduce_scatter is not None and self.gradient_shard is not None:
            self._reduce_scatter.wait()  # On a GPU, it is the stream that waits.
            self.gradient_shard += local_chunk(self._gradients, self._group)
            self._gradients.untyped_storage().resize_(0)
            self._reduce_scatter = None

    def _allocate_gradients(self) -> None:
        storage = self._gradients.untyped_storage()
        if not storage.nbytes():
            storage.resize_(self._gradients.nbytes)

    def _finish_all_gather(self) -> None:
        if self._all_gather is not None:
            self._all_gather.wait()
            self._all_gather = None


class FullySharded(nn.Module):
    """The FSDP wrapper of a stage, with the methods of megatron-core's DDP that its schedules call.

    While a segment runs, the next one's weights are all-gathered, and the previous one's gradients are
    reduce-scattered. A parameter's `main_grad` is this rank's slice of its gradient.
    """

    no_sync = nullcontext  # Every micro-batch reduces its own gradients.

    def __init__(self, stage: Stage, world: World) -> None:
        super().__init__()
        self.module = stage
        self.ddp_config = mcore.DistributedDataParallelConfig()
        gradient_dtype = buffer_dtype(kernel_options_of(stage.config))
        self._buckets = [
            _Bucket(contents, world.replicas_of(contents.parameters[0]), gradient_dtype)
            for contents in group_into_buckets(stage)
        ]
        for local in self.slices():
            mcore.mark(local.parameter, main_grad=local.gradient if local.exact is None else local.exact)
        self._segments: list[list[_Bucket]] = []
        for number, module in enumerate(stage.segments()):
            self._segments.append([bucket for bucket in self._buckets if number in bucket.segments])
            module.register_forward_pre_hook(partial(self._pre_forward, number))
        self._gathered: list[_Bucket] = []
        self._reducing: list[_Bucket] = []
        self._in_backward: int | None = None  # the segment whose backward pass is under way

    def slices(self) -> Iterator[ParameterSlice]:
        """Yield this rank's slice of every parameter, trainable or frozen."""
        for bucket in self._buckets:
            yield from bucket.slices

    def before_forward(self) -> None:
        """Do nothing, since each segment gathers its own weights when it is called."""

    def after_forward(self, output: Tensor) -> Tensor:
        """Return the stage's output with the hook that begins its backward pass, and free the weights until then."""
        output = self._with_pre_backward_hook(output, len(self._segments) - 1)
        backward_comes_next = self.module.post_process and output.requires_grad
        if not backward_comes_next:
            self._gather_only()
        return output

    def _pre_forward(self, number: int, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Gather the weights of segment `number`, prefetch those that are needed next, and hook its input."""
        if self._in_backward is not None:  # Activation checkpointing is computing the segment again.
            self._gather_only(number, self._in_backward, self._in_backward - 1)
        else:
            is_last = number + 1 == len(self._segments)
            self._gather_only(number, number - 1 if is_last else number + 1)
        if number == 0:
            return inputs
        return self._with_pre_backward_hook(inputs[0], number - 1), *inputs[1:]

    def _with_pre_backward_hook(self, output: Tensor, number: int) -> Tensor:
        """Return the output of segment `number`, such that `_pre_backward` is called when its gradient arrives."""
        # The segment may train weights that its output does not depend on, such as a position bias.
        is_trained = any(bucket.is_trained for bucket in self._segments[number])
        anchor = torch.empty(0, requires_grad=is_trained)
        return _PreBackwardHook.apply(output, anchor, partial(self._pre_backward, number))

    def _pre_backward(self, number: int | None) -> None:
        """End the backward pass of the current segment, and begin that of segment `number`, if there is one."""
        for bucket in self._reducing:
            bucket.finish_reduce_scatter()
        if self._in_backward is None:
            torch.autograd.Variable._execution_engine.queue_callback(self._post_backward)
        self._reducing = self._trained_buckets(self._in_backward)
        self._in_backward = number
        for bucket in self._reducing:
            bucket.start_reduce_scatter()
        if number is None:
            self._gather_only()
        else:
            self._gather_only(number, number - 1)
        for bucket in self._trained_buckets(number):
            bucket.clear_gradients()

    def _post_backward(self) -> None:
        """Reduce the last gradients, once the whole backward pass has ended."""
        self._pre_backward(None)
        for bucket in self._reducing:
            bucket.finish_reduce_scatter()

    def _trained_buckets(self, number: int | None) -> list[_Bucket]:
        return [] if number is None else [bucket for bucket in self._segments[number] if bucket.is_trained]

    def _gather_only(self, *numbers: int) -> None:
        """Make the first of these segments ready to run, prefetch the weights of the others, and free all the rest."""
        needed = [bucket for number in numbers if number >= 0 for bucket in self._segments[number]]
        for bucket in self._gathered:
            if bucket not in needed:
                bucket.release()
        self._gathered = needed
        for bucket in needed:
            bucket.start_all_gather()
        if numbers:
            for bucket in self._segments[numbers[0]]:
                bucket.install()

    def _gradient_shards(self) -> Iterator[tuple[Tensor, Replicas]]:
        for bucket in self._buckets:
            if bucket.gradient_shard is not None:
                yield bucket.gradient_shard, bucket.replicas

    def zero_grad_buffer(self) -> None:
        for gradient, _ in self._gradient_shards():
            gradient.zero_()

    def finish_grad_sync(self, **_: Any) -> None:
        """With HSDP, sum each gradient shard over the groups that hold a copy of it."""
        for gradient, replicas in self._gradient_shards():
            if replicas.replicate_group:
                dist.all_reduce(gradient, group=replicas.replicate_group)

    def scale_gradients(self, factor: Tensor) -> None:
        for gradient, _ in self._gradient_shards():
            gradient.mul_(factor)


class _PreBackwardHook(torch.autograd.Function):
    """The identity on `x`, whose backward pass calls `hook`. That happens if `x` or `anchor` requires a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, hook: Callable[[], None]) -> Tensor:
        ctx.hook = hook
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.hook()
        return grad, None, None
