"""The ranked table of runs: the text of its cells, and printing it in a terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from rich.cells import cell_len

from shardwright.report.ranking import RunGroup, rank_runs
from shardwright.report.runs import RunSummary, TaskScore, differing_keys, read_run, run_names
from shardwright.store.url_path import AnyPath

HEADINGS = ("run", "state", "step", "val loss", "loss", "tokens/s")
REWEIGHTED_NOTE = (
    "Where blends differ, val loss is the plain mean of the sources' losses, and not weighted by a run's own blend"
)
_MAX_SETTING_COLUMNS = 4


class SettingsComparison(NamedTuple):
    """The settings in which runs differ. A few get a column each, and many are listed as text."""

    column_keys: list[str]
    majority: str  # This lists the values that most runs have, as `key=value ...`.
    exceptions: list[str]  # This lists, for every run, its values that differ from those.


def print_table(folders: Sequence[AnyPath]) -> None:
    """Print these run folders, best first, with the settings in which they differ."""
    print_runs(rank_runs(read_run(folder)[0] for folder in folders))


def print_runs(groups: Sequence[RunGroup]) -> None:
    """Print a line for every run. No line is wrapped or cut, so that a log of the table can be searched."""
    runs = [run for group in groups for run in group.runs]
    if not runs:
        return
    names = run_names(runs)
    settings = compare_settings(runs)
    rows = [[*HEADINGS, *map(printable, settings.column_keys), "settings" if any(settings.exceptions) else ""]]
    for name, run, exceptions in zip(names, runs, settings.exceptions, strict=True):
        rows.append([printable(name), *cells(run, settings.column_keys), printable(exceptions)])
    lines = iter(aligned(rows, right=range(HEADINGS.index("step"), len(HEADINGS))))
    print(next(lines))
    for group in groups:
        if group.title:
            print(f"\n{group.title}:")
        print(*islice(lines, len(group.runs)), sep="\n", flush=True)

    if score_rows := task_table(runs, names):
        print("", *aligned(score_rows, right=range(1, len(score_rows[0]))), sep="\n")

    notes = []
    if settings.majority:
        notes.append(f"Unless it says otherwise, a run has {settings.majority}")
    if any(group.is_reweighted for group in groups):
        notes.append(REWEIGHTED_NOTE)
    notes += [reason_line(name, run) for name, run in zip(names, runs, strict=True) if run.reason]
    if notes:
        print("", *map(printable, notes), sep="\n", flush=True)


def task_table(runs: Sequence[RunSummary], names: Sequence[str]) -> list[list[str]]:
    """Return a row of headings, and the last task scores of each run that has some. Without any, there are no rows."""
    keys = list(dict.fromkeys(key for run in runs for key in run.task_scores))
    if not keys:
        return []
    rows = [["run", "step", *(" ".join(reversed(key.split("/", 1))) for key in keys)]]
    for name, run in zip(names, runs, strict=True):
        if run.task_scores:
            step = next(iter(run.task_scores.values())).step
            rows.append([name, f"{step:,}", *(_format_score(run.task_scores.get(key)) for key in keys)])
    return [[printable(cell) for cell in row] for row in rows]


def _format_score(score: TaskScore | None) -> str:
    if score is None or score.value is None:
        return "-"
    return f"{score.value:.3f}" + ("" if score.stderr is None else f" ± {score.stderr:.3f}")


def compare_settings(runs: Sequence[RunSummary]) -> SettingsComparison:
    """Find the settings in which the runs differ, and choose how to show them."""
    keys = differing_keys(runs)
    if len(keys) <= _MAX_SETTING_COLUMNS:
        return SettingsComparison(column_keys=keys, majority="", exceptions=[""] * len(runs))
    counts = Counter((key, run.settings[key]) for key in keys for run in runs if key in run.settings)
    majority = {key: value for (key, value), count in counts.items() if 2 * count > len(runs)}
    exceptions = []
    for run in runs:
        unusual = {key: run.settings[key] for key in keys if run.settings.get(key) not in (None, majority.get(key))}
        exceptions.append(_as_overrides(unusual))
    return SettingsComparison(column_keys=[], majority=_as_overrides(majority), exceptions=exceptions)


def _as_overrides(settings: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def cells(run: RunSummary, keys: Sequence[str]) -> list[str]:
    """Return the cells that follow a run's name: those under the other `HEADINGS`, and then its values of `keys`."""
    step = f"{run.step:,}"
    planned_steps = run.settings.get("train.steps", "")
    if planned_steps.isdecimal() and run.state != "finished":
        step += f"/{int(planned_steps):,}"
    texts = [
        run.state,
        step,
        _format_figure(run.val_loss, ".4f"),
        _format_figure(run.loss, ".4f"),
        _format_figure(run.tokens_per_s, ",.0f"),
        *(run.settings.get(key, "-") for key in keys),
    ]
    return [printable(text) for text in texts]


def _format_figure(value: float | None, usual_format: str) -> str:
    """Format a figure. A huge one, such as a diverged run's loss, gets an exponent so that its column stays narrow."""
    if value is None:
        return "-"
    return format(value, usual_format if value < 1e9 else ".3g")


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    """Format rows of cells as lines with aligned columns. The columns whose numbers are in `right` are flush right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in right else cell + padding

    return ["  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in rows]


def reason_line(name: str, run: RunSummary) -> str:
    """Say in one line why a run is in its state: the reason's first line, and its last if a traceback lies between."""
    first_line, *later_lines = run.reason.strip().splitlines() or [""]
    line = f"{name} {run.state}: {first_line}"
    if later_lines and first_line.endswith(":"):
        line += f" {later_lines[-1].strip()}"
    return line


def printable(text: str) -> str:
    """Escape what is not printable. Names and messages may hold sequences that a terminal would obey, or raw bytes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
