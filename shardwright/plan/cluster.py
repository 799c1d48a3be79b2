"""The machines that a plan is for, and how long a collective between their GPUs takes."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwright.devices import Device
from shardwright.plan.rates import LINK_LATENCY, LINK_SHARE, MATMUL_SHARE, NETWORK_LATENCY, Rates

GIB = 2**30


class Collective(NamedTuple):
    """What a GPU sends."""

    size: float = 0.0  # bytes
    seconds: float = 0.0

    def times(self, count: float) -> "Collective":
        return Collective(self.size * count, self.seconds * count)

    def plus(self, other: "Collective") -> "Collective":
        return Collective(self.size + other.size, self.seconds + other.seconds)


@dataclass(frozen=True)
class Cluster:
    gpus: int
    per_node: int
    name: str
    device: Device
    memory: float  # GiB of each GPU
    reserve: float  # the share of that which a plan leaves free
    efficiency: float = MATMUL_SHARE  # the share of the peak that matmuls reach

    @property
    def room(self) -> float:
        """The bytes that a rank may take."""
        return self.memory * GIB * (1 - self.reserve)

    @property
    def rates(self) -> Rates:
        return Rates(self.device, self.efficiency)

    def gather(self, size: float, ranks: int, stride: int) -> Collective:
        """An all-gather or reduce-scatter of `size` bytes in all, among `ranks` that lie `stride` apart."""
        near, sent = self._in_one_node(ranks, stride), size * (ranks - 1) / ranks
        return self._collective(sent, sent / near if near < ranks else 0)  # a node's ranks share out the network's part

    def all_to_all(self, size: float, ranks: int, stride: int) -> Collective:
        """Of `size` bytes on each rank."""
        return self._collective(size * (ranks - 1) / ranks, size * (ranks - self._in_one_node(ranks, stride)) / ranks)

    def send(self, size: float) -> Collective:
        """To the next pipeline rank. Those lie furthest apart, so some pair is on two nodes if there are two."""
        return self._collective(size, size if self.gpus > self.per_node else 0)

    def _in_one_node(self, ranks: int, stride: int) -> int:
        span = ranks * stride
        if self.gpus <= self.per_node or self.per_node % span == 0:
            return ranks
        return max(min(self.per_node // stride, ranks // 2), 1)  # some group lies across nodes

    def _collective(self, sent: float, over_network: float) -> Collective:
        if not sent:
            return Collective()
        seconds = max(sent / self.device.link, over_network / self.device.network) / (LINK_SHARE * 1e9)
        return Collective(sent, seconds + (NETWORK_LATENCY if over_network else LINK_LATENCY))
