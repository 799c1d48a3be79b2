"""From the entries of `eval.tasks` to their questions. What the harness has to fetch is fetched once, and kept."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from shardwright.data.resolve import distinct_names
from shardwright.data.rows import COMPRESSIONS
from shardwright.data.tasks.entries import TaskEntry
from shardwright.data.tasks.files import read_task_file
from shardwright.data.tasks.harness import load_task
from shardwright.data.tasks.questions import QuestionSet, from_json, to_json
from shardwright.errors import UserError, missing_extra
from shardwright.files import locked, write_whole
from shardwright.store.url_path import AnyPath
from shardwright.urls import is_url

FOLDER = "tasks"  # A run folder and the cache both have one.


class FoundTasks(NamedTuple):
    question_sets: list[QuestionSet]
    # A run keeps these files of the cache in its folder, so that its jobs need neither the harness nor a network.
    fetched: list[Path]


def find_tasks(
    entries: Sequence[str], cache: Path, say: Callable[[str], None], run: AnyPath | None = None
) -> FoundTasks:
    """Return the questions of each entry. Those that the folder `run` has kept are never fetched again."""
    parsed = [TaskEntry.parse(entry) for entry in entries]
    paths = list(dict.fromkeys(entry.source for entry in parsed if not entry.needs_fetching))
    file_names = dict(zip(paths, distinct_names([_without_suffixes(path) for path in paths]), strict=True))
    found = FoundTasks([], [])
    for entry in parsed:
        if entry.source in file_names:
            tasks = [QuestionSet.single(read_task_file(file_names[entry.source], entry.source, entry.shots or 0))]
        elif run and (kept := run / FOLDER / _file_name(entry)).exists():
            tasks = from_json(kept.read_bytes(), kept)
        else:
            found.fetched.append(_fetch(entry, cache, say))
            tasks = from_json(found.fetched[-1].read_bytes(), found.fetched[-1])
        suffix = f"_{entry.shots}shot" if entry.shots is not None else ""
        found.question_sets.extend(replace(task, name=task.name + suffix) for task in tasks)
    for name, count in Counter(task.name for task in found.question_sets).most_common(1):
        if count > 1:
            raise UserError(f"two of the tasks are named {name}. Leave one out, or rename it.")
    return found


def keep_in_run(fetched: Sequence[Path], run: AnyPath) -> None:
    """Copy the files that `find_tasks` has fetched into a run folder."""
    for file in fetched:
        (run / FOLDER).mkdir(parents=True, exist_ok=True)
        write_whole(run / FOLDER / file.name, file.read_bytes())


def _file_name(entry: TaskEntry) -> str:
    """Name the file that keeps an entry's questions. A definition that has been edited is another task."""
    facts = str(entry).encode(errors="surrogateescape")
    if entry.is_definition:
        if not Path(entry.source).is_file():
            raise UserError(f"there is no task definition at {entry.source}. It must be a file on disk.")
        facts += Path(entry.source).read_bytes()
    return f"{Path(entry.source).stem[:100]}-{hashlib.sha256(facts).hexdigest()[:12]}.json"


def _fetch(entry: TaskEntry, cache: Path, say: Callable[[str], None]) -> Path:
    """Have the harness write an entry's questions into the cache, unless they are there, and return that file."""
    try:
        file = cache / FOLDER / version("lm_eval") / _file_name(entry)
    except PackageNotFoundError:
        raise missing_extra(f"{entry.source} is no file of items, and as a task it", "tasks", "'.[tasks]'") from None
    with locked(file.with_suffix(".lock")):
        if entry.is_definition or not file.exists():  # A definition may read local files, which may have changed.
            say(f"Fetching the task {entry} with lm-evaluation-harness")
            write_whole(file, to_json(load_task(entry.source, entry.shots)))
    return file


def _without_suffixes(path: str) -> str:
    """Return the path by which a task is named. A URL keeps only its file, since the rest may hold a secret."""
    name = Path(Path(path.partition("?")[0]).name if is_url(path) else path)
    return str((name.with_suffix("") if name.suffix.lower() in COMPRESSIONS else name).with_suffix(""))
