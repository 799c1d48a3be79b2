"""`parallel.shard=full` (FSDP, ZeRO-3): a segment's weights and gradients are whole only while it runs.

PyTorch's FSDP2 and megatron-core's FSDP replace each parameter by a DTensor. FSDP2 also reduces only the gradients that
autograd brings, where ours go straight to fp32 buffers, and megatron-core's is built on CUDA streams.

Autograd runs a pass's operations in exactly their reverse order. So a mark on the residual stream between two segments
tells when the later one's backward pass has ended, and the earlier one's begins.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.conf.schema import round_up
from shardwright.kernels.table import kernel_options_of
from shardwright.parallel import mcore
from shardwright.parallel.gradients import addend, buffer_dtype, give_buffer
from shardwright.parallel.layers import is_expert
from shardwright.parallel.replicas import Replicas, Slice, slice_of
from shardwright.parallel.stage import Stage
from shardwright.parallel.world import World

M = TypeVar("M", bound=nn.Module)
_ALIGNMENT = 64  # elements, so that kernels and collectives get addresses that suit them


def bucket_layout(sizes: Iterable[int], shards: int) -> tuple[list[int], int]:
    """Where parameters of these sizes lie in a flat bucket, and how many of its elements a rank owns."""
    *offsets, end = accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0)
    return offsets, round_up(end, _ALIGNMENT * shards) // shards


def until_sharded(config: mcore.ModelParallelConfig, block: M) -> M:
    """A new block, without memory for its zeros where they are to be sharded. All blocks might not fit a rank."""
    for parameter in block.parameters() if getattr(config, "shard", None) == "full" else ():
        parameter.data = parameter.new_zeros(()).expand(parameter.shape)
    return block


class _Bucket:
    """Parameters that are gathered and reduced together. Autograd's saved views survive, since only storages shrink."""

    def __init__(self, parameters: Sequence[Tensor], replicas: Replicas, summed_in: torch.dtype) -> None:
        first, self.parameters, self.replicas = parameters[0], parameters, replicas
        self.is_trained, self._group = first.requires_grad, replicas.shard
        offsets, share = bucket_layout((each.numel() for each in parameters), self._group.size())
        self.weight = first.new_zeros(share, dtype=torch.float32 if self.is_trained else first.dtype)
        self.gradient = torch.zeros_like(self.weight, dtype=summed_in) if self.is_trained else None
        places = [*zip(parameters, offsets, strict=True)]
        self.slices = [slice_of(each, replicas, at, self.weight, self.gradient) for each, at in places]

        self._weights = first.new_empty(share * self._group.size())
        self._gradients = torch.empty_like(self._weights, dtype=summed_in)
        self._whole_weights, self._whole_gradients = (
            [flat[at : at + each.numel()].view(each.shape) for each, at in places]
            for flat in (self._weights, self._gradients)
        )
        # What a parameter holds at other times, so that reading it then cannot go unnoticed.
        self._absent = [first.new_full((), torch.nan).expand(each.shape) for each in parameters]
        self._gathering: dist.Work | None = None
        self._reducing: dist.Work | None = None
        self._is_held = True
        self.release()

    def gather(self) -> None:
        if not self._is_held:
            self._is_held = True
            self._weights.untyped_storage().resize_(self._weights.nbytes)
            own = self._own(self._weights).copy_(self.weight)
            self._gathering = dist.all_gather_into_tensor(self._weights, own, self._group, async_op=True)

    def use(self) -> None:
        """A compiled forward pass takes the gradients' buffers too, and leaves them as they are."""
        self._wait_for_weights()
        if self.is_trained and torch.is_grad_enabled():
            self._allocate_gradients()
        for parameter, weight, gradient in zip(
            self.parameters, self._whole_weights, self._whole_gradients, strict=True
        ):
            parameter.data = weight
            give_buffer(parameter, gradient)

    def release(self) -> None:
        if self._is_held:
            self._wait_for_weights()
            for parameter, absent in zip(self.parameters, self._absent, strict=True):
                parameter.data = absent
                mcore.mark(parameter, gradient_buffer=None)
            self._weights.untyped_storage().resize_(0)
            self._is_held = False
        if self._reducing is None:
            self._gradients.untyped_storage().resize_(0)

    def clear_gradients(self) -> None:
        self.finish_reduction()
        self._allocate_gradients()
        self._gradients.zero_()

    def start_reduction(self) -> None:
        for parameter, gradient in zip(self.parameters, self._whole_gradients, strict=True):
            if parameter.grad is not None:
                gradient.add_(addend(gradient, parameter.grad))
                parameter.grad = None
        own = self._own(self._gradients)
        self._reducing = dist.reduce_scatter_tensor(own, self._gradients, group=self._group, async_op=True)

    def finish_reduction(self) -> None:
        if self._reducing is not None and self.gradient is not None:
            self._reducing.wait()  # on a GPU, it is the stream that waits
            self.gradient += self._own(self._gradients)
            self._gradients.untyped_storage().resize_(0)
            self._reducing = None

    def _allocate_gradients(self) -> None:
        if not (storage := self._gradients.untyped_storage()).nbytes():
            storage.resize_(self._gradients.nbytes)

    def _wait_for_weights(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()
            self._gathering = None

    def _own(self, flat: Tensor) -> Tensor:
        return flat.chunk(self._group.size())[self._group.rank()]


class FullySharded(nn.Module):
    """It has the methods of megatron-core's wrapper that its schedules call. `main_grad` is a rank's own slice.

    While a segment runs, the next one's weights are gathered, and the gradients of the one before are reduced.
    """

    no_sync = nullcontext  # each micro-batch reduces its own gradients

    def __init__(self, stage: Stage, world: World) -> None:
        super().__init__()
        self.module, self.ddp_config, segments = stage, mcore.DistributedDataParallelConfig(), stage.segments()
        users: dict[Tensor, list[int]] = {}
        for number, weights in enumerate(segments.values()):
            for weight in weights:
                users.setdefault(weight, []).append(number)
        alike: dict[object, list[Tensor]] = {}
        for weight, numbers in users.items():
            # One that stages share has a bucket of its own, so that they own the same elements of it.
            alone = getattr(weight, "shared_embedding", False) and id(weight)
            alike.setdefault((*numbers, is_expert(weight), weight.requires_grad, alone), []).append(weight)
        summed_in = buffer_dtype(kernel_options_of(stage.config))
        self._buckets = [_Bucket(weights, world.replicas_of(weights[0]), summed_in) for weights in alike.values()]
        self._segments = [[b for b in self._buckets if n in users[b.parameters[0]]] for n in range(len(segments))]
        for each in self.slices():
            mcore.mark(each.parameter, main_grad=each.gradient if each.exact is None else each.exact)
        for number, module in enumerate(segments):
            module.register_forward_pre_hook(partial(self._enter, number))
        self._held: list[_Bucket] = []
        self._reducing: list[_Bucket] = []
        self._backward: int | None = None  # the segment whose backward pass is under way

    def slices(self) -> Iterator[Slice]:
        return (each for bucket in self._buckets for each in bucket.slices)

    def forward(self, *inputs: Any) -> Tensor:
        output = self._marked(self.module(*inputs), len(self._segments) - 1)
        if not (self.module.post_process and output.requires_grad):  # whose backward pass comes next
            self._hold()
        return output

    def _enter(self, number: int, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._backward is not None:  # it is being recomputed
            self._hold(number, self._backward, self._backward - 1)
        else:
            self._hold(number, number + 1 if number + 1 < len(self._segments) else number - 1)
        return (self._marked(inputs[0], number - 1), *inputs[1:]) if number else inputs

    def _marked(self, x: Tensor, number: int) -> Tensor:
        """The output of a segment. That may train weights which `x` does not depend on, such as a position bias."""
        is_trained = any(bucket.is_trained for bucket in self._segments[number])
        return _Mark.apply(x, torch.empty(0, requires_grad=is_trained), partial(self._turn_back, number))

    def _turn_back(self, number: int | None) -> None:
        """End the backward pass of one segment, and begin that of segment `number`."""
        for bucket in self._reducing:
            bucket.finish_reduction()
        if self._backward is None:
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        self._reducing, self._backward = self._trained(self._backward), number
        for bucket in self._reducing:
            bucket.start_reduction()
        self._hold(*(() if number is None else (number, number - 1)))
        for bucket in self._trained(number):
            bucket.clear_gradients()

    def _end_backward(self) -> None:
        self._turn_back(None)
        for bucket in self._reducing:
            bucket.finish_reduction()

    def _trained(self, number: int | None) -> list[_Bucket]:
        return [] if number is None else [bucket for bucket in self._segments[number] if bucket.is_trained]

    def _hold(self, *numbers: int) -> None:
        """Have the first of these segments whole, the others on their way, and no more."""
        wanted = [bucket for number in numbers if number >= 0 for bucket in self._segments[number]]
        for bucket in self._held:
            if bucket not in wanted:
                bucket.release()
        self._held = wanted
        for bucket in wanted:
            bucket.gather()
        for bucket in self._segments[numbers[0]] if numbers else ():
            bucket.use()

    def _gradients(self) -> Iterator[tuple[Tensor, Replicas]]:
        return ((bucket.gradient, bucket.replicas) for bucket in self._buckets if bucket.gradient is not None)

    def zero_grad_buffer(self) -> None:
        for gradient, _ in self._gradients():
            gradient.zero_()

    def finish_grad_sync(self, **_: Any) -> None:
        for gradient, replicas in self._gradients():
            if replicas.across:
                dist.all_reduce(gradient, group=replicas.across)

    def scale_gradients(self, factor: Tensor) -> None:
        for gradient, _ in self._gradients():
            gradient.mul_(factor)


class _Mark(torch.autograd.Function):
    """`x`, whose backward pass calls `on_gradient`. It has one if `x` or `anchor` requires a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, on_gradient: Callable[[], None]) -> Tensor:
        ctx.on_gradient = on_gradient
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.on_gradient()
        return grad, None, None
