"""Charts, drawn by matplotlib, as SVG for the page. No text of a user's goes through matplotlib."""

import io
import re
import statistics
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shardwright.report.curves import Curve
from shardwright.report.scaling import Law

_COLOURS = "#2f6fde #e8710a #1a9e5c #d93848 #9457d6 #12a5b8 #d6539f #a39a00 #96603c #7b8794".split()  # noqa: SIM905
_DASHES = ((), (4, 2), (1, 2))
_GREY = "#7b8088"  # on a light page and on a dark one
_STYLE: Any = {
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _GREY),
    **{"axes.grid": True, "grid.alpha": 0.25, "axes.spines.top": False, "axes.spines.right": False},
    **{"svg.fonttype": "none", "svg.hashsalt": "report", "font.family": "sans-serif"},
    "axes.formatter.useoffset": False,
}
_MOST_DOTS = 40


class Line(NamedTuple):
    run: int  # its number on the page
    name: str
    curve: Curve


def look_of(run: int) -> tuple[str, tuple[int, ...]]:
    """Its colour and its dashes."""
    turn, place = divmod(run, len(_COLOURS))
    return _COLOURS[place], _DASHES[turn % len(_DASHES)]


class Chart:
    """What is drawn for a run gets that run's class, by which the page hides it, and a tooltip."""

    def __init__(self, across: str) -> None:
        self._figure, self._groups = Figure(figsize=(6.5, 3.4)), list[str]()
        with matplotlib.rc_context(_STYLE):
            self.axes: Axes = self._figure.add_axes((0.11, 0.14, 0.86, 0.8), xlabel=across)

    def group(self, run: int, kind: str, tooltip: str) -> str:
        """The `gid` for an artist."""
        self._groups.append(f'<g class="run r{run} {kind}"><title>{escape(tooltip)}</title>')
        return f"own{len(self._groups) - 1}"

    def svg(self) -> str:
        with matplotlib.rc_context(_STYLE), io.StringIO() as file:
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self._figure.savefig(file, format="svg", transparent=True, metadata=metadata)
            image = file.getvalue()
        image = re.sub(r"\s+", " ", image[image.index("<svg") :])
        image = re.sub(r'(?<= d=")[^"]+', lambda path: re.sub(r"(\.\d)\d+", r"\1", path[0]), image)  # for its size
        return re.sub(r'<g id="own(\d+)">', lambda match: self._groups[int(match[1])], image)


def draw(lines: Sequence[Line], across: str, ceiling: float | None, from_zero: bool) -> str:
    """The axis ends at `ceiling` times the median run's level, so that one diverged run flattens no other.

    Without a ceiling, it is logarithmic where such a run would.
    """
    chart = Chart(across)
    chart.axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    top = _limit(chart.axes, [line.curve for line in lines if line.curve.means], ceiling, from_zero)
    is_sparse = all(len(line.curve.means) <= _MOST_DOTS for line in lines)
    for run, name, (means, lows, highs, _) in reversed(lines):  # the best on top
        colour, dashes = look_of(run)
        if means:
            step, highest = max(highs, key=lambda point: point[1])
            tooltip = f"{name}: ends at {means[-1][1]:.5g}; highest {highest:.5g} at {across} {step:,.0f}"
            marker = "." if is_sparse or len(means) < 10 else None
            x, y = [x for x, _ in means], [min(y, top) for _, y in means]
            chart.axes.plot(x, y, color=colour, dashes=dashes, marker=marker, gid=chart.group(run, "mean", tooltip))
            if lows != highs:
                x, y = (
                    [min(point[axis], top) if axis else point[0] for point in highs + lows[::-1]] for axis in (0, 1)
                )
                chart.axes.fill(
                    x, y, fc=(colour, 0.1), ec=(colour, 0.5), lw=0.7, gid=chart.group(run, "range", tooltip)
                )
    for line in lines:
        for step, marker, text in _marks(line.curve, top):
            gid = chart.group(line.run, "mark", f"{line.name}: {text} at {across} {step:,.0f}")
            chart.axes.plot(step, top, marker, color=look_of(line.run)[0], clip_on=False, gid=gid)
    return chart.svg()


def draw_law(law: Law) -> str:
    chart, (colour, _) = Chart("parameters"), look_of(0)
    sizes = np.geomspace(law.sizes[0].parameters, max(law.target, law.sizes[-1].parameters), 40)
    losses, lows, highs = np.array([law.predict(each) for each in sizes]).T
    chart.axes.set(xscale="log", ylabel="validation loss")
    chart.axes.fill_between(sizes, lows, highs, color=colour, alpha=0.15, lw=0)
    chart.axes.plot(sizes, losses, color=colour)
    chart.axes.plot([size.parameters for size in law.sizes], [size.loss for size in law.sizes], "o", color=colour)
    chart.axes.plot(law.target, law.predict(law.target)[0], "o", color=colour, fillstyle="none")
    return chart.svg()


def _limit(axes: Axes, curves: Sequence[Curve], ceiling: float | None, from_zero: bool) -> float:
    """Returns the top of the axis."""
    values = [value for curve in curves for _, value in curve.lows + curve.highs] or [0]
    level = statistics.median_low([statistics.median(value for _, value in curve.means) for curve in curves] or [0])
    low, high = min(values), max(values)
    if ceiling and level > 0:
        high = min(high, ceiling * level)
    elif high > 30 * level > 0:
        axes.set_yscale("log")
        return axes.set_ylim(min(value for value in values if value > 0) / 1.3, high * 1.3)[1]
    margin = max(high - low, abs(high) / 1000) / 25 or 1
    return axes.set_ylim(min(low, 0) if from_zero else low - margin, high + margin)[1]


def _marks(curve: Curve, top: float) -> Iterator[tuple[float, str, str]]:
    """Where it leaves the axis, and where it is not finite."""
    was_above = False
    for step, value in curve.highs:
        if value > top and not was_above:
            yield step, "^", f"{value:.5g}"
        was_above = value > top
    yield from ((step, "x", "not finite") for step in curve.gaps)
