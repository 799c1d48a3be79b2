"""Reducing a run's metrics to curves of a few hundred points, which keep every extreme."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.report.runs import MetricsRow, finite_number, stderr_key

MAX_POINTS = 200
_MAX_AXIS_POINTS = 5000
# These metrics exist for every source or task, as `METRIC/NAME`. The values are the titles of their charts.
METRICS_BY_SOURCE = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
}
METRICS_BY_TASK = {
    "acc": "Accuracy",
    "acc_norm": "Length-normalized accuracy",
    "perplexity": "Perplexity",
    "bits_per_byte": "Bits per byte",
}
# These metrics exist for every layer, as `METRIC/LAYER`.
METRICS_BY_LAYER = {
    "moe_imbalance": "Busiest expert's load",
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "update_norm": "Update norm",
    "activation_rms": "Activation RMS",
    "attention_logit": "Largest attention logit",
}
# A metric of the layers gives two curves, whose keys are the metric's and one of these.
WORST_LAYER = "of the worst layer"
LATE_BY_LAYER = "by layer"
_METRICS_OF_TRAINED_STEPS = ("loss", "grad_norm", "tokens_per_s")
_METRICS_OF_ANY_ROW = ("lr", "val_loss", "slowest_rank_ratio", "data_wait")
_NOISY_CURVES = (*_METRICS_OF_TRAINED_STEPS, f"moe_imbalance {WORST_LAYER}")


class Point(NamedTuple):
    x: float  # This is the step, or the layer.
    y: float


class Curve(NamedTuple):
    """A metric with a mean, a lowest and a highest point for every bin of steps. An extreme lies at its own step."""

    means: list[Point]
    lows: list[Point]
    highs: list[Point]
    gaps: list[float]  # This has the first step whose value was not finite, for every bin that has one.
    errors: Sequence[Point] = ()  # A task's score has a standard error for each of its means.

    def means_where(self, is_kept: Callable[[float], bool]) -> "Curve":
        """Return the part at the steps that are kept, without the band between the extremes."""
        means = [point for point in self.means if is_kept(point.x)]
        return Curve(means=means, lows=means, highs=means, gaps=list(filter(is_kept, self.gaps)))

    @property
    def error_bars(self) -> list[tuple[float, float, float]]:
        """The step, the low end and the high end of a bar of one standard error around each mean."""
        errors = dict(self.errors)
        return [(x, y - errors[x], y + errors[x]) for x, y in self.means if x in errors]


class TokenAxis(NamedTuple):
    """How many tokens a run had trained on at some of its steps, between which the others are interpolated."""

    steps: Sequence[float]
    tokens: Sequence[float]

    def at(self, step: float) -> float:
        return float(np.interp(step, self.steps, self.tokens)) if self.steps else 0.0


class RunCurves(NamedTuple):
    """All that the charts show of a run."""

    by_key: dict[str, Curve]
    axis: TokenAxis


class _Series(NamedTuple):
    """All values of a metric, with NaN for those that were not finite."""

    x: np.ndarray
    y: np.ndarray


def token_axis(rows: Sequence[MetricsRow]) -> TokenAxis:
    """Sample the run's count of tokens, at a few thousand steps at most."""
    counted = [row for row in rows if finite_number(row, "tokens") is not None]
    sampled = [*counted[:: len(counted) // _MAX_AXIS_POINTS + 1], *counted[-1:]]
    return TokenAxis([row["step"] for row in sampled], [row["tokens"] for row in sampled])


def curves_of(rows: Sequence[MetricsRow]) -> dict[str, Curve]:
    """Return the curves of the metrics that a run has, by their keys."""
    keys = {key for row in rows for key in row}
    trained_rows = [row for row in rows if row["step"] and row.get("skipped") != "skip_steps"]
    series = {key: _read_series(trained_rows, key) for key in _METRICS_OF_TRAINED_STEPS}
    for key in keys:
        metric, slash, _ = key.partition("/")
        if key in _METRICS_OF_ANY_ROW or (slash and metric in METRICS_BY_SOURCE | METRICS_BY_TASK):
            series[key] = _read_series(rows, key)
    for metric in METRICS_BY_LAYER:
        layers = sorted(int(key.removeprefix(f"{metric}/")) for key in keys if re.fullmatch(rf"{metric}/\d+", key))
        if layers:
            by_layer = {layer: _read_series(trained_rows, f"{metric}/{layer}") for layer in layers}
            series[f"{metric} {WORST_LAYER}"] = _largest_of_any_layer(by_layer)
            series[f"{metric} {LATE_BY_LAYER}"] = _late_mean_by_layer(by_layer)
    curves = {key: _bin(values, key in _NOISY_CURVES) for key, values in series.items() if len(values.x)}
    for key, curve in curves.items():
        if stderr_key(key) in keys:
            curves[key] = curve._replace(errors=_bin(_read_series(rows, stderr_key(key)), is_noisy=False).means)
    return curves


def _read_series(rows: Sequence[MetricsRow], key: str) -> _Series:
    rows = [row for row in rows if key in row]
    steps = np.array([row["step"] for row in rows], dtype=float)
    return _Series(steps, np.array([finite_number(row, key) for row in rows], dtype=float))


def _largest_of_any_layer(by_layer: Mapping[int, _Series]) -> _Series:
    """Return, for every step, the largest finite value of any layer."""
    all_steps = np.concatenate([series.x for series in by_layer.values()])
    all_values = np.concatenate([series.y for series in by_layer.values()])
    steps, step_indices = np.unique(all_steps, return_inverse=True)
    largest = np.full(len(steps), np.nan)
    np.fmax.at(largest, step_indices, all_values)
    return _Series(steps, largest)


def _late_mean_by_layer(by_layer: Mapping[int, _Series]) -> _Series:
    """Return every layer's mean over the last tenth of its values, with the layers along x."""
    means = {}
    for layer, series in by_layer.items():
        last_tenth = series.y[len(series.y) * 9 // 10 :]
        if np.isfinite(last_tenth).any():
            means[layer] = np.nanmean(last_tenth)
    return _Series(np.array(list(means), dtype=float), np.array(list(means.values())))


def _bin(series: _Series, is_noisy: bool) -> Curve:
    """Divide a series into bins of consecutive steps, and keep the mean and the extremes of every bin."""
    num_bins = min(len(series.x), MAX_POINTS)
    if is_noisy:  # A bin then has about ten steps, since the noise of short runs would hide one behind another.
        num_bins = min(num_bins, max(len(series.x) // 10, 50))
    curve = Curve(means=[], lows=[], highs=[], gaps=[])
    for x, y in zip(np.array_split(series.x, num_bins), np.array_split(series.y, num_bins), strict=True):
        is_finite = np.isfinite(y)
        if not is_finite.all():
            curve.gaps.append(float(x[~is_finite][0]))
        if is_finite.any():
            finite_x = x[is_finite]
            finite_y = y[is_finite]
            curve.means.append(Point(float(finite_x.mean()), float(finite_y.mean())))
            curve.lows.append(Point(float(finite_x[finite_y.argmin()]), float(finite_y.min())))
            curve.highs.append(Point(float(finite_x[finite_y.argmax()]), float(finite_y.max())))
    return curve
