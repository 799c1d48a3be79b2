"""Writing the table and the charts as one HTML file, which has no script and loads nothing from elsewhere."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import NamedTuple

from shardwright.errors import UserError
from shardwright.files import write_whole
from shardwright.report.chart import TOKENS, RunCurve, draw_curves, draw_scaling_law, line_style
from shardwright.report.curves import (
    LATE_BY_LAYER,
    METRICS_BY_LAYER,
    METRICS_BY_SOURCE,
    METRICS_BY_TASK,
    WORST_LAYER,
    RunCurves,
    TokenAxis,
)
from shardwright.report.ranking import RunGroup
from shardwright.report.runs import RunSummary, run_names
from shardwright.report.scaling import ScalingLaw
from shardwright.report.table import (
    HEADINGS,
    REWEIGHTED_NOTE,
    cells,
    compare_settings,
    printable,
    reason_line,
    task_table,
)
from shardwright.store.url_path import AnyPath

# A later report may replace a file that starts like this.
_START = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="shardwright report">\n'
_LEGEND_SWATCH = '<svg class="key" viewBox="0 0 52 20"><path d="M0 10H52"/></svg>'
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --quiet: #7b8088 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1800px; margin: 0 auto; padding: 8px 24px 40px }
h1 { font-size: 20px; margin-bottom: 0 }
h2 { font-size: 18px; margin: 28px 0 12px; border-bottom: 1px solid var(--faint) }
h3 { font-size: 15px; margin: 0 }
p, th, summary, h3 small { color: var(--quiet); font-weight: normal }
.table { overflow-x: auto; margin-bottom: 12px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 18px 3px 0; text-align: left; border-bottom: 1px solid var(--faint); white-space: nowrap }
th { vertical-align: bottom }
td { max-width: 36em; overflow: hidden; text-overflow: ellipsis }
:is(th, td):nth-child(n+3):nth-child(-n+6), .scores :is(th, td):nth-child(n+2) { text-align: right }
.failed, .unreadable { color: #d93848 }
td.settings { white-space: normal; max-width: none; min-width: 30em; overflow-wrap: anywhere }
summary, pre { white-space: pre-wrap; overflow-wrap: anywhere }
nav { position: sticky; top: 0; background: Canvas; padding: 8px 0; max-height: 22vh; overflow-y: auto;
  display: flex; flex-wrap: wrap; gap: 2px 16px; border-bottom: 1px solid var(--faint) }
label { cursor: pointer; overflow-wrap: anywhere }
input { accent-color: var(--colour); vertical-align: -2px; margin: 0 4px 0 0 }
.key { width: 26px; height: 10px; margin-right: 6px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)); gap: 20px }
figure { margin: 0 }
figure svg { width: 100%; height: auto }
.key path { stroke: var(--colour); stroke-width: 6; stroke-dasharray: var(--dash) }
"""


CurvesByRun = Mapping[AnyPath, RunCurves]  # The keys are the runs' folders.


class _ChartSpec(NamedTuple):
    """What one chart of the page shows. `draw_curves` explains the ceiling."""

    curve_key: str
    title: str
    note: str = ""
    ceiling: float | None = None
    from_zero: bool = False
    x_label: str = TOKENS
    second_half: bool = False  # If this is true, the chart zooms in on the late means, where runs differ by little.


_LOSS_CHARTS = [
    _ChartSpec("loss", "Training loss", ceiling=5),
    _ChartSpec("val_loss", "Validation loss", ceiling=3),
    _ChartSpec("loss", "Training loss", "the second half, without bands", ceiling=1.2, second_half=True),
    _ChartSpec("val_loss", "Validation loss", "the second half", ceiling=1.2, second_half=True),
]
_OPTIMIZER_CHARTS = [
    _ChartSpec("lr", "Learning rate", from_zero=True),
    _ChartSpec("grad_norm", "Gradient norm", "before clipping", from_zero=True),
]
_SPEED_CHARTS = [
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
    if score_rows := task_table(runs, names):
        yield from _task_table(score_rows)

    sections = _sections(runs, names, curves, law)
    yield (
        "<p>A line is the mean over a stretch of steps, and its band reaches the highest and the lowest of them. "
        "A bar is one standard error, and a dotted line begins a stage. ▲ is above the axis, and × is not finite. "
        "Point at a run to single it out.</p><nav>"
    )
    for number, name in enumerate(names):
        checkbox = f'<input type="checkbox" id="r{number}" checked>'
        yield f'<label class="r{number}">{checkbox}{_LEGEND_SWATCH}{escape(name)}</label>'
    yield "</nav><main>"
    for heading, figures in sections.items():
        yield f'<section><h2>{heading}</h2><div class="charts">{"".join(figures)}</div></section>'
    yield "</main></html>"


def _sections(
    runs: Sequence[RunSummary], names: Sequence[str], curves: CurvesByRun, law: ScalingLaw | None
) -> dict[str, list[str]]:
    """Return the figures of each section that has any, by its heading. The results come before the diagnostics."""
    curve_keys = sorted({key for run in runs for key in curves[run.folder].by_key})
    specs = {
        "Loss": _LOSS_CHARTS,
        "Tasks": sorted(_charts_by_name(METRICS_BY_TASK, curve_keys), key=lambda spec: spec.note),
        "Loss by source": list(_charts_by_name(METRICS_BY_SOURCE, curve_keys)),
        "Optimizer": _OPTIMIZER_CHARTS,
        "Layers": list(_layer_charts()),
        "Speed": _SPEED_CHARTS,
    }
    sections = {heading: list(_figures(charts, runs, names, curves)) for heading, charts in specs.items()}
    if law:
        description = "<br>".join(law.describe())
        sections["Loss"].insert(0, f"<figure><h3>Scaling law</h3>{draw_scaling_law(law)}<p>{description}</p></figure>")
    return {heading: figures for heading, figures in sections.items() if figures}


def _charts_by_name(titles: Mapping[str, str], curve_keys: Sequence[str]) -> Iterator[_ChartSpec]:
    """Yield a chart of each of these metrics for every source or task."""
    for metric, title in titles.items():
        for key in curve_keys:
            if key.startswith(f"{metric}/"):
                ceiling = None if metric.startswith(("acc", "perplexity")) else 3
                yield _ChartSpec(key, title, key.removeprefix(f"{metric}/"), ceiling)


def _layer_charts() -> Iterator[_ChartSpec]:
    for metric, title in METRICS_BY_LAYER.items():
        yield _ChartSpec(f"{metric} {WORST_LAYER}", title, "the largest of any layer")
        yield _ChartSpec(
            f"{metric} {LATE_BY_LAYER}", title, "by layer, in the last tenth of the steps", x_label="layer"
        )


def _figures(
    specs: Sequence[_ChartSpec], runs: Sequence[RunSummary], names: Sequence[str], curves: CurvesByRun
) -> Iterator[str]:
    """Yield a figure for each of these charts in which some run has something to show."""
    halfway = statistics.median_high([curves[run.folder].axis.at(run.step) for run in runs if run.step] or [0]) / 2
    for spec in specs:
        run_curves = []
        for number, (name, run) in enumerate(zip(names, runs, strict=True)):
            by_key, axis = curves[run.folder]
            curve = by_key.get(spec.curve_key)
            if curve and spec.second_half:
                curve = curve.means_where(partial(_lies_after, halfway, axis))
            if not curve or not (curve.means or curve.gaps):
                continue
            if spec.x_label == TOKENS:
                stage_starts = [(step, printable(stage)) for step, stage in run.plan.stage_starts]
                run_curves.append(RunCurve(number, name, curve, axis.at, stage_starts))
            else:
                run_curves.append(RunCurve(number, name, curve, float))
        if run_curves:
            heading = f"<h3>{spec.title} <small>{escape(printable(spec.note))}</small></h3>"
            chart = draw_curves(run_curves, spec.x_label, spec.ceiling, spec.from_zero, spec.second_half)
            yield f"<figure>{heading}{chart}</figure>"


def _lies_after(tokens: float, axis: TokenAxis, step: float) -> bool:
    return axis.at(step) > tokens


def _task_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the HTML of the last task scores. The first row has the headings."""
    yield '<div class="table"><table class="scores">'
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        yield "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
    yield "</table></div>"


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
