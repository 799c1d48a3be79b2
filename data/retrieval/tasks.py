"""Work in tasks that each make one file by a rename. So it survives a kill, and splits into parts."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from shardwright.files import locked, sync, writing
from shardwright.progress import Progress, quantity


class Task(NamedTuple):
    path: Path
    write: Callable[[Callable[[float], None], IO[bytes]], None]  # which reports the share that it has done
    tokens: int


class Tasks:
    """`work` is a folder for locks and unfinished files, which all parts share."""

    def __init__(self, work: Path, say: Callable[[str], None]) -> None:
        self.work, self.say = work, say

    def do(self, verb: str, tasks: list[Task], part: int, parts: int) -> bool:
        """Do this part's tasks. Returns whether those of all parts are done."""
        mine, done = [task for task in tasks[part::parts] if not task.path.exists()], 0
        if total := sum(task.tokens for task in mine):
            self.say(f"{verb} {quantity(total)} tokens")

        def advance(tokens: int, share: float) -> None:
            progress.update(round(done + share * tokens), f"{(done + share * tokens) / total:.0%}")

        with Progress(total) as progress:
            for task in mine:
                self.once(task.path, partial(task.write, partial(advance, task.tokens)))
                done += task.tokens
        return all(task.path.exists() for task in tasks)

    def once(self, path: Path, write: Callable[[IO[bytes]], object]) -> None:
        with locked(self.work / f"{path.name}.lock"):
            if not path.exists():
                unfinished = self.work / f"{path.name}.partial"
                with writing(unfinished), unfinished.open("wb") as file:
                    write(file)
                sync(unfinished)
                unfinished.rename(path)
                sync(path.parent)
