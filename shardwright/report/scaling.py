"""Fitting a scaling law to runs of several sizes: loss = floor + factor × parameters^-exponent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.errors import UserError
from shardwright.progress import quantity
from shardwright.report.runs import RunSummary
from shardwright.stored.checkpoint import list_checkpoints

MIN_SIZES = 4
DEFAULT_EXTRAPOLATION = 4  # By default the law predicts a model of this many times the largest size.
_EXPONENTS = np.arange(1, 301) / 200
# At least this relative noise in the loss is assumed between two seeds, since a few points can fit a curve by chance.
_MIN_NOISE = 0.003
_NUM_REFITS = 400
_LOW_PERCENTILE = 5
_HIGH_PERCENTILE = 95
# A run's tokens may depart by this factor from the power of the size that all runs' tokens follow.
_TOKENS_TOLERANCE = 1.1


class ScalingPoint(NamedTuple):
    """The size, length and final validation loss of one run."""

    parameters: int
    tokens: int
    loss: float


class PowerLaw(NamedTuple):
    """One fit of the law, for a size that is in units of the largest run's."""

    floor: float
    factor: float
    exponent: float

    def loss_at(self, relative_size: float) -> float:
        return self.floor + self.factor * relative_size**-self.exponent


class LossEstimate(NamedTuple):
    """A predicted loss and the ends of its interval."""

    loss: float
    low: float
    high: float


class ScalingLaw(NamedTuple):
    """The best fit to some runs, with refits to noisy copies of their losses that show its uncertainty."""

    points: list[ScalingPoint]  # These are in ascending order of size.
    best_fit: PowerLaw
    refits: list[PowerLaw]
    token_rule: np.ndarray  # This has the slope and intercept of log(tokens) over log(parameters).
    target: float  # The loss is predicted for this number of parameters.

    def predict(self, parameters: float) -> LossEstimate:
        relative_size = parameters / self.points[-1].parameters
        loss = self.best_fit.loss_at(relative_size)
        low, high = _interval([refit.loss_at(relative_size) for refit in self.refits])
        return LossEstimate(loss, min(low, loss), max(high, loss))

    def describe(self) -> list[str]:
        """Return a line on the law and a line on its prediction for `target`."""
        floor, factor, exponent = self.best_fit
        low_exponent, high_exponent = _interval([refit.exponent for refit in self.refits])
        smallest = quantity(self.points[0].parameters)
        largest = quantity(self.points[-1].parameters)
        interval = f"{_HIGH_PERCENTILE - _LOW_PERCENTILE}% interval"
        estimate = self.predict(self.target)
        tokens = math.exp(np.polyval(self.token_rule, math.log(self.target)))
        return [
            f"From {len(self.points)} sizes of {smallest} to {largest} parameters N: "
            f"loss = {floor:.4g} + {factor:.4g} × (N / {largest})^-{exponent:.3g}, "
            f"with an exponent of {low_exponent:.3g} to {high_exponent:.3g} ({interval}).",
            f"With {quantity(self.target)} parameters and {quantity(tokens)} tokens, it predicts a validation loss of "
            f"{estimate.loss:.4f} ({interval}: {estimate.low:.4f} to {estimate.high:.4f}).",
        ]


def _interval(values: Sequence[float]) -> tuple[float, float]:
    low, high = np.percentile(values, (_LOW_PERCENTILE, _HIGH_PERCENTILE))
    return low, high


def scaling_points(runs: Sequence[RunSummary]) -> list[ScalingPoint]:
    """Return the best finished run of every size, ascending, so that a sweep may also vary the learning rate."""
    finished = [run for run in runs if run.state == "finished" and run.val_loss is not None]
    if len({(run.plan.validation_digest, run.plan.seq_length, run.plan.validation_weights) for run in finished}) > 1:
        raise UserError("these runs differ in their validation text or sequence length, so one law cannot fit them.")
    best_by_size: dict[int, ScalingPoint] = {}
    for run in finished:
        point = ScalingPoint(_count_parameters(run), run.plan.tokens, run.val_loss or 0)
        if point.parameters not in best_by_size or point.loss <= best_by_size[point.parameters].loss:
            best_by_size[point.parameters] = point
    return sorted(best_by_size.values())


def _count_parameters(run: RunSummary) -> int:
    """Count the weights in a run's newest checkpoint."""
    # These import torch, which a report needs for nothing else.
    from torch.distributed.checkpoint import TensorStorageMetadata

    from shardwright.stored.tensor_index import read_index

    checkpoints = list_checkpoints(run.folder)
    if not checkpoints:
        raise UserError(f"{run.folder} has no checkpoint, from which to count its parameters.")
    return sum(
        metadata.size.numel()
        for name, metadata in read_index(checkpoints[-1]).state_dict_metadata.items()
        if name.startswith("weight") and isinstance(metadata, TensorStorageMetadata)
    )


def fit_scaling_law(points: list[ScalingPoint], target: float | None) -> ScalingLaw:
    """Fit the law to points of ascending size. The refits add noise to the losses that is as large as the residuals."""
    if len(points) < MIN_SIZES:
        raise UserError(
            f"a scaling law needs finished runs of at least {MIN_SIZES} sizes, each with a validation loss, and "
            f"these have {len(points)}."
        )
    parameters, tokens, losses = np.array(points).T
    token_rule = np.polyfit(np.log(parameters), np.log(tokens), 1)
    if np.abs(np.polyval(token_rule, np.log(parameters)) - np.log(tokens)).max() > math.log(_TOKENS_TOLERANCE):
        raise UserError(
            "a law in the parameters needs runs whose tokens are equal, or grow as a power of the size. These have "
            + ", ".join(f"{quantity(point.tokens)} for {quantity(point.parameters)}" for point in points)
        )
    powers = (parameters / parameters[-1]) ** -_EXPONENTS[:, None]
    best_fit, squared_error = _least_squares(powers, losses)
    if best_fit.factor <= 0:
        raise UserError("the loss of these runs does not fall with their size, so no scaling law fits them.")
    degrees_of_freedom = len(points) - len(PowerLaw._fields)
    noise = max(math.sqrt(squared_error / degrees_of_freedom), _MIN_NOISE * losses.mean())
    noisy_copies = losses + noise * np.random.default_rng(0).standard_normal((_NUM_REFITS, len(points)))
    refits = [_least_squares(powers, noisy_losses)[0] for noisy_losses in noisy_copies]
    return ScalingLaw(points, best_fit, refits, token_rule, target or DEFAULT_EXTRAPOLATION * points[-1].parameters)


def _least_squares(powers: np.ndarray, losses: np.ndarray) -> tuple[PowerLaw, float]:
    """Return the best fit whose floor is at least 0, and its squared error.

    `powers` is `[exponents, sizes]`, and holds size^-exponent. For one exponent the law is a straight line in those, so
    every exponent gets a linear regression, and the best is taken.
    """
    centred = powers - powers.mean(1, keepdims=True)
    factors = centred @ losses / (centred**2).sum(1)
    floors = losses.mean() - factors * powers.mean(1)
    # Where the floor is negative, the line is fitted again through the origin.
    factors = np.where(floors < 0, powers @ losses / (powers**2).sum(1), factors)
    floors = floors.clip(min=0)
    errors = ((floors[:, None] + factors[:, None] * powers - losses) ** 2).sum(1)
    best = errors.argmin()
    return PowerLaw(floors[best], factors[best], _EXPONENTS[best]), errors[best]
