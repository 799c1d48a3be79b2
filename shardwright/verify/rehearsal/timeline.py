"""A step's modelled time, from playing its kernels, collectives and waits in order. Nothing here imports torch.

Kernels share one GPU, whatever their stream. The collectives of a process group follow one another, and run beside the
kernels until a stream waits for them.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

Kind = Literal["matmul", "attention", "other", "collective"]
Stream = int | None  # None is the default stream


class Cost(NamedTuple):
    launches: float = 0
    size: float = 0  # the bytes that kernels read and write, or that a GPU sends
    flops: float = 0
    seconds: float = 0
    exposed: float = 0  # of a collective's seconds, those that compute does not hide

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


class Launch(NamedTuple):
    kind: Kind
    name: str
    stream: Stream
    cost: Cost


class Transfer(NamedTuple):
    """A collective, which begins after the work so far on `stream`, and after the earlier ones on its `link`."""

    name: str
    stream: Stream
    link: Hashable
    event: Hashable  # that marks its end
    cost: Cost


class Record(NamedTuple):
    stream: Stream
    event: Hashable


class StreamWait(NamedTuple):
    stream: Stream
    event: Hashable


class HostWait(NamedTuple):
    event: Hashable  # None for all the work on the default stream


Entry = Launch | Transfer | Record | StreamWait | HostWait


class Price(NamedTuple):
    """Of one rank's step."""

    costs: dict[tuple[Kind, str], Cost]
    waits: float  # of the host for the GPU
    seconds: float  # with a host that takes no time
    host_seconds: float
    seconds_with_host: float

    def total(self, *kinds: Kind) -> Cost:
        total = Cost()
        for (kind, _), cost in self.costs.items():
            total = total.plus(cost) if kind in kinds else total
        return total

    @property
    def kernels(self) -> Cost:
        return self.total("matmul", "attention", "other")

    @property
    def hidden_share(self) -> float | None:
        """The share of the collectives' time that compute hides, if there are any."""
        seconds = self.total("collective").seconds
        return 1 - (self.seconds - self.kernels.seconds) / seconds if seconds else None

    def extrapolated(self, further: "Price", steps: float) -> "Price":
        """Go that many times the way from this price to `further`."""

        def along(near: Sequence[float], far: Sequence[float]) -> list[float]:
            return [a + (b - a) * steps for a, b in zip(near, far, strict=True)]

        costs = {key: Cost(*along(self.costs.get(key, Cost()), cost)) for key, cost in further.costs.items()}
        return Price(costs, *along(self[1:], further[1:]))


def launches_in(entries: Sequence[Entry]) -> float:
    return sum(entry.cost.launches for entry in entries if isinstance(entry, Launch | Transfer))


def price_of(entries: Sequence[Entry], host_per_launch: float) -> Price:
    """The host is taken to spend the same seconds on every launch."""
    costs: dict[tuple[Kind, str], Cost] = defaultdict(Cost)
    for entry in entries:
        if isinstance(entry, Launch | Transfer):
            key = entry.kind if isinstance(entry, Launch) else "collective", entry.name
            costs[key] = costs[key].plus(entry.cost)
    seconds, computing = _played(entries), _played(entries, only="")
    for (kind, name), cost in costs.items():
        if kind == "collective":
            costs[kind, name] = cost._replace(exposed=_played(entries, only=name) - computing)
    waits = sum(isinstance(entry, HostWait) for entry in entries)
    return Price(dict(costs), waits, seconds, host_per_launch * launches_in(entries), _played(entries, host_per_launch))


def _played(entries: Sequence[Entry], host_per_launch: float = 0.0, only: str | None = None) -> float:
    """Return when all is done, if of all collectives `only` those of that name take time."""
    host = 0.0
    free: dict[Hashable, float] = defaultdict(float)  # when each stream and link is
    reached: dict[Hashable, float] = defaultdict(float)  # when each event is
    for entry in entries:
        match entry:
            case Launch(_, _, stream, cost):
                host += host_per_launch * cost.launches
                free[stream] = max(free[stream], host) + cost.seconds
                if stream is not None:
                    free[None] += cost.seconds
            case Transfer(name, stream, link, event, cost):
                host += host_per_launch
                seconds = cost.seconds if only in (None, name) else 0
                free[link] = reached[event] = max(free[link], free[stream], host) + seconds
            case Record(stream, event):
                reached[event] = free[stream]
            case StreamWait(stream, event):
                free[stream] = max(free[stream], reached[event])
            case HostWait(event):
                host = max(host, free[None] if event is None else reached[event])
    return max([host, *free.values()])
