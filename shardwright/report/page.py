"""Writing the table and the charts as one HTML file, which has no script and loads nothing from elsewhere."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from shardwright.errors import UserError
from shardwright.files import write_whole
from shardwright.report.chart import RunCurve, draw_curves, draw_scaling_law, line_style
from shardwright.report.curves import LATE_BY_LAYER, METRICS_BY_LAYER, METRICS_BY_NAME, WORST_LAYER, Curve
from shardwright.report.ranking import RunGroup
from shardwright.report.runs import RunSummary, run_names
from shardwright.report.scaling import ScalingLaw
from shardwright.report.table import HEADINGS, REWEIGHTED_NOTE, cells, compare_settings, printable, reason_line
from shardwright.store.url_path import AnyPath

# A later report may replace a file that starts like this.
_START = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="shardwright report">\n'
_LEGEND_SWATCH = '<svg class="key" viewBox="0 0 52 20"><path d="M0 10H52"/></svg>'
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


# These are the curves of every run, by its folder and the curve's key.
CurvesByRun = Mapping[AnyPath, Mapping[str, Curve]]


class _ChartSpec(NamedTuple):
    """What one chart of the page shows. `draw_curves` explains the ceiling."""

    curve_key: str
    title: str
    note: str = ""
    ceiling: float | None = None
    from_zero: bool = False
    x_label: str = "step"
    second_half: bool = False  # If this is true, the chart zooms in on the late means, where runs differ by little.


_CHARTS = [
    _ChartSpec("loss", "Training loss", ceiling=5),
    _ChartSpec("loss", "Training loss", "the second half, without bands", ceiling=1.2, second_half=True),
    _ChartSpec("val_loss", "Validation loss", ceiling=3),
    _ChartSpec("val_loss", "Validation loss", "the second half", ceiling=1.2, second_half=True),
    _ChartSpec("lr", "Learning rate", from_zero=True),
    _ChartSpec("grad_norm", "Gradient norm", "before clipping", from_zero=True),
    _ChartSpec("tokens_per_s", "Throughput", "tokens a second", from_zero=True),
    _ChartSpec("slowest_rank_ratio", "Slowest rank", "its time for a matmul, over the median rank's", from_zero=True),
    _ChartSpec("data_wait", "Waiting for data", "the largest share of any rank's time", from_zero=True),
]


def check_destination(path: AnyPath) -> None:
    """Refuse a path that is in no folder, or at which there is something other than an earlier report."""
    if isinstance(path, Path) and not path.parent.is_dir():
        raise UserError(f"there is no folder {path.parent}. Make it, or choose another --out.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_START)) == _START.encode():
                return
    if path.exists():
        raise UserError(f"{path} exists, and is not a report. Name another file with --out.")


def write_page(path: AnyPath, groups: Sequence[RunGroup], curves: CurvesByRun, law: ScalingLaw | None) -> None:
    check_destination(path)
    write_whole(path.resolve(), _START + "\n".join(_page(groups, curves, law)) + "\n")


def _page(groups: Sequence[RunGroup], curves: CurvesByRun, law: ScalingLaw | None) -> Iterator[str]:
    """Yield the lines of the page's HTML. The run that is N-th in the table has the CSS class rN."""
    runs = [run for group in groups for run in group.runs]
    names = [printable(name) for name in run_names(runs)]
    title = escape(names[0]) if len(runs) == 1 else f"{len(runs)} runs"
    yield """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    yield f'<meta name="viewport" content="width=device-width"><title>{title}</title>'
    yield f"<style>{_STYLE}{''.join(map(_run_style, range(len(runs))))}</style>"
    yield f"<h1>{title}</h1><p>Finished runs first, by their last validation loss. Tokens/s is the median.</p>"
    yield from _table(runs, names, {group.runs[0].folder: group.title for group in groups})
    if any(group.is_reweighted for group in groups):
        yield f"<p>{escape(REWEIGHTED_NOTE)}. The charts of the validation loss show each run's own.</p>"
    for name, run in zip(names, runs, strict=True):
        if run.reason:
            summary = escape(printable(reason_line(name, run)))
            whole_reason = escape("\n".join(map(printable, run.reason.splitlines())))
            yield f"<details><summary>{summary}</summary><pre>{whole_reason}</pre></details>"
    yield (
        "<p>A line is the mean over a stretch of steps, and its band reaches the highest and the lowest of them. "
        "▲ is above the axis, and × is not finite. Point at a run to single it out.</p><nav>"
    )
    for number, name in enumerate(names):
        checkbox = f'<input type="checkbox" id="r{number}" checked>'
        yield f'<label class="r{number}">{checkbox}{_LEGEND_SWATCH}{escape(name)}</label>'
    yield "</nav><main>"
    if law:
        yield f"<section><h2>Scaling law</h2>{draw_scaling_law(law)}<p>{'<br>'.join(law.describe())}</p></section>"
    yield from _charts(runs, names, curves)
    yield "</main></html>"


def _chart_specs(curve_keys: Sequence[str]) -> Iterator[_ChartSpec]:
    """Yield the charts that a page may have: the fixed ones, those of the layers, and one for every source and task."""
    yield from _CHARTS
    for metric, title in METRICS_BY_LAYER.items():
        yield _ChartSpec(f"{metric} {WORST_LAYER}", title, "the largest of any layer")
        yield _ChartSpec(
            f"{metric} {LATE_BY_LAYER}", title, "by layer, in the last tenth of the steps", x_label="layer"
        )
    for metric, title in METRICS_BY_NAME.items():
        for key in curve_keys:
            if key.startswith(f"{metric}/"):
                yield _ChartSpec(key, title, key.removeprefix(f"{metric}/"), ceiling=None if metric == "acc" else 3)


def _charts(runs: Sequence[RunSummary], names: Sequence[str], curves: CurvesByRun) -> Iterator[str]:
    """Yield a section for every chart in which some run has something to show."""
    curve_keys = sorted({key for run in runs for key in curves[run.folder]})
    halfway_step = statistics.median_high([run.step for run in runs if run.step] or [0]) / 2
    for spec in _chart_specs(curve_keys):
        run_curves = []
        for number, (name, run) in enumerate(zip(names, runs, strict=True)):
            curve = curves[run.folder].get(spec.curve_key)
            if curve and spec.second_half:
                curve = curve.means_after(halfway_step)
            if curve and (curve.means or curve.gaps):
                run_curves.append(RunCurve(number, name, curve))
        if run_curves:
            heading = f"<h2>{spec.title} <small>{escape(printable(spec.note))}</small></h2>"
            yield f"<section>{heading}{draw_curves(run_curves, spec.x_label, spec.ceiling, spec.from_zero)}</section>"


def _run_style(number: int) -> str:
    """Return the CSS that colours a run, singles it out under the pointer, and hides it when it is unchecked."""
    colour, dashes = line_style(number)
    dash_array = " ".join(str(4 * length) for length in dashes) or "none"
    return (
        f".r{number} {{ --colour: {colour}; --dash: {dash_array} }}\n"
        f"body:has(.r{number}:hover) .run:not(.r{number}) {{ opacity: .12 }}\n"
        f"body:has(.r{number}:hover) :is(tr, label).r{number} {{ background: var(--faint) }}\n"
        f"body:has(#r{number}:not(:checked)) .run.r{number} {{ display: none }}\n"
    )


def _table(runs: Sequence[RunSummary], names: Sequence[str], group_titles: Mapping[AnyPath, str]) -> Iterator[str]:
    """Yield the table's HTML. `group_titles` has the title of every group under the folder of its first run."""
    settings = compare_settings(runs)
    has_exceptions = any(settings.exceptions)
    headings = [*HEADINGS, *settings.column_keys]
    if has_exceptions:
        headings.append("settings")
    yield '<div class="table"><table><tr>' + "".join(f"<th>{escape(printable(heading))}</th>" for heading in headings)
    for number, (name, run) in enumerate(zip(map(escape, names), runs, strict=True)):
        if title := group_titles.get(run.folder):
            yield f'<tr><th colspan="{len(headings)}">{escape(title)}</th>'
        state, *later_cells = map(escape, cells(run, settings.column_keys))
        yield f'<tr class="r{number}"><td title="{name}">{_LEGEND_SWATCH}{name}</td><td class="{state}">{state}</td>'
        yield "".join(f'<td title="{cell}">{cell}</td>' for cell in later_cells)
        if has_exceptions:
            yield f'<td class="settings">{escape(printable(settings.exceptions[number]))}</td>'
    yield "</table></div>"
    if settings.majority:
        yield f"<p>Unless it says otherwise, a run has {escape(printable(settings.majority))}</p>"
