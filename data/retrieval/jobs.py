"""Work in jobs that each make one file by a rename, so that it survives a kill and splits into parts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from shardwright.files import locked, sync, writing
from shardwright.progress import Progress, quantity

ReportShare = Callable[[float], None]  # A job calls this with the share of its work that it has done.


class FileJob(NamedTuple):
    """The work of writing one file."""

    path: Path
    write: Callable[[ReportShare, IO[bytes]], None]
    tokens: int  # The progress bar uses this as the job's size.


class JobRunner:
    """A runner of jobs. All parts share `work_folder`, for locks and unfinished files."""

    def __init__(self, work_folder: Path, say: Callable[[str], None]) -> None:
        self._work_folder = work_folder
        self._say = say

    def run(self, verb: str, jobs: list[FileJob], part: int, parts: int) -> bool:
        """Run the unfinished jobs of this part, and return whether those of all parts are done."""
        pending = [job for job in jobs[part::parts] if not job.path.exists()]
        total = sum(job.tokens for job in pending)
        if total:
            self._say(f"{verb} {quantity(total)} tokens")

        def report(tokens_before: int, job: FileJob, share: float) -> None:
            tokens = tokens_before + share * job.tokens
            progress.update(round(tokens), f"{tokens / total:.0%}")

        done = 0
        with Progress(total) as progress:
            for job in pending:
                self.write_once(job.path, partial(job.write, partial(report, done, job)))
                done += job.tokens
        return all(job.path.exists() for job in jobs)

    def write_once(self, path: Path, write: Callable[[IO[bytes]], object]) -> None:
        """Have `write` make the file, unless it exists or another process makes it first."""
        with locked(self._work_folder / f"{path.name}.lock"):
            if not path.exists():
                unfinished = self._work_folder / f"{path.name}.partial"
                with writing(unfinished), unfinished.open("wb") as file:
                    write(file)
                sync(unfinished)
                unfinished.rename(path)
                sync(path.parent)
