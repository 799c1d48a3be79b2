"""A run's metrics as curves of a few hundred points, which keep every extreme."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.report.runs import Row, number

POINTS = 200
LOAD, LOAD_BY_LAYER = "load", "load by layer"
BY_NAME = {"val_loss": "Validation loss", "acc": "Accuracy", "bits_per_byte": "Bits per byte"}  # of a source or task
_IMBALANCE = "moe_imbalance/"

Point = tuple[float, float]


class Curve(NamedTuple):
    """Each has a point for each stretch of steps. An extreme lies at its own step."""

    means: list[Point]
    lows: list[Point]
    highs: list[Point]
    gaps: list[float]  # steps whose value was not finite: the first of each stretch

    def means_after(self, step: float) -> "Curve":
        means = [point for point in self.means if point[0] > step]
        return Curve(means, means, means, [gap for gap in self.gaps if gap > step])


def curves_of(rows: Sequence[Row]) -> dict[str, Curve]:
    """By the metric's key, or by one of the two names above. A metric that the run lacks is left out."""
    keys = set[str]().union(*rows)
    trained = [row for row in rows if row["step"] and row.get("skipped") != "skip_steps"]
    series = {key: _series(trained, key) for key in ("loss", "grad_norm", "tokens_per_s")}
    noisy = [*series, LOAD]
    series |= {key: _series(rows, key) for key in keys if key == "lr" or key.partition("/")[0] in BY_NAME}

    layers = sorted(int(name) for key in keys if (name := key.removeprefix(_IMBALANCE)) != key and name.isdecimal())
    loads = {layer: _series(trained, f"{_IMBALANCE}{layer}") for layer in layers}
    if loads:
        every = np.concatenate(list(loads.values()))
        steps, places = np.unique(every[:, 0], return_inverse=True)
        worst = np.full(len(steps), np.nan)
        np.fmax.at(worst, places, every[:, 1])
        series[LOAD] = np.column_stack([steps, worst])
        last = {layer: each[len(each) * 9 // 10 :, 1] for layer, each in loads.items()}
        means = [(layer, np.nanmean(each)) for layer, each in last.items() if np.isfinite(each).any()]
        series[LOAD_BY_LAYER] = np.array(means)
    return {key: _reduced(points, key in noisy) for key, points in series.items() if len(points)}


def _series(rows: Sequence[Row], key: str) -> np.ndarray:
    """`[rows that have the key, 2]`: the step, and the value or NaN."""
    return np.array([(row["step"], number(row, key)) for row in rows if key in row], dtype=float).reshape(-1, 2)


def _reduced(points: np.ndarray, is_noisy: bool) -> Curve:
    curve, count = Curve([], [], [], []), min(len(points), POINTS)
    if is_noisy:  # means of about ten steps, or short runs would hide each other
        count = min(count, max(len(points) // 10, 50))
    for stretch in np.array_split(points, count):
        is_finite = np.isfinite(stretch[:, 1])
        curve.gaps.extend(stretch[~is_finite, 0][:1].tolist())
        if len(finite := stretch[is_finite]):
            curve.means.append(tuple(finite.mean(0).tolist()))
            curve.lows.append(tuple(finite[finite[:, 1].argmin()].tolist()))
            curve.highs.append(tuple(finite[finite[:, 1].argmax()].tolist()))
    return curve
