"""A scaling law, fitted to runs of several sizes: loss = floor + factor × parameters^-exponent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.errors import UserError
from shardwright.progress import quantity
from shardwright.report.runs import Run
from shardwright.stored.checkpoint import list_checkpoints

FEWEST_SIZES, LARGER = 4, 4  # by default it predicts a model so many times the largest
_EXPONENTS = np.arange(1, 301) / 200
_LEAST_NOISE = 0.003  # of a loss, assumed between two seeds. A few points can lie on a curve by chance
_REFITS, _INTERVAL = 400, (5, 95)
_OFF_THE_LADDER = 1.1  # the factor by which a run's tokens may depart from the rule that all follow


class Size(NamedTuple):
    parameters: int
    tokens: int
    loss: float


class Law(NamedTuple):
    sizes: list[Size]  # ascending
    fits: np.ndarray  # `[1 + refits, 3]`: floor, factor and exponent, for parameters in units of the largest size
    tokens: np.ndarray  # the slope and intercept of their log, over that of the parameters
    target: float  # parameters

    def predict(self, parameters: float) -> tuple[float, float, float]:
        """The loss, and its interval."""
        floors, factors, exponents = self.fits.T
        losses = floors + factors * (parameters / self.sizes[-1].parameters) ** -exponents
        low, high = np.percentile(losses[1:], _INTERVAL)
        return losses[0], min(low, losses[0]), max(high, losses[0])

    def describe(self) -> list[str]:
        (floor, factor, exponent), (smallest, *_, largest) = self.fits[0], self.sizes
        (low, high), share = np.percentile(self.fits[1:, 2], _INTERVAL), _INTERVAL[1] - _INTERVAL[0]
        loss, least, most = self.predict(self.target)
        tokens = math.exp(np.polyval(self.tokens, math.log(self.target)))
        return [
            f"From {len(self.sizes)} sizes of {quantity(smallest.parameters)} to {quantity(largest.parameters)} "
            f"parameters N: loss = {floor:.4g} + {factor:.4g} × (N / {quantity(largest.parameters)})^-{exponent:.3g}, "
            f"with an exponent of {low:.3g} to {high:.3g} ({share}% interval).",
            f"With {quantity(self.target)} parameters and {quantity(tokens)} tokens, it predicts a validation loss of "
            f"{loss:.4f} ({share}% interval: {least:.4f} to {most:.4f}).",
        ]


def sizes_of(runs: Sequence[Run]) -> list[Size]:
    """The best finished run of each size, so that a sweep may also vary the rate."""
    finished = [run for run in runs if run.state == "finished" and run.val_loss is not None]
    if len({(run.validation, run.seq_length, run.weights) for run in finished}) > 1:
        raise UserError("these runs differ in their validation text or sequence length, so one law cannot fit them.")
    found = (Size(_parameters(run), run.tokens, run.val_loss or 0) for run in finished)
    return sorted({size.parameters: size for size in sorted(found, key=lambda size: -size.loss)}.values())


def _parameters(run: Run) -> int:
    from shardwright.stored.tensor_index import read_index  # which imports torch

    if not (saved := list_checkpoints(run.folder)):
        raise UserError(f"{run.folder} has no checkpoint, from which to count its parameters.")
    entries = read_index(saved[-1]).state_dict_metadata
    return sum(getattr(entry, "size").numel() for name, entry in entries.items() if name.startswith("weight"))  # noqa: B009


def fit(sizes: list[Size], target: float | None) -> Law:
    """Its uncertainty is from refits to losses with noise, which is as large as the residuals."""
    if len(sizes) < FEWEST_SIZES:
        raise UserError(
            f"a scaling law needs finished runs of at least {FEWEST_SIZES} sizes, each with a validation loss, and "
            f"these have {len(sizes)}."
        )
    parameters, tokens, losses = np.array(sizes).T
    rule = np.polyfit(np.log(parameters), np.log(tokens), 1)
    if np.abs(np.polyval(rule, np.log(parameters)) - np.log(tokens)).max() > math.log(_OFF_THE_LADDER):
        raise UserError(
            "a law in the parameters needs runs whose tokens are equal, or grow as a power of the size. These have "
            + ", ".join(f"{quantity(size.tokens)} for {quantity(size.parameters)}" for size in sizes)
        )
    terms = (parameters / parameters[-1]) ** -_EXPONENTS[:, None]
    best, squares = _least_squares(terms, losses)
    if best[1] <= 0:
        raise UserError("the loss of these runs does not fall with their size, so no scaling law fits them.")
    noise = max(math.sqrt(squares / (len(sizes) - 3)), _LEAST_NOISE * losses.mean())
    noisy = losses + noise * np.random.default_rng(0).standard_normal((_REFITS, len(sizes)))
    fits = np.array([best, *(_least_squares(terms, each)[0] for each in noisy)])
    return Law(sizes, fits, rule, target or LARGER * sizes[-1].parameters)


def _least_squares(terms: np.ndarray, losses: np.ndarray) -> tuple[tuple[float, float, float], float]:
    """The best fit with a floor of at least 0, and its squared error. For each exponent, it is a line in `terms`."""
    centred = terms - terms.mean(1, keepdims=True)
    factors = centred @ losses / (centred**2).sum(1)
    floors = losses.mean() - factors * terms.mean(1)
    factors, floors = np.where(floors < 0, terms @ losses / (terms**2).sum(1), factors), floors.clip(min=0)
    errors = ((floors[:, None] + factors[:, None] * terms - losses) ** 2).sum(1)
    best = errors.argmin()
    return (floors[best], factors[best], _EXPONENTS[best]), errors[best]
