"""How the pods of a Kubernetes Job start their ranks at the same time, and learn that one of them has ended.

Kubernetes starts and replaces each pod by itself, perhaps hours apart. So before every start, all pods connect to the
first. The connections stay open while the ranks run, and one that closes without a goodbye is a lost pod.
"""

import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

_POLL_SECONDS = 0.5
_CONNECT_SECONDS = 5
_START = b"s"
_GOODBYE = {True: b"y", False: b"n"}  # The key tells whether the pod's ranks have ended without a failure.
# A host that has vanished closes no connection. The kernel gives it up after these seconds, and three probes.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Peers:
    """A pod's connections during one start: the first pod has one to each other pod, and these have one to it."""

    def __init__(self, connections: list[socket.socket]) -> None:
        self._connections = connections
        self.has_failure = False
        self.has_lost_a_pod = False

    def poll(self, seconds: float = _POLL_SECONDS) -> None:
        """Wait for a while, and note which peers have ended."""
        for connection in _readable(self._connections, seconds):
            message = _receive(connection)
            self.has_lost_a_pod |= not message
            self.has_failure |= message != _GOODBYE[True]
            self._connections.remove(connection)
            connection.close()

    def leave(self, is_well: bool) -> None:
        for connection in self._connections:
            with connection, suppress(OSError):
                connection.sendall(_GOODBYE[is_well])
        self._connections = []


def gather_pods(port: int, pods: int, gives_up: Callable[[], bool]) -> Peers | None:
    """As the first pod, wait until all others are connected at the same time. Return None if `gives_up` says so."""
    connections: dict[int, socket.socket] = {}  # These are by the pods' indices.
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    with socket.create_server(("", port), family=family, backlog=pods, dualstack_ipv6=has_ipv6) as server:
        while len(connections) < pods - 1:
            if gives_up():
                for connection in connections.values():
                    connection.close()
                return None
            ready = _readable([server, *connections.values()], _POLL_SECONDS)
            # A pod that waits sends nothing more, so a connection that can be read has closed.
            connections = {index: connection for index, connection in connections.items() if connection not in ready}
            if server in ready:
                with suppress(OSError, ValueError):
                    connection = _kept_alive(server.accept()[0])
                    index = int(connection.recv(16))
                    if index in range(1, pods):
                        connections[index] = connection
    for connection in connections.values():
        with suppress(OSError):
            connection.sendall(_START)
    return Peers(list(connections.values()))


def join_pods(first_pod: str, port: int, index: int, gives_up: Callable[[], bool]) -> Peers | None:
    """As any other pod, wait until the first says that all are there. Return None if `gives_up` says so."""
    while not gives_up():
        with suppress(OSError):  # The first pod may not have a DNS name yet.
            connection = _kept_alive(socket.create_connection((first_pod, port), _CONNECT_SECONDS))
            connection.sendall(str(index).encode())
            while not _readable([connection], _POLL_SECONDS):
                if gives_up():
                    connection.close()
                    return None
            if _receive(connection) == _START:
                return Peers([connection])
            connection.close()
        time.sleep(_POLL_SECONDS)
    return None


def _kept_alive(connection: socket.socket) -> socket.socket:
    connection.settimeout(_CONNECT_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def _readable(connections: list[socket.socket], seconds: float) -> list[socket.socket]:
    poller = select.poll()  # `select.select` takes only the first 1,024 file descriptors.
    for connection in connections:
        poller.register(connection, select.POLLIN)
    ready = {descriptor for descriptor, _ in poller.poll(1000 * seconds)}
    return [connection for connection in connections if connection.fileno() in ready]


def _receive(connection: socket.socket) -> bytes:
    """Read a message, or return nothing if the connection has ended."""
    try:
        return connection.recv(1)
    except OSError:
        return b""
