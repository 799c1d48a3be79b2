"""Starting ranks on this machine, and ending them all when one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from shardwright.conf.schema import ParallelConfig
from shardwright.errors import UserError

_SECONDS_TO_EXIT = 30
_SHOW_CURSOR = "\x1b[?25h"


class RankError(UserError):
    """A rank crashed or was killed. The message has its traceback."""


class _Failure(NamedTuple):
    time: float
    error: UserError


def warm_up(modules: list[str]) -> None:
    """Import `modules` once, in the background, in the process that CPU ranks are forked from."""
    multiprocessing.set_forkserver_preload(modules)
    # Started with Ctrl-C ignored, or one during its imports would print a second traceback.
    with _handling(signal.SIGINT, signal.SIG_IGN):
        forkserver.ensure_running()


@contextmanager
def _handling(number: int, handler: Any) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def run_ranks(layout: ParallelConfig, work: Callable[..., Any], *args: Any, on_gpus: bool = False) -> list[Any]:
    """Call `work(world, *args)` in a new process for each rank, and return the results by rank."""
    # An import may initialise CUDA, which does not survive a fork.
    context: Any = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
    processes, pipes = [], []
    with (
        tempfile.TemporaryDirectory(prefix="shardwright-") as meeting,
        _handling(signal.SIGTERM, signal.default_int_handler),  # as Ctrl-C
    ):
        try:
            for rank in range(layout.world_size):
                ours, theirs = context.Pipe()
                processes.append(context.Process(target=_rank, args=(rank, layout, meeting, theirs, work, args)))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            results = _collect(processes, pipes)
            for process in processes:
                process.join(_SECONDS_TO_EXIT)
            return results
        except BaseException:
            if sys.stdout.isatty():
                print(_SHOW_CURSOR, flush=True)  # the leader may be killed under its progress bar
            raise
        finally:
            started = [process for process in processes if process.pid]
            for process in started:
                process.kill()
            for process in started:
                process.join()


def _collect(processes: list[Any], pipes: list[Connection]) -> list[Any]:
    results: dict[int, Any] = {}
    failures: list[_Failure] = []
    while len(results) < len(pipes):
        # One failure makes its peers fail. Hear them out for a moment, and report the first.
        ready = wait([pipe for rank, pipe in enumerate(pipes) if rank not in results], 0.5 if failures else None)
        if not ready:
            break
        for rank in (rank for rank, pipe in enumerate(pipes) if pipe in ready):
            try:
                results[rank] = pickle.loads(pipes[rank].recv_bytes())
            except (EOFError, ConnectionError):
                processes[rank].join()
                results[rank] = _Failure(0, RankError(f"rank {rank} {_ending(processes[rank].exitcode)}"))
            if isinstance(results[rank], _Failure):
                failures.append(results[rank])
    if failures:
        raise min(failures, key=lambda failure: failure.time).error
    return [results[rank] for rank in range(len(pipes))]


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}."
    hint = " If memory ran out, lower train.micro_batch_size or split the model further."
    return f"was killed by {signal.Signals(-code).name}." + (hint if -code == signal.SIGKILL else "")


def _rank(
    rank: int, layout: ParallelConfig, meeting: str, parent: Connection, work: Callable[..., Any], args: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends the ranks
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(layout.world_size))
    # All ranks are on this machine, whose host name need not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        import torch

        from shardwright.parallel.world import join

        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // layout.world_size, 1))
        with join(layout, f"file://{meeting}/store") as world:
            result = work(world, *args)
    except (UserError, OSError) as error:
        result = _Failure(time.time(), UserError(str(error)))
    except BaseException:
        result = _Failure(time.time(), RankError(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}"))
    sys.stdout.flush()
    parent.send_bytes(pickle.dumps(result))  # not `send`, which would pass tensors through shared memory
    if isinstance(result, _Failure):
        threading.Event().wait()  # for the parent to end it; leaving would make the peers fail too


def _end_with(parent: Connection) -> None:
    """Leave no orphan, even when the parent is killed outright."""
    wait([parent])
    os._exit(1)
