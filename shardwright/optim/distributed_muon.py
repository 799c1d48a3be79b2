"""Distributed Muon: updating sharded weights with a function that needs whole matrices.

Each parameter, or each expert of one, is assigned to one rank of its pipeline stage. An all-to-all brings its gradient
there from the data and tensor ranks that own the elements, and a second one takes the update back to them. To bound
memory, this happens in rounds, and a rank handles one batch of equally shaped tensors in a round. Every rank works out
the whole assignment by itself.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.optim.rule import OptimizerShard
from shardwright.parallel.layers import is_expert
from shardwright.parallel.mcore import parallel_state
from shardwright.parallel.placement import Declaration, Rectangle, rectangles

BATCH_ELEMENTS = 1 << 26  # A rank's batch has at most so many elements, unless one tensor is larger.


class MatrixShape(NamedTuple):
    """The shape of a parameter, or of one of its experts, with the `parts` and `groups` of its logical matrices."""

    rows: int
    columns: int
    parts: tuple[int, ...]
    groups: int

    @property
    def batch_size(self) -> int:
        """The most tensors of this shape that go through the kernels together."""
        return max(BATCH_ELEMENTS // (self.rows * self.columns), 1)


class Assignment(NamedTuple):
    """Which rank computes the update of a matrix, and when."""

    rank: int
    round: int
    position: int  # This is the matrix's index in that rank's batch.


class _Fragment(NamedTuple):
    """A rectangle of a matrix that one rank owns."""

    owner: int
    is_copy: bool  # The owner of a copy receives the update, but sends no gradient.
    shard: OptimizerShard  # This is the current rank's shard of the same parameter.
    assignment: Assignment
    rectangle: Rectangle  # Its `start` counts in the owner's shard, and its `row` in the expert.

    def in_shard(self, flat: Tensor) -> Tensor:
        """Return a view of the fragment in the owner's flat weight or gradient."""
        start, _, _, rows, columns = self.rectangle
        return flat[start : start + rows * columns].view(rows, columns)

    def in_batch(self, batch: Tensor) -> Tensor:
        """Return a view of the fragment in the assigned rank's `[count, rows, columns]` batch."""
        _, row, column, rows, columns = self.rectangle
        return batch[self.assignment.position, row : row + rows, column : column + columns]


@dataclass
class _Round:
    """This rank's part in one round."""

    batch: list[MatrixShape] = field(default_factory=list)  # The rank updates these matrices, which all have one shape.
    # These are the fragments of those matrices, whichever rank owns them.
    assigned: list[_Fragment] = field(default_factory=list)
    owned: list[_Fragment] = field(default_factory=list)  # The rank owns these fragments, whichever rank updates them.


def matrix_shape(declared: Declaration) -> MatrixShape:
    """Return the shape of a whole parameter, or of one expert if it has several."""
    assert declared.matrices
    rows, columns = declared.placement.shape
    parts, groups, experts = declared.matrices
    return MatrixShape(rows // experts, columns, parts or (rows // (experts * groups),), groups)


def _expert_count(declared: Declaration) -> int:
    assert declared.matrices
    return declared.matrices.experts


def largest_batch(declarations: Sequence[Declaration]) -> int:
    """Return the elements in the largest batch that a rank would have if it were assigned all of these parameters."""
    counts = Counter[MatrixShape]()
    for declared in declarations:
        counts[matrix_shape(declared)] += _expert_count(declared)
    sizes = (min(count, shape.batch_size) * shape.rows * shape.columns for shape, count in counts.items())
    return max(sizes, default=0)


def assign_matrices(shapes: Sequence[MatrixShape], flops: Sequence[float], ranks: Sequence[int]) -> list[Assignment]:
    """Assign matrices to ranks greedily, largest FLOPs first, each to the rank with the fewest FLOPs so far."""
    loads = [(0.0, rank) for rank in ranks]  # This list is a heap.
    last_number: dict[int, int] = {}  # This maps a rank to the matrix that it was assigned last.
    assignments: dict[int, Assignment] = {}
    for number in sorted(range(len(shapes)), key=lambda number: (-flops[number], shapes[number])):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + flops[number], rank))
        if rank not in last_number:
            assignments[number] = Assignment(rank, round=0, position=0)
        else:
            last = assignments[last_number[rank]]
            has_same_shape = shapes[last_number[rank]] == shapes[number]
            if has_same_shape and last.position + 1 < shapes[number].batch_size:
                assignments[number] = Assignment(rank, last.round, last.position + 1)
            else:
                assignments[number] = Assignment(rank, last.round + 1, position=0)
        last_number[rank] = number
    return [assignments[number] for number in range(len(shapes))]


def _fragments(shard: OptimizerShard, assignments: Sequence[Assignment]) -> Iterator[_Fragment]:
    """Yield all ranks' fragments of the parameter of `shard`. `assignments` has one entry for each of its experts."""
    local = shard.slice
    placement = shard.declared.placement
    expert_rows = matrix_shape(shard.declared).rows
    if is_expert(local.parameter):
        group = parallel_state.get_expert_model_parallel_group()
    else:
        group = parallel_state.get_tensor_model_parallel_group()
    for number, peer in enumerate(dist.get_process_group_ranks(group)):
        peer_placement = placement.of_peer(number - group.rank())
        is_replicated = peer_placement is placement
        for replica in local.owners():
            # A peer's replicas lie as far from it as this rank's replicas lie from this rank.
            owner = local.replica_ranks[replica] + peer - dist.get_rank()
            is_copy = replica >= local.shards or (number > 0 and is_replicated)
            elements = local.elements(replica)
            for rectangle in rectangles(peer_placement, elements):
                in_shard = rectangle._replace(start=rectangle.start - elements.start)
                for expert, in_expert in _split_by_expert(in_shard, expert_rows):
                    yield _Fragment(owner, is_copy, shard, assignments[expert], in_expert)


def _split_by_expert(rectangle: Rectangle, expert_rows: int) -> Iterator[tuple[int, Rectangle]]:
    """Yield each expert that a rectangle touches, and the part in it, with rows that count from the expert's first."""
    start, row, column, rows, columns = rectangle
    for expert in range(row // expert_rows, math.ceil((row + rows) / expert_rows)):
        first_row = expert * expert_rows
        top = max(row, first_row)
        bottom = min(row + rows, first_row + expert_rows)
        yield expert, Rectangle(start + (top - row) * columns, top - first_row, column, bottom - top, columns)


class DistributedMuon:
    """Applies a function of whole gradient matrices to the sharded weights of a pipeline stage.

    `flops` gives the cost of a whole parameter. The matrices are sent and processed in `dtype`. With `is_exact`, no
    rounding depends on which matrices share a batch, or on where an element lies in its shard.
    """

    def __init__(
        self,
        shards: Sequence[OptimizerShard],
        flops: Callable[[Declaration], float],
        dtype: torch.dtype,
        is_exact: bool,
    ) -> None:
        self._is_exact = is_exact
        self._group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        self._ranks = dist.get_process_group_ranks(self._group)
        self._rank = dist.get_rank()
        self._empty = shards[0].weight.new_empty(0, dtype=dtype)
        self._rounds = self._plan_rounds(shards, flops)

    def _plan_rounds(self, shards: Sequence[OptimizerShard], flops: Callable[[Declaration], float]) -> list[_Round]:
        shapes: list[MatrixShape] = []
        costs: list[float] = []
        matrices_of_shard: list[slice] = []
        for shard in shards:
            experts = _expert_count(shard.declared)
            matrices_of_shard.append(slice(len(shapes), len(shapes) + experts))
            shapes += [matrix_shape(shard.declared)] * experts
            costs += [flops(shard.declared) / experts] * experts
        assignments = assign_matrices(shapes, costs, self._ranks)

        rounds = [_Round() for _ in range(1 + max(assignment.round for assignment in assignments))]
        for assignment, shape in zip(assignments, shapes, strict=True):
            if assignment.rank == self._rank:
                rounds[assignment.round].batch.append(shape)
        for shard, matrices in zip(shards, matrices_of_shard, strict=True):
            for fragment in _fragments(shard, assignments[matrices]):
                work = rounds[fragment.assignment.round]
                if fragment.assignment.rank == self._rank:
                    work.assigned.append(fragment)
                if fragment.owner == self._rank:
                    work.owned.append(fragment)
        return rounds

    def step(self, function: Callable[[Tensor], Tensor], lr: float) -> None:
        """Subtract `function` of each logical matrix's gradient from its weight, times the matrix's learning rate.

        `function` gets and returns `[count, rows, columns]`. All ranks of the stage must call this together.
        """
        for work in self._rounds:
            batch = self._gather_gradients(work)
            if work.batch:
                self._apply_in_place(function, batch, work.batch[0])
            self._scatter_updates(work, batch, lr)

    def _gather_gradients(self, work: _Round) -> Tensor:
        """Return the whole gradients of this rank's batch, as `[count, rows, columns]`."""
        batch = self._empty
        if work.batch:
            batch = self._empty.new_empty(len(work.batch), work.batch[0].rows, work.batch[0].columns)
        outgoing = [
            (fragment.assignment.rank, fragment.in_shard(fragment.shard.gradient))
            for fragment in work.owned
            if not fragment.is_copy
        ]
        incoming = [(fragment.owner, fragment.in_batch(batch)) for fragment in work.assigned if not fragment.is_copy]
        for destination, gradient in self._all_to_all(outgoing, incoming):
            destination.copy_(gradient)
        return batch

    def _apply_in_place(self, function: Callable[[Tensor], Tensor], batch: Tensor, shape: MatrixShape) -> None:
        """Replace each logical matrix in `batch` by `function` of it."""
        for part in batch.view(len(batch), shape.groups, -1, shape.columns).split(list(shape.parts), 2):
            if self._is_exact:
                for matrix in part.split(1):
                    alone = matrix.clone(memory_format=torch.contiguous_format)
                    matrix.copy_(function(alone.flatten(1, 2)).view_as(matrix))
            else:
                part.copy_(function(part.flatten(1, 2)).view_as(part))

    def _scatter_updates(self, work: _Round, batch: Tensor, lr: float) -> None:
        """Send the updates in `batch` to their owners, and subtract those that arrive from this rank's weights."""
        outgoing = [(fragment.owner, fragment.in_batch(batch)) for fragment in work.assigned]
        incoming = [(fragment.assignment.rank, fragment.in_shard(fragment.shard.weight)) for fragment in work.owned]
        for fragment, (weight, update) in zip(work.owned, self._all_to_all(outgoing, incoming), strict=True):
            rate = lr * fragment.shard.lr_scale
            if self._is_exact:
                weight.sub_(update.float() * rate)
            else:
                weight.sub_(update, alpha=rate)

    def _all_to_all(
        self, outgoing: Sequence[tuple[int, Tensor]], incoming: Sequence[tuple[int, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Send each tensor of `outgoing` to its rank, and pair each tensor of `incoming` with what its rank has sent.

        A sender and a receiver must list their tensors in the same order. What a rank sends to itself is not copied.
        """
        to_send: dict[int, list[Tensor]] = defaultdict(list)
        for rank, tensor in outgoing:
            to_send[rank].append(tensor)
        arrived = {self._rank: iter(to_send.pop(self._rank, []))}
        if len(self._ranks) > 1:
            sizes: dict[int, list[int]] = defaultdict(list)
            for rank, destination in incoming:
                if rank != self._rank:
                    sizes[rank].append(destination.numel())
            flattened = [tensor.to(self._empty.dtype).flatten() for rank in self._ranks for tensor in to_send[rank]]
            send_counts = [sum(tensor.numel() for tensor in to_send[rank]) for rank in self._ranks]
            receive_counts = [sum(sizes[rank]) for rank in self._ranks]
            received = self._empty.new_empty(sum(receive_counts))
            sent = torch.cat([self._empty, *flattened])
            dist.all_to_all_single(received, sent, receive_counts, send_counts, self._group)
            for rank, values in zip(self._ranks, received.split(receive_counts), strict=True):
                if sizes[rank]:
                    arrived[rank] = iter(values.split(sizes[rank]))
        return [(destination, next(arrived[rank]).view_as(destination)) for rank, destination in incoming]
