"""Which rank is to blame. One failure makes all ranks fail, so each posts what it knows, and one process explains.

Reports travel as files, which arrive when the ranks' own connections are what has failed.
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
from pathlib import Path
from typing import Literal, NamedTuple

from shardwright.errors import RankError, SharedError, TransientError, UserError, is_transient
from shardwright.files import write_json

SECONDS_TO_ANSWER = 5
_SECONDS_FOR_EARLIER_CAUSES = 0.3
_MOVEMENT = "movement"
_LOST_PEER = re.compile(r"(Connection (closed|reset)|Timed out|Broken pipe|remote process exited)", re.IGNORECASE)
_ON_MEMORY = (
    " To need less, lower train.micro_batch_size, or set model.activations_checkpoint_granularity=full or "
    "parallel.shard=full. tools/plan.py lists the layouts that fit."
)

Kind = Literal["shared", "transient", "mistake", "crash", "hangs", "waits"]


class Report(NamedTuple):
    rank: int
    kind: Kind
    text: str
    time: float


def report_of(rank: int, error: BaseException) -> Report:
    if isinstance(error, SharedError):
        return Report(rank, "transient" if is_transient(error) else "shared", str(error), time.time())
    if isinstance(error, UserError | OSError):
        return Report(rank, "mistake", str(error), time.time())
    has_lost_peer = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
    text = "".join(traceback.format_exception(error)).rstrip()
    text += _ON_MEMORY * (type(error).__name__ == "OutOfMemoryError")
    return Report(
        rank, "waits" if has_lost_peer else "crash", text if has_lost_peer else f"failed:\n{text}", time.time()
    )


def is_about_peers(error: RuntimeError) -> bool:
    return type(error).__module__.startswith("torch.distributed") or bool(re.search("gloo|nccl", str(error), re.I))


def this_host() -> str:
    return socket.gethostname()


class FailureLog:
    """An existing folder that all ranks can write to. `hosts` are theirs, by rank."""

    def __init__(self, folder: Path, hosts: Sequence[str]) -> None:
        self.folder, self._hosts = folder, hosts
        self._reports: dict[Path, Report] = {}
        self._first_seen = 0.0

    def post(self, report: Report) -> None:
        write_json(self.folder / f"{report.rank}-{report.kind}.json", report)

    def note_movement(self) -> None:
        """Tell the ranks that wait that this one is at work, though it has not ended a step."""
        with suppress(OSError):
            (self.folder / _MOVEMENT).write_text(secrets.token_hex(8))

    def latest_movement(self) -> bytes:
        """A value that changes with each `note_movement`. It is not the file's time, which NFS caches."""
        try:
            return (self.folder / _MOVEMENT).read_bytes()
        except OSError:
            return b""

    def has_reports(self) -> bool:
        return any(self.folder.glob("[0-9]*.json"))

    def verdict(self) -> UserError | None:
        """None until the first failure is known, or all ranks have had time to answer."""
        for path in set(self.folder.glob("[0-9]*.json")) - self._reports.keys():
            self._reports[path] = Report(*json.loads(path.read_bytes()))
        reports = sorted(self._reports.values(), key=lambda report: report.time)
        if not reports:
            return None
        self._first_seen = self._first_seen or time.monotonic()
        waited = time.monotonic() - self._first_seen
        if causes := [report for report in reports if report.kind not in ("hangs", "waits")]:
            return self._blame(causes[0]) if waited > _SECONDS_FOR_EARLIER_CAUSES else None
        silent = sorted(set(range(len(self._hosts))) - {report.rank for report in reports})
        return None if silent and waited < SECONDS_TO_ANSWER else RankError(self._explain_stall(reports, silent))

    def _blame(self, cause: Report) -> UserError:
        if cause.kind == "crash":
            return RankError(f"{self._name(cause.rank)} {cause.text}")
        if cause.kind == "shared":
            return UserError(cause.text)
        if cause.kind == "transient":
            return TransientError(cause.text)
        return RankError(f"{self._name(cause.rank)}: {cause.text}" if len(self._hosts) > 1 else cause.text)

    def _explain_stall(self, reports: list[Report], silent: list[int]) -> str:
        first = reports[0]
        witness = f"{self._name(first.rank)} was the first to notice:\n{first.text}"
        if silent:
            more = f", like {len(silent) - 1} more" if len(silent) > 1 else ""
            return f"{self._name(silent[0])} has died or does not answer{more}. {witness}"
        if hanging := [report for report in reports if report.kind == "hangs"]:
            # On a GPU a waiting rank may stand at any line, but then many stand at the same one.
            places = Counter(report.text for report in hanging)
            worst = min(hanging, key=lambda report: places[report.text])
            return f"{self._name(worst.rank)} hangs. If it is only slow, raise run.timeout.\n{worst.text}"
        hosts = sorted(set(self._hosts))
        cause = f"The network between {', '.join(hosts[:8])} may be down. " if len(hosts) > 1 else ""
        return f"all ranks are alive, and have lost touch with each other. {cause}{witness}"

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"
