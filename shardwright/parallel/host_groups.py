"""The two gloo groups over which a process exchanges Python objects, for as long as it is a rank.

Objects never travel over NCCL, which would allocate GPU memory for new connections when PyTorch's cache is fullest.
"""

import os
import resource
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

_SAVING_TIMEOUT = timedelta(days=1)  # The watchdog notices a writer that hangs, once training waits for it.
_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"


class HostGroups(NamedTuple):
    """Two groups of all ranks. None is the default group, for a rank that has no real peers."""

    control: dist.ProcessGroup | None = None
    # A checkpoint is written by a thread, whose collectives must not mix with those of training.
    saving: dist.ProcessGroup | None = None


def make_host_groups(timeout: timedelta) -> HostGroups:
    """Make the groups, and use each once, so that a wrong network shows at the start. All ranks must call this."""
    control = lazy_gloo_group(timeout)
    saving = lazy_gloo_group(timeout)
    for group in (control, saving):
        dist.all_gather_object([None] * group.size(), None, group)
    saving.set_timeout(_SAVING_TIMEOUT)
    return HostGroups(control, saving)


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
