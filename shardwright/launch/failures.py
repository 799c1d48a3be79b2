"""Finding the rank that caused a failure.

One failure makes all ranks fail, so each posts a report of what it knows, and one process explains them. Reports
travel by a board, and not by the ranks' own connections, which may be what has failed.
"""

import json
import re
import secrets
import socket
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from shardwright.errors import RankError, SharedError, TransientError, UserError, is_transient
from shardwright.launch.boards import Board

SECONDS_TO_ANSWER = 5  # A rank that has posted no report after this long counts as dead.
_SECONDS_FOR_EARLIER_CAUSES = 0.3  # The report of the first cause may arrive a little after later ones.
_MOVEMENT = "movement"
_REPORTS = "report"
_MAX_LISTED_HOSTS = 8
_LOST_PEER = re.compile(r"(Connection (closed|reset)|Timed out|Broken pipe|remote process exited)", re.IGNORECASE)
_MEMORY_ADVICE = (
    " To need less, lower train.micro_batch_size, or set model.activations_checkpoint_granularity=full or "
    "parallel.shard=full. `shardwright plan` lists the layouts that fit."
)

FailureKind = Literal[
    "shared",  # All ranks raised the same error together.
    "transient",  # They did, and another start may get past it.
    "mistake",  # This rank alone met a user's mistake or a file-system error.
    "crash",  # This rank raised any other exception, or died.
    "hangs",  # This rank stands still, and is not waiting for the others.
    "waits",  # This rank is waiting for another, or has lost its connection to one.
]


class FailureReport(NamedTuple):
    """What one rank knows of a failure."""

    rank: int
    kind: FailureKind
    text: str
    time: float


def report_of(rank: int, error: BaseException) -> FailureReport:
    """Classify an exception that a rank has raised."""
    if isinstance(error, SharedError):
        return FailureReport(rank, "transient" if is_transient(error) else "shared", str(error), time.time())
    if isinstance(error, UserError | OSError):
        return FailureReport(rank, "mistake", str(error), time.time())
    text = "".join(traceback.format_exception(error)).rstrip()
    if type(error).__name__ == "OutOfMemoryError":
        text += _MEMORY_ADVICE
    if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        return FailureReport(rank, "waits", text, time.time())
    return FailureReport(rank, "crash", f"failed:\n{text}", time.time())


def is_about_peers(error: RuntimeError) -> bool:
    """Tell whether an error comes from the communication between ranks."""
    return type(error).__module__.startswith("torch.distributed") or bool(re.search("gloo|nccl", str(error), re.I))


def this_host() -> str:
    return socket.gethostname()


class FailureLog:
    """The ranks' reports, on a board. `hosts` has the host of each rank."""

    def __init__(self, board: Board, hosts: Sequence[str]) -> None:
        self.board = board
        self._hosts = hosts
        self._first_seen = 0.0

    def post(self, report: FailureReport) -> None:
        self.board.post(_REPORTS, f"{report.rank}-{report.kind}", json.dumps(report))

    def note_movement(self) -> None:
        """Tell the ranks that wait that this one is at work, though it has not ended a step."""
        with suppress(OSError):
            self.board.set(_MOVEMENT, secrets.token_hex(8))

    def latest_movement(self) -> str:
        """Return a value that changes with each `note_movement`. The file's time would not do, since NFS caches it."""
        try:
            return self.board.get(_MOVEMENT)
        except OSError:
            return ""

    def has_reports(self) -> bool:
        """Tell whether any rank has failed. A board that has gone with rank 0 says so too."""
        try:
            return bool(self.board.lines(_REPORTS))
        except ConnectionError:
            return True

    def verdict(self) -> UserError | None:
        """Return the error that explains the reports, or None while more of them may still arrive."""
        reports = [FailureReport(*json.loads(line)) for line in self.board.lines(_REPORTS)]
        reports.sort(key=lambda report: report.time)
        if not reports:
            return None
        self._first_seen = self._first_seen or time.monotonic()
        waited = time.monotonic() - self._first_seen
        causes = [report for report in reports if report.kind not in ("hangs", "waits")]
        if causes:
            return self._blame(causes[0]) if waited > _SECONDS_FOR_EARLIER_CAUSES else None
        silent = sorted(set(range(len(self._hosts))) - {report.rank for report in reports})
        if silent and waited < SECONDS_TO_ANSWER:
            return None
        return RankError(self._explain_stall(reports, silent))

    def _blame(self, cause: FailureReport) -> UserError:
        if cause.kind == "crash":
            return RankError(f"{self._name(cause.rank)} {cause.text}")
        if cause.kind == "shared":
            return UserError(cause.text)
        if cause.kind == "transient":
            return TransientError(cause.text)
        return RankError(f"{self._name(cause.rank)}: {cause.text}" if len(self._hosts) > 1 else cause.text)

    def _explain_stall(self, reports: list[FailureReport], silent: list[int]) -> str:
        """Explain reports in which no rank has an error of its own. The `silent` ranks have posted none."""
        first = reports[0]
        witness = f"{self._name(first.rank)} was the first to notice:\n{first.text}"
        if silent:
            more = f", like {len(silent) - 1} more" if len(silent) > 1 else ""
            return f"{self._name(silent[0])} has died or does not answer{more}. {witness}"
        hanging = [report for report in reports if report.kind == "hangs"]
        if hanging:
            # On a GPU a waiting rank may stand at any line, but then many stand at the same one.
            ranks_by_traceback = Counter(report.text for report in hanging)
            culprit = min(hanging, key=lambda report: ranks_by_traceback[report.text])
            return f"{self._name(culprit.rank)} hangs. If it is only slow, raise run.timeout.\n{culprit.text}"
        hosts = sorted(set(self._hosts))
        cause = f"The network between {', '.join(hosts[:_MAX_LISTED_HOSTS])} may be down. " if len(hosts) > 1 else ""
        return f"all ranks are alive, and have lost touch with each other. {cause}{witness}"

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"
