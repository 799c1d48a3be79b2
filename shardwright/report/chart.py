"""Drawing the page's charts as SVG, with matplotlib. No text that a user wrote passes through matplotlib."""

import io
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import compress
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from shardwright.report.curves import Curve
from shardwright.report.scaling import ScalingLaw

_COLOURS = "#2f6fde #e8710a #1a9e5c #d93848 #9457d6 #12a5b8 #d6539f #a39a00 #96603c #7b8794".split()  # noqa: SIM905
_DASHES = ((), (4, 2), (1, 2))
_GREY = "#7b8088"  # It is legible on a light page and on a dark one.
_STYLE: Any = {
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _GREY),
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.family": "sans-serif",
    "axes.formatter.useoffset": False,
}
TOKENS = "tokens"  # This is the label of the usual x axis.
_MAX_DOTS = 40  # Points are drawn as dots if no curve of the chart has more than this.
_LOG_SCALE_RATIO = 30  # Without a ceiling, a value of more than this times the usual level makes the axis logarithmic.


class RunCurve(NamedTuple):
    """One run's curve in a chart."""

    run_number: int  # This is the run's place in the page's table.
    run_name: str
    curve: Curve
    x_of: Callable[[float], float]  # This maps the x of a point, which is a step or a layer, to its place on the axis.
    stage_starts: Sequence[tuple[int, str]] = ()


class LineStyle(NamedTuple):
    colour: str
    dashes: tuple[int, ...]


class _EdgeMarker(NamedTuple):
    """A symbol at the top edge of a chart, for a value that cannot be drawn."""

    x: float
    symbol: str
    description: str


def line_style(run_number: int) -> LineStyle:
    """Choose a run's style. The dashes change whenever the colours have been used up."""
    cycle, colour_index = divmod(run_number, len(_COLOURS))
    return LineStyle(_COLOURS[colour_index], _DASHES[cycle % len(_DASHES)])


class Chart:
    """A figure in which what is drawn for a run gets a tooltip, and a CSS class by which the page can hide it."""

    def __init__(self, x_label: str) -> None:
        self.unit = "step" if x_label == TOKENS else x_label  # Tooltips name a place by this.
        self._figure = Figure(figsize=(6.5, 3.4))
        self._group_tags: list[str] = []
        with matplotlib.rc_context(_STYLE):
            self.axes: Axes = self._figure.add_axes((0.11, 0.14, 0.86, 0.8), xlabel=x_label)

    def new_group(self, run_number: int, css_class: str, tooltip: str) -> str:
        """Return a `gid` for an artist, which `svg` replaces with the run's classes and the tooltip."""
        self._group_tags.append(f'<g class="run r{run_number} {css_class}"><title>{escape(tooltip)}</title>')
        return f"tagged{len(self._group_tags) - 1}"

    def svg(self) -> str:
        """Render the chart as an `<svg>` element."""
        with matplotlib.rc_context(_STYLE), io.StringIO() as file:
            no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self._figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
            image = file.getvalue()
        image = re.sub(r"\s+", " ", image[image.index("<svg") :])
        # Cutting the coordinates of paths to one decimal keeps the page small.
        image = re.sub(r'(?<= d=")[^"]+', lambda path: re.sub(r"(\.\d)\d+", r"\1", path[0]), image)
        return re.sub(r'<g id="tagged(\d+)">', lambda match: self._group_tags[int(match[1])], image)


def draw_curves(
    run_curves: Sequence[RunCurve], x_label: str, ceiling: float | None, from_zero: bool, is_zoomed: bool
) -> str:
    """Draw a chart of one metric, with the best run first in `run_curves`, and return its SVG.

    The y axis ends at `ceiling` times the median run's level, so that one diverged run does not flatten the others.
    Unless the chart `is_zoomed`, it also reaches that far above any run that has improved.
    Without a ceiling, the axis becomes logarithmic where such a run would.
    """
    chart = Chart(x_label)
    chart.axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if x_label == TOKENS:
        ticks = EngFormatter(sep="")
        chart.axes.xaxis.set_major_formatter(lambda value, _: ticks(value).replace("G", "B"))
    drawable = [run_curve for run_curve in run_curves if run_curve.curve.means]
    top = _set_y_limits(chart.axes, [run_curve.curve for run_curve in drawable], ceiling, from_zero, is_zoomed)
    all_are_sparse = all(len(run_curve.curve.means) <= _MAX_DOTS for run_curve in drawable)
    for run_curve in reversed(drawable):  # The best run is drawn last, so that it lies on top.
        _draw_curve(chart, run_curve, top, with_dots=all_are_sparse or len(run_curve.curve.means) < 10)
    _draw_stage_starts(chart, drawable)
    for run_number, run_name, curve, x_of, _ in run_curves:
        colour = line_style(run_number).colour
        for marker in _edge_markers(curve, top):
            gid = chart.new_group(
                run_number, "mark", f"{run_name}: {marker.description} at {chart.unit} {marker.x:,.0f}"
            )
            chart.axes.plot(x_of(marker.x), top, marker.symbol, color=colour, clip_on=False, gid=gid)
    return chart.svg()


def _draw_curve(chart: Chart, run_curve: RunCurve, top: float, with_dots: bool) -> None:
    """Draw a run's means as a line, and its extremes as a band. Values are clipped to `top`."""
    run_number, run_name, curve, x_of, _ = run_curve
    colour, dashes = line_style(run_number)
    peak = max(curve.highs, key=lambda point: point.y)
    tooltip = f"{run_name}: ends at {curve.means[-1].y:.5g}; highest {peak.y:.5g} at {chart.unit} {peak.x:,.0f}"
    chart.axes.plot(
        [x_of(point.x) for point in curve.means],
        [min(point.y, top) for point in curve.means],
        color=colour,
        dashes=dashes,
        marker="." if with_dots else None,
        gid=chart.new_group(run_number, "mean", tooltip),
    )
    if curve.lows != curve.highs:
        outline = curve.highs + curve.lows[::-1]
        chart.axes.fill(
            [x_of(point.x) for point in outline],
            [min(point.y, top) for point in outline],
            facecolor=(colour, 0.1),
            edgecolor=(colour, 0.5),
            linewidth=0.7,
            gid=chart.new_group(run_number, "range", tooltip),
        )
    if curve.error_bars:
        steps, lows, highs = zip(*curve.error_bars, strict=True)
        gid = chart.new_group(run_number, "error", f"{run_name}: ± {curve.errors[-1].y:.2g}, one standard error")
        chart.axes.vlines(list(map(x_of, steps)), lows, highs, color=(colour, 0.5), linewidth=1.5, gid=gid)


def _draw_stage_starts(chart: Chart, run_curves: Sequence[RunCurve]) -> None:
    """Draw a line where each stage begins within a run's curve, and label each place once."""
    labelled = set()
    for run_number, run_name, curve, x_of, stage_starts in run_curves:
        for number, (step, description) in enumerate(stage_starts, 2):
            if not curve.means[0].x <= step < curve.means[-1].x:
                continue
            x = x_of(step)
            gid = chart.new_group(run_number, "stage", f"{run_name}: {description} begins after step {step:,}")
            chart.axes.axvline(x, color=line_style(run_number).colour, linewidth=1, dashes=(2, 3), gid=gid)
            if x not in labelled:
                labelled.add(x)
                above_axes = chart.axes.get_xaxis_transform()
                chart.axes.text(x, 1.015, f"stage {number}", transform=above_axes, color=_GREY, size=8, ha="center")


def draw_scaling_law(law: ScalingLaw) -> str:
    """Draw the law with its interval, the runs that it is fitted to and its prediction, and return the SVG."""
    chart = Chart("parameters")
    colour = line_style(0).colour
    sizes = np.geomspace(law.points[0].parameters, max(law.target, law.points[-1].parameters), 40)
    losses, lows, highs = np.array([law.predict(size) for size in sizes]).T
    chart.axes.set(xscale="log", ylabel="validation loss")
    chart.axes.fill_between(sizes, lows, highs, color=colour, alpha=0.15, linewidth=0)
    chart.axes.plot(sizes, losses, color=colour)
    chart.axes.plot([point.parameters for point in law.points], [point.loss for point in law.points], "o", color=colour)
    chart.axes.plot(law.target, law.predict(law.target).loss, "o", color=colour, fillstyle="none")
    return chart.svg()


def _set_y_limits(
    axes: Axes, curves: Sequence[Curve], ceiling: float | None, from_zero: bool, is_zoomed: bool
) -> float:
    """Set the range and the scale of the y axis, and return its top."""
    values = [point.y for curve in curves for point in curve.lows + curve.highs] or [0]
    values += [end for curve in curves for _, *ends in curve.error_bars for end in ends]
    run_levels = [statistics.median(point.y for point in curve.means) for curve in curves]
    usual_level = statistics.median_low(run_levels or [0])
    low = min(values)
    high = max(values)
    if ceiling and usual_level > 0:
        has_improved = [not is_zoomed and curve.means[-1].y < curve.means[0].y for curve in curves]
        high = min(high, ceiling * max([usual_level, *compress(run_levels, has_improved)]))
    elif high > _LOG_SCALE_RATIO * usual_level > 0:
        axes.set_yscale("log")
        _, top = axes.set_ylim(min(value for value in values if value > 0) / 1.3, high * 1.3)
        return top
    margin = max(high - low, abs(high) / 1000) / 25 or 1
    _, top = axes.set_ylim(min(low, 0) if from_zero else low - margin, high + margin)
    return top


def _edge_markers(curve: Curve, top: float) -> Iterator[_EdgeMarker]:
    """Yield a marker wherever a curve rises above the axis, and wherever it is not finite."""
    was_above = False
    for point in curve.highs:
        if point.y > top and not was_above:
            yield _EdgeMarker(point.x, "^", f"{point.y:.5g}")
        was_above = point.y > top
    for step in curve.gaps:
        yield _EdgeMarker(step, "x", "not finite")
