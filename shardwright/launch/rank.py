"""Running as one rank that torchrun or srun has started: joining the others, and ending the job when one fails.

No parent process of ours watches these ranks, so they explain a failure themselves, through a board.
"""

import faulthandler
import os
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from shardwright.conf.schema import Config
from shardwright.convert.formats import describe_formats
from shardwright.errors import RankError, TransientError, UserError
from shardwright.launch.batch_script import note_refusal
from shardwright.launch.boards import Board, FolderBoard, StoreBoard
from shardwright.launch.environment import has_lost_torchrun
from shardwright.launch.failures import (
    SECONDS_TO_ANSWER,
    FailureLog,
    FailureReport,
    is_about_peers,
    report_of,
    this_host,
)
from shardwright.launch.watchdog import SPARE_SECONDS, Watchdog, longest_wait
from shardwright.loggers.follower import following
from shardwright.parallel.world import World, join
from shardwright.progress import say
from shardwright.training import stopping
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import Start, data_identity

_FAILURE_LOGS = ".failures"  # This folder lies in the run folder.
_NFS_CACHE_SECONDS = 65
_POLL_SECONDS = 0.1
_LEADERS_START_SECONDS = 1.5  # A watchdog looks for reports once a second.
_SHARE_IT = "Put it on a file system that all hosts share, or in a bucket."


@contextmanager
def joined(config: Config) -> Iterator[World]:
    """Join the other ranks. A lost connection before or after the watchdog's time becomes an error with advice."""
    timeout = config.run.timeout + SPARE_SECONDS
    step_timeout = longest_wait(config.run.timeout, config.parallel) + SPARE_SECONDS
    try:
        with join(config.parallel, timeout=timeout, step_timeout=step_timeout) as world:
            yield world
    except RuntimeError as error:
        if not is_about_peers(error):
            raise
        raise RankError(
            f"rank {os.environ['RANK']} on {this_host()} cannot reach the others, which meet at "
            f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}. Either one has failed, or the "
            "network is wrong: MASTER_ADDR must be rank 0's host, and GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME "
            f"choose the link.\n{error}"
        ) from None


def check_ranks_agree(world: World, start: Start) -> None:
    """Refuse to train if the ranks, each of which has planned its own start, found different checkpoints or data."""
    if len(set(world.gather(start.counters.step))) > 1:
        raise TransientError(f"the ranks see different checkpoints in {start.folder}. {_SHARE_IT}")
    gone = [source.identity for source in start.dataset.gone]
    if len(set(world.gather(str((data_identity(start.dataset), gone))))) > 1:
        raise TransientError("the ranks see different data. Give every host the same files as data.path.")


@contextmanager
def claimed_by_leader(world: World, start: Start) -> Iterator[FailureLog]:
    """Have the leader claim the run folder and start the logger. Yield a new failure log that all ranks can see."""
    leaders_token = world.gather(secrets.token_hex(8))[0]
    with ExitStack() as stack:
        world.on_all_ranks(lambda: _claim(start, stack) if world.is_leader else None)
        board: Board
        if isinstance(start.folder, Path):
            board = _shared_board(world, start.folder / _FAILURE_LOGS / leaders_token, start.config.run.timeout, stack)
        else:
            board = StoreBoard(leaders_token)
        yield FailureLog(board, hosts=world.gather(this_host()))
        # No rank may end well before the leader has stored the last records.
        world.on_all_ranks(stack.close)


def _claim(start: Start, stack: ExitStack) -> None:
    stack.enter_context(RunFolder(start.folder).claimed(start))
    say(describe_formats(start.config, start.extras.context))
    stack.enter_context(following(start))


def _shared_board(world: World, folder: Path, timeout: int, stack: ExitStack) -> FolderBoard:
    """Have the leader create `folder` until `stack` closes, and refuse to go on unless every rank can see it."""

    def create() -> None:
        shutil.rmtree(folder.parent, ignore_errors=True)
        folder.mkdir(parents=True)
        stack.callback(shutil.rmtree, folder.parent, ignore_errors=True)

    world.on_all_ranks(lambda: create() if world.is_leader else None)
    if not all(world.gather(_wait_until_visible(folder, min(timeout, _NFS_CACHE_SECONDS)))):
        raise TransientError(f"not every rank can see {folder.parents[1]}. {_SHARE_IT}")
    return FolderBoard(folder)


def _wait_until_visible(path: Path, seconds: int) -> bool:
    """Wait for a path that another host has created, and tell whether it appeared.

    NFS remembers that a name was missing, until the folder that holds it is opened or its cache expires.
    """
    for _ in range(seconds):
        for parent in reversed(path.parents):
            with suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))
        if path.exists():
            return True
        time.sleep(1)
    return False


def run_watched(
    world: World, work: Callable[[World, Start], stopping.Stop | None], start: Start, failures: FailureLog
) -> stopping.Stop | None:
    """Call `work` under a watchdog. If any rank fails or hangs, this process exits once the cause is printed."""
    exit_lock = threading.Lock()

    def fail(report: FailureReport) -> NoReturn:
        faulthandler.dump_traceback_later(SPARE_SECONDS, exit=True)  # This ends the rank if the file system hangs too.
        with exit_lock:  # The watchdog and the main thread may both get here.
            _end_job(report, failures, RunFolder(start.folder))

    def stop_if_orphaned() -> None:
        if has_lost_torchrun():
            stopping.request(stopping.BY_ORPHANING)

    stopping.listen()
    timeout = start.config.run.timeout
    watchdog = Watchdog(world.rank, failures, timeout, longest_wait(timeout, world.layout))
    watchdog.start(fail, stop_if_orphaned)
    try:
        return work(world, start)
    except BaseException as error:
        fail(report_of(world.rank, error))
    finally:
        watchdog.stop()


def _end_job(report: FailureReport, failures: FailureLog, folder: RunFolder) -> NoReturn:
    """Post this rank's report, and exit. No rank leaves before the cause is printed.

    A launcher kills all ranks when one exits. Each torchrun has an output of its own, and srun has one for all.
    The first rank of each output prints the cause there, and then posts the exit status, for which the others wait.
    """
    status = RankError.exit_status
    board = failures.board
    output = f"log{os.environ.get('GROUP_RANK', '')}"
    is_in_a_bucket = not isinstance(folder.path, Path)
    is_leader = report.rank == 0
    try:
        failures.post(report)
        if is_in_a_bucket and not is_leader:  # Only the leader has the run's records, so it goes first if it is alive.
            time.sleep(_LEADERS_START_SECONDS)
        if board.is_first(output):
            error = _wait_for_verdict(failures)
            print(f"error: {error}", file=sys.stderr, flush=True)
            if is_leader if is_in_a_bucket else board.is_first("record"):
                folder.record_end("failed", str(error))
            note_refusal(error)
            board.post(output, "status", str(error.exit_status))
        status = _wait_for_exit_status(board, output)
        if is_in_a_bucket and is_leader:  # The board ends with this process.
            time.sleep(2 * _LEADERS_START_SECONDS)
    except OSError as error:
        cause = "rank 0 has died or does not answer, as seen by " if isinstance(error, ConnectionError) else ""
        print(f"error: {cause}rank {report.rank} on {this_host()}: {report.text}", file=sys.stderr)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # The main thread may be inside a collective that will never end.


def _wait_for_verdict(failures: FailureLog) -> UserError:
    while (error := failures.verdict()) is None:
        time.sleep(_POLL_SECONDS)
    return error


def _wait_for_exit_status(board: Board, output: str) -> int:
    deadline = time.monotonic() + 2 * SECONDS_TO_ANSWER
    while not (statuses := board.lines(output)):
        if time.monotonic() >= deadline:
            return RankError.exit_status
        time.sleep(_POLL_SECONDS)
    return int(statuses[0])
