"""Starting ranks on this machine, and ending them all when one fails."""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from shardwright import urls
from shardwright.conf.schema import ParallelConfig, RunConfig
from shardwright.launch.boards import FolderBoard
from shardwright.launch.failures import FailureLog, FailureReport, report_of, this_host
from shardwright.launch.watchdog import SPARE_SECONDS, Watchdog, longest_wait
from shardwright.training import stopping

PRELOAD = "shardwright.launch.preload"  # This module imports all that a rank needs.
_SECONDS_TO_EXIT = 30
_SHOW_CURSOR = "\x1b[?25h"


class _RankSettings(NamedTuple):
    """What every rank's process gets from its parent."""

    layout: ParallelConfig
    backend: str | None
    rendezvous: str
    failures: FailureLog
    timeout: int
    url_secrets: str  # The fork server may be older than these, so the ranks cannot inherit them.
    work: Callable[..., Any]
    args: tuple[Any, ...]


def warm_up(modules: list[str]) -> None:
    """Import `modules` once, in the background, in the fork server that CPU ranks are forked from."""
    multiprocessing.set_forkserver_preload(modules)
    # The server inherits these handlers, and so outlives a signal that is sent to the whole process group.
    with _handling_stop_signals(signal.SIG_IGN):
        forkserver.ensure_running()
    atexit.register(_kill_fork_server)


def _kill_fork_server() -> None:
    """End the server with this process. After an early error it is still importing, and would hold a pipe open."""
    with suppress(ProcessLookupError):
        os.kill(forkserver._forkserver._forkserver_pid, signal.SIGKILL)  # type: ignore[attr-defined]


def run_ranks(
    layout: ParallelConfig,
    work: Callable[..., Any],
    *args: Any,
    on_gpus: bool = False,
    timeout: int = RunConfig.timeout,
    can_stop: bool = False,
    backend: str | None = None,
) -> list[Any]:
    """Call `work(world, *args)` in a new process for each rank, and return the results by rank.

    A signal kills the ranks, unless the work `can_stop` by itself when it is asked to.
    """
    # An import may initialise CUDA, which does not survive a fork.
    context: Any = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
    processes = []
    pipes = []
    with (
        tempfile.TemporaryDirectory(prefix="shardwright-") as shared_folder,
        _handling_stop_signals(signal.default_int_handler),
    ):
        failures = FailureLog(FolderBoard(Path(shared_folder)), [this_host()] * layout.world_size)
        rendezvous = f"file://{shared_folder}/store"
        settings = _RankSettings(
            layout, backend, rendezvous, failures, timeout, os.environ.get(urls.VARIABLE, ""), work, args
        )
        try:
            for rank in range(layout.world_size):
                parent_end, child_end = context.Pipe()
                process = context.Process(target=_rank_main, args=(rank, child_end, settings))
                processes.append(process)
                process.start()
                child_end.close()
                pipes.append(parent_end)
            with _handling_stop_signals(_forwarding_handler(pipes) if can_stop else signal.default_int_handler):
                results = _collect_results(processes, pipes, failures)
                for process in processes:
                    process.join(_SECONDS_TO_EXIT)
            return results
        except BaseException:
            if sys.stdout.isatty():
                print(_SHOW_CURSOR, flush=True)  # The leader may be killed while its progress bar hides the cursor.
            raise
        finally:
            started = [process for process in processes if process.pid]
            for process in started:
                process.kill()
            for process in started:
                process.join()


@contextmanager
def _handling_stop_signals(handler: Any) -> Iterator[None]:
    previous_handlers = {number: signal.signal(number, handler) for number in stopping.BY_SIGNAL}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _forwarding_handler(pipes: list[Connection]) -> Callable[[int, object], None]:
    """Return a signal handler that asks all ranks to save and stop. A second Ctrl-C does not wait for that."""

    def forward(number: int, _: object) -> None:
        stop = stopping.BY_SIGNAL[signal.Signals(number)]
        if number == signal.SIGINT:
            if stopping.requested() is stop:
                raise KeyboardInterrupt
            with suppress(OSError):
                os.write(2, b"Saving after this step. Press Ctrl-C again to stop without saving.\n")
        stopping.request(stop)
        for pipe in pipes:
            with suppress(OSError):  # The rank may have ended.
                pipe.send(stop)

    return forward


def _collect_results(processes: list[Any], pipes: list[Connection], failures: FailureLog) -> list[Any]:
    """Wait for every rank's result, or raise the error that explains the first failure."""
    results: dict[int, Any] = {}
    running = dict(enumerate(pipes))
    while len(results) < len(pipes):
        ready_pipes = wait(list(running.values()), 0.1)
        for rank in [rank for rank, pipe in running.items() if pipe in ready_pipes]:
            try:
                results[rank] = pickle.loads(running.pop(rank).recv_bytes())
            except (EOFError, ConnectionError):
                processes[rank].join()
                # A time of 0 puts the death before the errors that it has caused in other ranks.
                failures.post(FailureReport(rank, "crash", _describe_exit(processes[rank].exitcode), time=0))
        if error := failures.verdict():
            raise error
    return [results[rank] for rank in range(len(pipes))]


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}."
    killer = signal.Signals(-exit_code)
    text = f"was killed by {killer.name}."
    if killer == signal.SIGKILL:
        text += " If memory ran out, lower train.micro_batch_size or split the model further."
    return text


def _rank_main(rank: int, parent: Connection, settings: _RankSettings) -> None:
    """Join the other ranks, do the work under a watchdog, and send its result to the parent or post its failure."""
    layout = settings.layout
    failures = settings.failures
    stopping.listen()
    threading.Thread(target=_listen_to_parent, args=(parent,), daemon=True).start()
    patience = longest_wait(settings.timeout, layout)
    watchdog = Watchdog(rank, failures, settings.timeout, patience)
    os.environ[urls.VARIABLE] = settings.url_secrets
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(layout.world_size))
    # All ranks are on this machine, whose host name need not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        import torch

        from shardwright.parallel.world import join

        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // layout.world_size, 1))
        store = settings.rendezvous
        with join(layout, store, settings.timeout + SPARE_SECONDS, settings.backend, patience + SPARE_SECONDS) as world:
            watchdog.start(failures.post)
            result = settings.work(world, *settings.args)
        watchdog.stop()
    except BaseException as error:
        watchdog.stop()
        sys.stdout.flush()
        failures.post(report_of(rank, error))
        threading.Event().wait()  # The parent kills this process. Exiting now would make the peers fail too.
    sys.stdout.flush()
    parent.send_bytes(pickle.dumps(result))  # `send` would pass tensors through shared memory.


def _listen_to_parent(parent: Connection) -> None:
    """Receive the parent's requests to stop, and exit when it is gone, so that even SIGKILL leaves no orphan."""
    with suppress(EOFError, OSError):
        while True:
            stopping.request(parent.recv())
    os._exit(1)
