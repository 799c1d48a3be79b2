"""A process that is one rank, and how it ends when torchrun or srun has started it."""

import faulthandler
import os
import secrets
import shutil
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from shardwright.conf.schema import Config
from shardwright.convert.formats import describe_formats
from shardwright.errors import RankError, TransientError
from shardwright.launch.batch_script import note_refusal
from shardwright.launch.failures import SECONDS_TO_ANSWER, FailureLog, Report, is_about_peers, report_of, this_host
from shardwright.launch.local import SPARE_SECONDS
from shardwright.launch.next_steps import next_steps
from shardwright.launch.start import plan_start
from shardwright.launch.watchdog import Watchdog, longest_wait
from shardwright.loggers.follower import following
from shardwright.progress import say
from shardwright.training import stopping
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import Start, data_identity

if TYPE_CHECKING:
    from shardwright.parallel.world import World

_FAILURE_LOGS = ".failures"  # in the run folder
_SECONDS_OF_NFS_CACHE = 65
_LAUNCHER = os.getppid()
_SHARE_IT = "Put it on a file system that all hosts share."


def train_rank(world: "World", start: Start) -> stopping.Stop | None:
    from shardwright.launch.build_trainer import build_trainer  # in the ranks; their parent needs no megatron-core
    from shardwright.training.campaign import run_campaign

    return run_campaign(world, start, build_trainer, next_steps(start))


def run_as_rank(config: Config) -> stopping.Stop | None:
    try:
        return _run_as_rank(config)
    except RuntimeError as error:  # before or after the watchdog's time
        if not is_about_peers(error):
            raise
        raise RankError(
            f"rank {os.environ['RANK']} on {this_host()} cannot reach the others, which meet at "
            f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}. Either one has failed, or the "
            "network is wrong: MASTER_ADDR must be rank 0's host, and GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME "
            f"choose the link.\n{error}"
        ) from None


def _run_as_rank(config: Config) -> stopping.Stop | None:
    from shardwright.parallel.world import gather, join, on_all_ranks

    timeout = config.run.timeout + SPARE_SECONDS
    step_timeout = longest_wait(config.run.timeout, config.parallel) + SPARE_SECONDS
    with join(config.parallel, timeout=timeout, step_timeout=step_timeout) as world, ExitStack() as stack:
        # Every rank plans, so that hosts with caches of their own each prepare raw text.
        start = on_all_ranks(lambda: plan_start(config, say), is_alike=True)
        folder = RunFolder(start.folder)
        if len(set(gather(start.counters.step))) > 1:
            raise TransientError(f"the ranks see different checkpoints in {folder.path}. {_SHARE_IT}")
        gone = [source.identity for source in start.dataset.gone]
        if len(set(gather(str((data_identity(start.dataset), gone))))) > 1:
            raise TransientError("the ranks see different data. Give every host the same files as data.path.")
        if not start.has_work:
            on_all_ranks(lambda: say(folder.settle(start)) if world.is_leader else None)
            return None

        failures = FailureLog(folder.path / _FAILURE_LOGS / gather(secrets.token_hex(8))[0], gather(this_host()))
        on_all_ranks(lambda: _claim(start, failures, stack) if world.is_leader else None)
        if not all(gather(_appears(failures.folder, min(config.run.timeout, _SECONDS_OF_NFS_CACHE)))):
            raise TransientError(f"not every rank can see {folder.path}. {_SHARE_IT}")
        return _train_watched(world, start, failures)


def _appears(path: Path, seconds: int) -> bool:
    """NFS remembers that a name was missing, until the folder that holds it is opened or its cache expires."""
    for _ in range(seconds):
        for parent in reversed(path.parents):
            with suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))
        if path.exists():
            return True
        time.sleep(1)
    return False


def _claim(start: Start, failures: FailureLog, stack: ExitStack) -> None:
    stack.enter_context(RunFolder(start.folder).claimed(start))
    shutil.rmtree(failures.folder.parent, ignore_errors=True)
    say(describe_formats(start.config, start.extras.context))
    failures.folder.mkdir(parents=True)
    stack.callback(shutil.rmtree, failures.folder.parent, ignore_errors=True)
    stack.enter_context(following(start))


def _train_watched(world: "World", start: Start, failures: FailureLog) -> stopping.Stop | None:
    timeout, ending = start.config.run.timeout, threading.Lock()

    def fail(report: Report) -> NoReturn:
        faulthandler.dump_traceback_later(SPARE_SECONDS, exit=True)  # should the file system hang too
        with ending:  # the watchdog and the main thread may both get here
            _end_job(report, failures, RunFolder(start.folder))

    def each_second() -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _LAUNCHER:  # USR1 kills torchrun
            stopping.ask(stopping.BY_ORPHANING)

    stopping.listen()
    watchdog = Watchdog(world.rank, failures, timeout, longest_wait(timeout, world.layout))
    watchdog.start(fail, each_second)
    try:
        return train_rank(world, start)
    except BaseException as error:
        fail(report_of(world.rank, error))
    finally:
        watchdog.stop()


def _end_job(report: Report, failures: FailureLog, folder: RunFolder) -> NoReturn:
    """No rank leaves before the cause is printed, since its launcher would then kill the others."""
    status = RankError.exit_status
    try:
        failures.post(report)
        log = f"log{os.environ.get('GROUP_RANK', '')}"  # each torchrun has its own, and srun one for all
        is_teller = _is_first(failures.folder / log)
        error = None
        while is_teller and not (error := failures.verdict()):
            time.sleep(0.1)
        if error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            if _is_first(failures.folder / "record"):
                folder.record_end("failed", str(error))
            note_refusal(folder.path, error)
            (failures.folder / log / str(error.exit_status)).touch()
        deadline = time.monotonic() + 2 * SECONDS_TO_ANSWER
        while not (told := list((failures.folder / log).iterdir())) and time.monotonic() < deadline:
            time.sleep(0.1)
        status = int(told[0].name) if told else status
    except OSError:
        print(f"error: rank {report.rank} on {this_host()}: {report.text}", file=sys.stderr)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # the main thread may be inside a collective that will never end


def _is_first(token: Path) -> bool:
    try:
        token.mkdir()
    except FileExistsError:
        return False
    return True
