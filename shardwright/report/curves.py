"""A run's metrics as curves of a few hundred points, which keep every extreme."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.report.runs import Row, number

POINTS = 200
# Metrics of each source or task, and of each layer, with their titles.
BY_NAME = {"loss": "Training loss", "val_loss": "Validation loss", "acc": "Accuracy", "bits_per_byte": "Bits per byte"}
BY_LAYER = {
    "moe_imbalance": "Busiest expert's load",
    "grad_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "update_norm": "Update norm",
    "activation_rms": "Activation RMS",
    "attention_logit": "Largest attention logit",
}
WORST, LATE = "of the worst layer", "by layer"
_EVERY_STEP, _OTHERS = ("loss", "grad_norm", "tokens_per_s"), ("lr", "val_loss", "slowest_rank_ratio", "data_wait")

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
    """By the metric's key, or for those of layers by that and `WORST` or `LATE`. What the run lacks is left out."""
    keys = set[str]().union(*rows)
    trained = [row for row in rows if row["step"] and row.get("skipped") != "skip_steps"]
    series = {key: _series(trained, key) for key in _EVERY_STEP}
    series |= {
        key: _series(rows, key) for key in keys if key in _OTHERS or ("/" in key and key.split("/")[0] in BY_NAME)
    }
    for kind in BY_LAYER:
        layers = sorted(int(key[len(kind) + 1 :]) for key in keys if re.fullmatch(rf"{kind}/\d+", key))
        if layers:
            by_layer = {layer: _series(trained, f"{kind}/{layer}") for layer in layers}
            series[f"{kind} {WORST}"], series[f"{kind} {LATE}"] = _worst(by_layer), _late(by_layer)
    noisy = (*_EVERY_STEP, f"moe_imbalance {WORST}")
    return {key: _reduced(points, key in noisy) for key, points in series.items() if len(points)}


def _worst(by_layer: Mapping[int, np.ndarray]) -> np.ndarray:
    every = np.concatenate(list(by_layer.values()))
    steps, places = np.unique(every[:, 0], return_inverse=True)
    worst = np.full(len(steps), np.nan)
    np.fmax.at(worst, places, every[:, 1])
    return np.column_stack([steps, worst])


def _late(by_layer: Mapping[int, np.ndarray]) -> np.ndarray:
    """Each layer's mean over the last tenth of its values."""
    last = {layer: each[len(each) * 9 // 10 :, 1] for layer, each in by_layer.items()}
    return np.array([(layer, np.nanmean(each)) for layer, each in last.items() if np.isfinite(each).any()])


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
