"""The all-to-alls that take chunks of tokens to the expert ranks and back, while the GPU computes on other chunks.

Each all-to-all has a start and a finish. The backward pass runs the steps of the forward pass in reverse order, with a
start for every finish and a finish for every start, so it overlaps wherever the forward pass does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Tensors = tuple[Tensor, ...]


class Route(NamedTuple):
    """How many rows this rank exchanges with each rank. Both lists are by chunk, and then by rank."""

    group: dist.ProcessGroup
    home_rows: list[list[int]]
    """The rows of this rank's own tokens. They lie in one buffer, chunk after chunk."""
    guest_rows: list[list[int]]
    """The rows of any rank's tokens that come to this rank's experts. Each chunk has a tensor of its own."""
    buffer_rows: int
    """The size of the buffer, which is the same however the tokens choose. Its last rows may be spare."""

    def chunk_of(self, buffer: Tensor, chunk: int) -> Tensor:
        first = sum(map(sum, self.home_rows[:chunk]))
        return buffer[first : first + sum(self.home_rows[chunk])]


class Dispatch:
    """Sends all chunks of some buffers to the expert ranks, and hands over each chunk once it has arrived."""

    def __init__(self, route: Route, *buffers: Tensor) -> None:
        self._forward = _Outward(route)
        self._backward = _Homeward(route)
        (self._link,) = _Mirrored.apply(self._forward.start, self._backward.finish, *buffers)

    def arrived(self, chunk: int) -> Tensors:
        """Wait for a chunk, and return its rows of each buffer."""
        return _Mirrored.apply(partial(self._forward.finish, chunk), partial(self._backward.start, chunk), self._link)


class Return:
    """Sends each chunk of the experts' outputs back as soon as it is computed, into one buffer."""

    def __init__(self, route: Route) -> None:
        self._forward = _Homeward(route)
        self._backward = _Outward(route, is_reversed=True)  # The backward pass needs the last chunk first.
        self._links: list[Tensor] = []

    def send(self, chunk: int, rows: Tensor) -> None:
        self._links += _Mirrored.apply(partial(self._forward.start, chunk), partial(self._backward.finish, chunk), rows)

    def arrived(self) -> Tensor:
        """Wait for all chunks, and return the buffer. Its spare rows are not initialised."""
        backward = partial(_start_for_each_link, self._backward, len(self._links))
        return _Mirrored.apply(self._forward.finish, backward, *self._links)[0]


class _Outward:
    """The all-to-alls from buffers to the expert ranks, without autograd."""

    def __init__(self, route: Route, is_reversed: bool = False) -> None:
        self._route = route
        self._chunks = sorted(range(len(route.home_rows)), reverse=is_reversed)
        self._in_flight: dict[int, list[tuple[Tensor, dist.Work | None]]] = {}

    def start(self, *buffers: Tensor) -> Tensors:
        route = self._route
        buffers = tuple(buffer.contiguous() for buffer in buffers)
        for chunk in self._chunks:
            home = route.home_rows[chunk]
            guests = route.guest_rows[chunk]
            self._in_flight[chunk] = []
            for buffer in buffers:
                rows = buffer.new_empty(sum(guests), *buffer.shape[1:])
                sent = route.chunk_of(buffer, chunk)
                work = dist.all_to_all_single(rows, sent, guests, home, route.group, async_op=True)
                self._in_flight[chunk].append((rows, work))
        return (_link(buffers[0]),)

    def finish(self, chunk: int, *links: Tensor) -> Tensors:
        results, works = zip(*self._in_flight.pop(chunk), strict=True)
        _wait_for(*works)
        return results


class _Homeward:
    """The all-to-alls from the expert ranks into buffers, without autograd."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._buffers: Tensors = ()
        self._works: list[dist.Work | None] = []

    def start(self, chunk: int, *tensors: Tensor) -> Tensors:
        route = self._route
        home = route.home_rows[chunk]
        guests = route.guest_rows[chunk]
        if not self._buffers:
            self._buffers = tuple(rows.new_empty(route.buffer_rows, *rows.shape[1:]) for rows in tensors)
        for rows, buffer in zip(tensors, self._buffers, strict=True):
            target = route.chunk_of(buffer, chunk)
            self._works.append(dist.all_to_all_single(target, rows.contiguous(), home, guests, route.group, True))
        return (_link(tensors[0]),)

    def finish(self, *links: Tensor) -> Tensors:
        _wait_for(*self._works)
        buffers = self._buffers
        self._buffers = ()
        self._works = []
        return buffers


def _start_for_each_link(outward: _Outward, links: int, buffer: Tensor) -> Tensors:
    return outward.start(buffer) * links


def _link(like: Tensor) -> Tensor:
    """Return an empty tensor. Passed from a start to its finish, it tells autograd that one depends on the other."""
    return like.new_empty(0)


def _wait_for(*works: dist.Work | None) -> None:
    for work in works:
        if work is not None:
            work.wait()  # On a GPU, it is the stream that waits.


class _Mirrored(torch.autograd.Function):
    """Calls one function on some tensors, and another on their results' gradients."""

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Tensors], backward: Callable[..., Tensors], *inputs: Tensor
    ) -> Tensors:
        ctx.mirror = backward
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.mirror(*grads)
