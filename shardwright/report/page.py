"""One HTML file with the table and the charts. It has no script, and asks for nothing from elsewhere."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from shardwright.errors import UserError
from shardwright.files import write_whole
from shardwright.report.chart import Line, draw, draw_law, look_of
from shardwright.report.curves import BY_LAYER, BY_NAME, LATE, WORST, Curve
from shardwright.report.ranking import Group
from shardwright.report.runs import Run, names
from shardwright.report.scaling import Law
from shardwright.report.table import HEADINGS, REWEIGHTED, cells, compared, gist, printable

# By this, a later report knows that it may replace the file.
_START = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="shardwright report">\n'
_KEY = '<svg class="key" viewBox="0 0 52 20"><path d="M0 10H52"/></svg>'
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --quiet: #7b8088 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1800px; margin: 0 auto; padding: 8px 24px 40px }
h1 { font-size: 20px; margin-bottom: 0 }
h2 { font-size: 15px; margin: 0 }
p, th, summary, h2 small { color: var(--quiet); font-weight: normal }
.table { overflow-x: auto; margin-bottom: 12px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 18px 3px 0; text-align: left; border-bottom: 1px solid var(--faint); white-space: nowrap }
th { vertical-align: bottom }
td { max-width: 36em; overflow: hidden; text-overflow: ellipsis }
:is(th, td):nth-child(n+3):nth-child(-n+6) { text-align: right }
.failed, .unreadable { color: #d93848 }
td.settings { white-space: normal; max-width: none; min-width: 30em }
summary, pre { white-space: pre-wrap; overflow-wrap: anywhere }
nav { position: sticky; top: 0; background: Canvas; padding: 8px 0; max-height: 22vh; overflow-y: auto;
  display: flex; flex-wrap: wrap; gap: 2px 16px; border-bottom: 1px solid var(--faint) }
label { cursor: pointer; overflow-wrap: anywhere }
input { accent-color: var(--colour); vertical-align: -2px; margin: 0 4px 0 0 }
.key { width: 26px; height: 10px; margin-right: 6px }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)); gap: 20px;
  margin-top: 16px }
section svg { width: 100%; height: auto }
.key path { stroke: var(--colour); stroke-width: 6; stroke-dasharray: var(--dash) }
"""


class _Chart(NamedTuple):
    key: str
    title: str
    note: str = ""
    ceiling: float | None = None
    from_zero: bool = False
    across: str = "step"
    is_late: bool = False  # a closer look at the means, where runs differ by little


_CHARTS = [
    _Chart("loss", "Training loss", ceiling=5),
    _Chart("loss", "Training loss", "the second half, without bands", ceiling=1.2, is_late=True),
    _Chart("val_loss", "Validation loss", ceiling=3),
    _Chart("val_loss", "Validation loss", "the second half", ceiling=1.2, is_late=True),
    _Chart("lr", "Learning rate", from_zero=True),
    _Chart("grad_norm", "Gradient norm", "before clipping", from_zero=True),
    _Chart("tokens_per_s", "Throughput", "tokens a second", from_zero=True),
    _Chart("slowest_rank_ratio", "Slowest rank", "its time for a matmul, over the median rank's", from_zero=True),
    _Chart("data_wait", "Waiting for data", "the largest share of any rank's time", from_zero=True),
    *(
        chart
        for kind, title in BY_LAYER.items()
        for chart in (
            _Chart(f"{kind} {WORST}", title, "the largest of any layer"),
            _Chart(f"{kind} {LATE}", title, "by layer, in the last tenth of the steps", across="layer"),
        )
    ),
]


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise UserError(f"there is no folder {path.parent}. Make it, or choose another --out.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_START)) == _START.encode():
                return
    if path.exists():
        raise UserError(f"{path} exists, and is not a report. Name another file with --out.")


def write_page(
    path: Path, groups: Sequence[Group], curves: Mapping[Path, Mapping[str, Curve]], law: Law | None
) -> None:
    """`curves` has those of each run's folder."""
    check_destination(path)
    write_whole(path.resolve(), _START + "\n".join(_page(groups, curves, law)) + "\n")


def _page(groups: Sequence[Group], curves: Mapping[Path, Mapping[str, Curve]], law: Law | None) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    labels = [printable(name) for name in names(runs)]
    title = escape(labels[0]) if len(runs) == 1 else f"{len(runs)} runs"
    yield """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    yield f'<meta name="viewport" content="width=device-width"><title>{title}</title>'
    yield f"<style>{_STYLE}{''.join(map(_style_of, range(len(runs))))}</style>"
    yield f"<h1>{title}</h1><p>Finished runs first, by their last validation loss. Tokens/s is the median.</p>"
    yield from _table(runs, labels, {group.runs[0].folder: group.title for group in groups})
    if any(group.is_reweighted for group in groups):
        yield f"<p>{escape(REWEIGHTED)}. The charts of the validation loss show each run's own.</p>"
    for label, run in zip(labels, runs, strict=True):
        if run.reason:
            line = escape(printable(f"{label} {run.state}: {gist(run.reason)}"))
            whole = escape("\n".join(map(printable, run.reason.splitlines())))
            yield f"<details><summary>{line}</summary><pre>{whole}</pre></details>"
    yield (
        "<p>A line is the mean over a stretch of steps, and its band reaches the highest and the lowest of them. "
        "▲ is above the axis, and × is not finite. Point at a run to single it out.</p><nav>"
    )
    for n, label in enumerate(labels):
        yield f'<label class="r{n}"><input type="checkbox" id="r{n}" checked>{_KEY}{escape(label)}</label>'
    yield "</nav><main>"
    if law:
        yield f"<section><h2>Scaling law</h2>{draw_law(law)}<p>{'<br>'.join(law.describe())}</p></section>"
    yield from _charts(runs, labels, [curves[run.folder] for run in runs])
    yield "</main></html>"


def _charts(runs: Sequence[Run], labels: Sequence[str], curves: Sequence[Mapping[str, Curve]]) -> Iterator[str]:
    keys = sorted({key for each in curves for key in each})
    named = [
        _Chart(key, title, key.partition("/")[2], ceiling=None if kind == "acc" else 3)
        for kind, title in BY_NAME.items()
        for key in keys
        if key.startswith(f"{kind}/")
    ]
    half = statistics.median_high([run.step for run in runs if run.step] or [0]) / 2
    for kind in [*_CHARTS, *named]:
        found = {n: each[kind.key] for n, each in enumerate(curves) if kind.key in each}
        found = {n: curve.means_after(half) if kind.is_late else curve for n, curve in found.items()}
        if lines := [Line(n, labels[n], curve) for n, curve in found.items() if curve.means or curve.gaps]:
            heading = f"<h2>{kind.title} <small>{escape(printable(kind.note))}</small></h2>"
            yield f"<section>{heading}{draw(lines, kind.across, kind.ceiling, kind.from_zero)}</section>"


def _style_of(n: int) -> str:
    colour, dashes = look_of(n)
    return (
        f".r{n} {{ --colour: {colour}; --dash: {' '.join(str(4 * each) for each in dashes) or 'none'} }}\n"
        f"body:has(.r{n}:hover) .run:not(.r{n}) {{ opacity: .12 }}\n"
        f"body:has(.r{n}:hover) :is(tr, label).r{n} {{ background: var(--faint) }}\n"
        f"body:has(#r{n}:not(:checked)) .run.r{n} {{ display: none }}\n"
    )


def _table(runs: Sequence[Run], labels: Sequence[str], titles: Mapping[Path, str]) -> Iterator[str]:
    """A title stands above the run of its folder."""
    keys, usual, own = compared(runs)
    headings = [*HEADINGS, *keys, *["settings"] * any(own)]
    yield '<div class="table"><table><tr>' + "".join(f"<th>{escape(printable(each))}</th>" for each in headings)
    for n, (label, run) in enumerate(zip(map(escape, labels), runs, strict=True)):
        if title := titles.get(run.folder):
            yield f'<tr><th colspan="{len(headings)}">{escape(title)}</th>'
        state, *rest = map(escape, cells(run, keys))
        yield f'<tr class="r{n}"><td title="{label}">{_KEY}{label}</td><td class="{state}">{state}</td>'
        yield "".join(f'<td title="{cell}">{cell}</td>' for cell in rest)
        if any(own):
            yield f'<td class="settings">{escape(printable(own[n]))}</td>'
    yield "</table></div>"
    if usual:
        yield f"<p>Unless it says otherwise, a run has {escape(printable(usual))}</p>"
