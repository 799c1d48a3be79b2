"""Starting ranks that have the emulated GPU. They talk over gloo."""

import os
from collections.abc import Callable
from typing import Any

from shardwright.conf.schema import ParallelConfig
from shardwright.errors import UserError
from shardwright.launch.local import run_ranks
from shardwright.verify.mock.gpu import Crash, Mock


def run_emulated_ranks(mock: Mock, layout: ParallelConfig, work: Callable[..., Any], *args: Any) -> list[Any]:
    """Call `work(world, *args)` in a new process for each rank, and return the results by rank."""
    try:
        result = mock.call(_start_ranks, layout, work, *args)
    except Crash as crash:
        raise UserError(f"the emulation has crashed: {crash}") from None
    if isinstance(result, UserError):
        raise result
    return result


def _start_ranks(layout: ParallelConfig, work: Callable[..., Any], *args: Any) -> list[Any] | UserError:
    """Start the ranks from the process that has the mock. A user's error is returned, so that it is pickled."""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import.
    try:
        return run_ranks(layout, _in_rank, work, *args, on_gpus=True, backend="gloo")
    except UserError as error:
        # A plain error lacks the exit status of a lost rank, which is meant for a job that may restart.
        return UserError(str(error))


def _in_rank(*args: Any) -> Any:
    from shardwright.verify.emulation.rank import emulated  # This needs the mock, and a CUDA build of torch.

    return emulated(*args)
