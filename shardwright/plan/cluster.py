"""The machines that a plan is for, and how long a collective between their GPUs takes."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwright.devices import Device
from shardwright.plan.rates import LINK_LATENCY, LINK_SHARE, MATMUL_SHARE, NETWORK_LATENCY, Rates

GIB = 2**30


class Collective(NamedTuple):
    """The bytes that one GPU sends in some collectives, and the time that they take."""

    size: float = 0.0  # bytes
    seconds: float = 0.0

    def times(self, count: float) -> "Collective":
        return Collective(self.size * count, self.seconds * count)

    def plus(self, more: "Collective") -> "Collective":
        return Collective(self.size + more.size, self.seconds + more.seconds)


@dataclass(frozen=True)
class Cluster:
    """A number of equal GPUs in equal nodes, with the planner's assumptions about them."""

    gpus: int
    per_node: int
    name: str  # of the kind of GPU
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
        """Model an all-gather or reduce-scatter of `size` bytes in all, among `ranks` that lie `stride` apart."""
        local_ranks = self._ranks_in_one_node(ranks, stride)
        sent = size * (ranks - 1) / ranks
        # The ranks of a node split what has to cross the network among them.
        return self._collective(sent, over_network=sent / local_ranks if local_ranks < ranks else 0)

    def all_to_all(self, size: float, ranks: int, stride: int) -> Collective:
        """Model an all-to-all of `size` bytes on each of `ranks` that lie `stride` apart."""
        remote_ranks = ranks - self._ranks_in_one_node(ranks, stride)
        return self._collective(size * (ranks - 1) / ranks, over_network=size * remote_ranks / ranks)

    def send(self, size: float) -> Collective:
        """Model a send to the next pipeline rank. Those lie furthest apart, so with two nodes some pair spans both."""
        return self._collective(size, over_network=size if self.gpus > self.per_node else 0)

    def _ranks_in_one_node(self, ranks: int, stride: int) -> int:
        """Return how many ranks of a group share a node, for the group that is worst off."""
        span = ranks * stride
        if self.gpus <= self.per_node or self.per_node % span == 0:
            return ranks
        return max(min(self.per_node // stride, ranks // 2), 1)  # Some group lies across nodes.

    def _collective(self, sent: float, over_network: float) -> Collective:
        if not sent:
            return Collective()
        seconds = max(sent / self.device.link, over_network / self.device.network) / (LINK_SHARE * 1e9)
        return Collective(sent, seconds + (NETWORK_LATENCY if over_network else LINK_LATENCY))
