"""The two gloo groups over which a process exchanges Python objects, for as long as it is a rank.

Objects never travel over NCCL, which would allocate GPU memory for new connections when PyTorch's cache is fullest.
"""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Literal

import torch.distributed as dist

# A checkpoint is written by a thread, whose collectives must not mix with those of training.
Purpose = Literal["control", "saving"]
_SAVING_TIMEOUT = timedelta(days=1)  # The watchdog notices a writer that hangs, once training waits for it.
_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"
_groups: dict[Purpose, dist.ProcessGroup] = {}


def host_group(purpose: Purpose) -> dist.ProcessGroup | None:
    """Return the group of all ranks for that purpose. Outside `connected` it is None, which is the default group."""
    return _groups.get(purpose)


@contextmanager
def connected(timeout: timedelta) -> Iterator[None]:
    """Make the groups, and use each once, so that a wrong network shows at the start. All ranks must call this."""
    _groups["control"] = lazy_gloo_group(timeout)
    _groups["saving"] = lazy_gloo_group(timeout)
    for group in _groups.values():
        dist.all_gather_object([None] * group.size(), None, group)
    _groups["saving"].set_timeout(_SAVING_TIMEOUT)
    try:
        yield
    finally:
        _groups.clear()


def lazy_gloo_group(timeout: timedelta) -> dist.ProcessGroup:
    """Make a group that opens a socket to a peer when it first talks to it. By default, gloo opens one to all."""
    was_set = _LAZY_INIT in os.environ
    os.environ.setdefault(_LAZY_INIT, "1")  # `new_group` has no argument for this.
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    finally:
        if not was_set:  # The groups that train on CPUs stay as they are.
            del os.environ[_LAZY_INIT]


def allow_many_open_files() -> None:
    """Raise the usual limit of 1,024. The leader has a socket for each rank in its store, and one more for saving."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
