"""Starting ranks on this machine, and ending them all when one fails."""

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
from typing import Any

from shardwright import urls
from shardwright.conf.schema import ParallelConfig, RunConfig
from shardwright.launch.failures import FailureLog, Report, report_of, this_host
from shardwright.launch.watchdog import Watchdog, longest_wait
from shardwright.training import stopping

PRELOAD = "shardwright.launch.preload"  # the module that imports all that a rank needs
SPARE_SECONDS = 60  # PyTorch's own timeouts come this much after the watchdog's, which says more
_SECONDS_TO_EXIT = 30
_SHOW_CURSOR = "\x1b[?25h"


def warm_up(modules: list[str]) -> None:
    """Import `modules` once, in the background, in the process that CPU ranks are forked from."""
    multiprocessing.set_forkserver_preload(modules)
    with _handling_signals(signal.SIG_IGN):  # which it inherits: it must outlive one sent to the whole group
        forkserver.ensure_running()


@contextmanager
def _handling_signals(handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in stopping.BY_SIGNAL}
    try:
        yield
    finally:
        for number, each in previous.items():
            signal.signal(number, each)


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

    A signal ends the ranks, unless the work `can_stop` by itself when it is asked to.
    """
    # An import may initialise CUDA, which does not survive a fork.
    context: Any = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
    processes, pipes = [], []
    url_secrets = os.environ.get(urls.VARIABLE, "")  # the process that ranks are forked from may be older than these
    with tempfile.TemporaryDirectory(prefix="shardwright-") as meeting, _handling_signals(signal.default_int_handler):
        failures = FailureLog(Path(meeting), [this_host()] * layout.world_size)
        try:
            for rank in range(layout.world_size):
                ours, theirs = context.Pipe()
                arguments = rank, layout, backend, failures, timeout, url_secrets, theirs, work, args
                processes.append(context.Process(target=_rank, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            with _handling_signals(_passing_on(pipes) if can_stop else signal.default_int_handler):
                results = _collect(processes, pipes, failures)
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


def _passing_on(pipes: list[Connection]) -> Callable[[int, object], None]:
    def pass_on(number: int, _: object) -> None:
        stop = stopping.BY_SIGNAL[signal.Signals(number)]
        if number == signal.SIGINT:
            if stopping.asked() is stop:
                raise KeyboardInterrupt
            with suppress(OSError):
                os.write(2, b"Saving after this step. Press Ctrl-C again to stop without saving.\n")
        stopping.ask(stop)
        for pipe in pipes:
            with suppress(OSError):  # the rank has ended
                pipe.send(stop)

    return pass_on


def _collect(processes: list[Any], pipes: list[Connection], failures: FailureLog) -> list[Any]:
    results: dict[int, Any] = {}
    running = dict(enumerate(pipes))
    while len(results) < len(pipes):
        ready = wait(list(running.values()), 0.1)
        for rank in [rank for rank, pipe in running.items() if pipe in ready]:
            try:
                results[rank] = pickle.loads(running.pop(rank).recv_bytes())
            except (EOFError, ConnectionError):
                processes[rank].join()
                failures.post(Report(rank, "crash", _ending(processes[rank].exitcode), 0))
        if error := failures.verdict():
            raise error
    return [results[rank] for rank in range(len(pipes))]


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}."
    hint = " If memory ran out, lower train.micro_batch_size or split the model further."
    return f"was killed by {signal.Signals(-code).name}." + (hint if -code == signal.SIGKILL else "")


def _rank(
    rank: int,
    layout: ParallelConfig,
    backend: str | None,
    failures: FailureLog,
    timeout: int,
    url_secrets: str,
    parent: Connection,
    work: Callable[..., Any],
    args: Any,
) -> None:
    stopping.listen()
    threading.Thread(target=_obey, args=(parent,), daemon=True).start()
    patience = longest_wait(timeout, layout)
    watchdog = Watchdog(rank, failures, timeout, patience)
    os.environ[urls.VARIABLE] = url_secrets
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(layout.world_size))
    # All ranks are on this machine, whose host name need not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        import torch

        from shardwright.parallel.world import join

        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // layout.world_size, 1))
        store = f"file://{failures.folder}/store"
        with join(layout, store, timeout + SPARE_SECONDS, backend, patience + SPARE_SECONDS) as world:
            watchdog.start(failures.post)
            result = work(world, *args)
        watchdog.stop()
    except BaseException as error:
        watchdog.stop()
        sys.stdout.flush()
        failures.post(report_of(rank, error))
        threading.Event().wait()  # for the parent to end it; leaving would make the peers fail too
    sys.stdout.flush()
    parent.send_bytes(pickle.dumps(result))  # not `send`, which would pass tensors through shared memory


def _obey(parent: Connection) -> None:
    """Take the parent's requests to stop, and leave no orphan even when it is killed outright."""
    with suppress(EOFError, OSError):
        while True:
            stopping.ask(parent.recv())
    os._exit(1)
