"""Dealing whole matrices to ranks, for a rule whose update of an element depends on the rest of its matrix.

A parameter, or each expert of one, goes to one rank of its pipeline stage. An all-to-all brings its elements there from
the data and tensor ranks that own them, and another takes the result back. Every rank works the whole plan out alone.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.optim.rule import Shard
from shardwright.parallel.layers import is_expert
from shardwright.parallel.mcore import parallel_state
from shardwright.parallel.placement import Declaration, Rectangle, rectangles

BATCH_ELEMENTS = 1 << 26  # a rank takes up to so many at once, which bounds its memory


class Kind(NamedTuple):
    """Of a parameter, or of one of its experts. Those of a kind go through the kernels together."""

    rows: int
    columns: int
    parts: tuple[int, ...]
    groups: int

    @property
    def at_once(self) -> int:
        return max(BATCH_ELEMENTS // (self.rows * self.columns), 1)


class Seat(NamedTuple):
    """Where and when one is worked on."""

    rank: int
    round: int
    place: int  # in that rank's batch


class Fragment(NamedTuple):
    """Elements of one that a rank owns."""

    owner: int
    is_copy: bool  # which gets the result, and sends nothing
    shard: Shard
    expert: int
    rectangle: Rectangle  # in the owner's shard, and in the expert


def kind_of(declared: Declaration) -> Kind:
    assert declared.matrices
    (rows, columns), (parts, groups, experts) = declared.placement.shape, declared.matrices
    return Kind(rows // experts, columns, parts or (rows // (experts * groups),), groups)


def largest_batch(declared: Sequence[Declaration]) -> int:
    """In elements, where one rank gets all."""
    counts = Counter[Kind]()
    for each in declared:
        counts[kind_of(each)] += each.placement.shape[0] // kind_of(each).rows
    return max((min(count, kind.at_once) * kind.rows * kind.columns for kind, count in counts.items()), default=0)


def deal(kinds: Sequence[Kind], costs: Sequence[float], ranks: Sequence[int]) -> list[Seat]:
    """The dearest first, each to the rank that has the least so far."""
    loads, latest, seats = [(0.0, rank) for rank in ranks], dict[int, tuple[Kind, Seat]](), dict[int, Seat]()
    for number in sorted(range(len(kinds)), key=lambda number: (-costs[number], kinds[number])):
        (load, rank), kind = loads[0], kinds[number]
        heapq.heapreplace(loads, (load + costs[number], rank))
        before, seat = latest.get(rank, (None, Seat(rank, -1, 0)))
        joins = before == kind and seat.place + 1 < kind.at_once
        seats[number] = seat._replace(place=seat.place + 1) if joins else Seat(rank, seat.round + 1, 0)
        latest[rank] = kind, seats[number]
    return [seats[number] for number in range(len(kinds))]


def _fragments(shard: Shard) -> Iterator[Fragment]:
    """Those of all ranks."""
    part, placement, me = shard.slice, shard.declared.placement, dist.get_rank()
    height, group = kind_of(shard.declared).rows, parallel_state.get_tensor_model_parallel_group()
    group = parallel_state.get_expert_model_parallel_group() if is_expert(part.parameter) else group
    for number, peer in enumerate(dist.get_process_group_ranks(group)):
        theirs = placement.moved(number - group.rank())
        for replica in part.owners():
            owner, elements = part.replicas[replica] + peer - me, part.elements(replica)
            is_copy = replica >= part.shards or (number > 0 and theirs is placement)
            for at, row, column, rows, columns in rectangles(theirs, elements):
                for expert in range(row // height, math.ceil((row + rows) / height)):
                    top, bottom = max(row, expert * height), min(row + rows, (expert + 1) * height)
                    start = at - elements.start + (top - row) * columns
                    within = Rectangle(start, top - expert * height, column, bottom - top, columns)
                    yield Fragment(owner, is_copy, shard, expert, within)


class Dealer:
    """`cost` is that of a whole parameter. Matrices travel, and are worked on, in `dtype`.

    If it `is_exact`, no rounding depends on which matrices share a batch, or on where an element lies in its shard.
    """

    def __init__(
        self, shards: Sequence[Shard], cost: Callable[[Declaration], float], dtype: torch.dtype, is_exact: bool
    ) -> None:
        self._is_exact = is_exact
        self._group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        self._ranks, self._me = dist.get_process_group_ranks(self._group), dist.get_rank()
        self._empty = shards[0].weight.new_empty(0, dtype=dtype)
        kinds, costs, firsts = list[Kind](), list[float](), list[int]()
        for declared in (shard.declared for shard in shards):
            experts = declared.placement.shape[0] // (kind := kind_of(declared)).rows
            firsts.append(len(kinds))
            kinds += [kind] * experts
            costs += [cost(declared) / experts] * experts
        seats = deal(kinds, costs, self._ranks)
        rounds = range(1 + max(seat.round for seat in seats))
        # For each round: this rank's batch, the fragments in that, and those that this rank owns.
        self._batches: list[list[Kind]] = [[] for _ in rounds]
        self._guests: list[list[tuple[Seat, Fragment]]] = [[] for _ in rounds]
        self._own: list[list[tuple[Seat, Fragment]]] = [[] for _ in rounds]
        for seat, kind in zip(seats, kinds, strict=True):
            self._batches[seat.round] += [kind] * (seat.rank == self._me)
        for shard, first in zip(shards, firsts, strict=True):
            for fragment in _fragments(shard):
                seat = seats[first + fragment.expert]
                self._guests[seat.round] += [(seat, fragment)] * (seat.rank == self._me)
                self._own[seat.round] += [(seat, fragment)] * (fragment.owner == self._me)

    def descend(self, function: Callable[[Tensor], Tensor], lr: float) -> None:
        """Subtract `function` of each matrix's gradient, times its rate. It gets `[count, rows, columns]`."""
        for kinds, guests, own in zip(self._batches, self._guests, self._own, strict=True):
            batch = self._empty.new_empty(len(kinds), *(kinds[0][:2] if kinds else ()))
            places = [(each, _within(batch[seat.place], each.rectangle)) for seat, each in guests]
            sent = [(seat.rank, _owned(each.shard.gradient, each.rectangle)) for seat, each in own if not each.is_copy]
            for place, values in self._exchange(sent, [(each.owner, to) for each, to in places if not each.is_copy]):
                place.copy_(values)
            for _, columns, parts, groups in kinds[:1]:
                for part in batch.view(len(batch), groups, -1, columns).split(list(parts), 2):
                    for some in part.split(1) if self._is_exact else [part]:
                        apart = some.clone(memory_format=torch.contiguous_format) if self._is_exact else some
                        some.copy_(function(apart.flatten(1, 2)).view_as(some))
            weights = [(seat.rank, _owned(each.shard.weight, each.rectangle)) for seat, each in own]
            arrived = self._exchange([(each.owner, place) for each, place in places], weights)
            for (_, each), (weight, update) in zip(own, arrived, strict=True):
                rate = lr * each.shard.lr_scale
                weight.sub_(update.float() * rate) if self._is_exact else weight.sub_(update, alpha=rate)

    def _exchange(
        self, sent: Sequence[tuple[int, Tensor]], expected: Sequence[tuple[int, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of `expected`, with what its rank has `sent` for it. Two ranks list theirs in the same order."""
        leaving, sizes = defaultdict[int, list[Tensor]](list), defaultdict[int, list[int]](list)
        for rank, values in sent:
            leaving[rank].append(values)
        arrived = {self._me: iter(leaving.pop(self._me, []))}
        if len(self._ranks) > 1:
            for rank, like in expected:
                sizes[rank] += [like.numel()] * (rank != self._me)
            parts = [values.to(self._empty.dtype).flatten() for rank in self._ranks for values in leaving[rank]]
            counts = [sum(sizes[rank]) for rank in self._ranks]
            going = [sum(map(Tensor.numel, leaving[rank])) for rank in self._ranks]
            received = self._empty.new_empty(sum(counts))
            dist.all_to_all_single(received, torch.cat([self._empty, *parts]), counts, going, self._group)
            for rank, values in zip(self._ranks, received.split(counts), strict=True):
                arrived.setdefault(rank, iter(values.split(sizes[rank] or [0])))
        return [(like, next(arrived[rank]).view_as(like)) for rank, like in expected]


def _owned(flat: Tensor, where: Rectangle) -> Tensor:
    return flat[where.at : where.at + where.rows * where.columns].view(where.rows, where.columns)


def _within(matrix: Tensor, where: Rectangle) -> Tensor:
    return matrix[where.row : where.row + where.rows, where.column : where.column + where.columns]
