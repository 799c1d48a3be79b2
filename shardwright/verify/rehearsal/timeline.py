"""A step's modelled time, from playing its kernels, collectives and waits in order. Nothing here imports torch.

Kernels share one GPU, whatever their stream. The collectives of a process group follow one another, and run beside the
kernels until a stream waits for them.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import Literal, NamedTuple

CostKind = Literal["matmul", "attention", "other", "collective"]
Stream = int | None  # None is the default stream.


class Cost(NamedTuple):
    """The summed work and modelled time of some kernels or collectives."""

    launches: float = 0
    size: float = 0  # the bytes that kernels read and write, or that a GPU sends
    flops: float = 0
    seconds: float = 0
    exposed: float = 0  # of a collective's seconds, those that compute does not hide

    def plus(self, more: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, more, strict=True)))


class Launch(NamedTuple):
    """The kernels of one operator."""

    kind: CostKind
    name: str
    stream: Stream
    cost: Cost


class Transfer(NamedTuple):
    """A collective, which begins after the work so far on `stream`, and after the earlier ones on its `link`."""

    name: str
    stream: Stream
    link: Hashable
    event: Hashable  # This event marks its end.
    cost: Cost


class Record(NamedTuple):
    """A CUDA event, which is reached after the work so far on `stream`."""

    stream: Stream
    event: Hashable


class StreamWait(NamedTuple):
    """A wait of all later work on `stream` for an event."""

    stream: Stream
    event: Hashable


class HostWait(NamedTuple):
    """A wait of the host for an event."""

    event: Hashable  # None for all the work on the default stream


TimelineEntry = Launch | Transfer | Record | StreamWait | HostWait


class Price(NamedTuple):
    """The modelled cost of one rank's step."""

    costs: dict[tuple[CostKind, str], Cost]  # by kind and name
    waits: float  # how often the host waits for the GPU
    seconds: float  # with a host that takes no time
    host_seconds: float
    seconds_with_host: float

    def total(self, *kinds: CostKind) -> Cost:
        """Add up the costs of these kinds."""
        total = Cost()
        for (kind, _), cost in self.costs.items():
            if kind in kinds:
                total = total.plus(cost)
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
        """Extrapolate linearly: go `steps` times the way from this price to `further`."""

        def along(near: Sequence[float], far: Sequence[float]) -> list[float]:
            return [a + (b - a) * steps for a, b in zip(near, far, strict=True)]

        costs = {key: Cost(*along(self.costs.get(key, Cost()), cost)) for key, cost in further.costs.items()}
        return Price(costs, *along(self[1:], further[1:]))


def launches_in(entries: Sequence[TimelineEntry]) -> float:
    """Count the launches of kernels and collectives."""
    return sum(entry.cost.launches for entry in entries if isinstance(entry, Launch | Transfer))


def price_of(entries: Sequence[TimelineEntry], host_per_launch: float) -> Price:
    """Model the time of a recorded step. The host is taken to spend the same seconds on every launch."""
    costs: dict[tuple[CostKind, str], Cost] = defaultdict(Cost)
    for entry in entries:
        if isinstance(entry, Launch | Transfer):
            kind: CostKind = entry.kind if isinstance(entry, Launch) else "collective"
            costs[kind, entry.name] = costs[kind, entry.name].plus(entry.cost)
    without_collectives = _finish_time(entries, collectives=())
    for (kind, name), cost in costs.items():
        if kind == "collective":
            costs[kind, name] = cost._replace(exposed=_finish_time(entries, collectives=[name]) - without_collectives)
    return Price(
        costs=dict(costs),
        waits=sum(isinstance(entry, HostWait) for entry in entries),
        seconds=_finish_time(entries),
        host_seconds=host_per_launch * launches_in(entries),
        seconds_with_host=_finish_time(entries, host_per_launch),
    )


def _finish_time(
    entries: Sequence[TimelineEntry], host_per_launch: float = 0.0, collectives: Container[str] | None = None
) -> float:
    """Play the entries, and return when all is done. If `collectives` names some, the others take no time."""
    host = 0.0
    free: dict[Hashable, float] = defaultdict(float)  # when each stream and link has finished its work so far
    reached: dict[Hashable, float] = defaultdict(float)  # when each event is reached
    for entry in entries:
        match entry:
            case Launch(_, _, stream, cost):
                host += host_per_launch * cost.launches
                free[stream] = max(free[stream], host) + cost.seconds
                if stream is not None:  # The kernel takes the GPU away from the default stream too.
                    free[None] += cost.seconds
            case Transfer(name, stream, link, event, cost):
                host += host_per_launch
                seconds = cost.seconds if collectives is None or name in collectives else 0
                free[link] = reached[event] = max(free[link], free[stream], host) + seconds
            case Record(stream, event):
                reached[event] = free[stream]
            case StreamWait(stream, event):
                free[stream] = max(free[stream], reached[event])
            case HostWait(event):
                host = max(host, free[None] if event is None else reached[event])
    return max([host, *free.values()])
