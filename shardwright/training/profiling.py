"""A PyTorch profiler trace of each step that `train.profile` names."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardwright.conf.parse import number_range
from shardwright.store.transfer import made_on_disk
from shardwright.store.url_path import AnyPath

TRACES = "profile"  # This folder of a run holds the traces.


def trace_path(folder: AnyPath, step: int, rank: int) -> AnyPath:
    return folder / TRACES / f"step_{step:08}_rank_{rank}.json.gz"


@contextmanager
def profiled(profile: int | str | None, step: int, folder: AnyPath, rank: int) -> Iterator[None]:
    """Profile the enclosed step if `profile` names it, and write this rank's trace. A step that fails leaves none."""
    if profile is None or step not in number_range(profile):
        yield
        return
    # The profiler also records the GPU where there is one, and synchronizes with it at the end.
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    path = trace_path(folder, step, rank)
    path.parent.mkdir(exist_ok=True)
    with made_on_disk(path) as local:
        profiler.export_chrome_trace(str(local))
