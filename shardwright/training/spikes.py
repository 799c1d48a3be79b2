"""Telling a sustained loss spike from noise, and the record of a run's rollbacks. Nothing here imports torch."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from shardwright.conf.schema import Config
from shardwright.files import read_json, write_json
from shardwright.stored.checkpoint import Counters

ROLLBACKS = "rollbacks.json"
_MEMORY, _FIRST_STEPS = 0.95, 20  # of the running means; the steps that they need
_CHANGES, _LEAST_RISE = 3, 0.05  # times the mean change from step to step, which a trend hardly raises; of the mean


@dataclass(frozen=True)
class Rollback:
    noticed_at: int  # a step
    returned_to: int
    skip_steps: str


def note_loss(counters: Counters, step: int, loss: float) -> None:
    """Count the steps in a row whose loss is far above the running mean. Those do not move that mean."""
    seen, last, mean, change = counters.steady_loss or (0, loss, loss, 0.0)
    limit = mean + max(_CHANGES * change, _LEAST_RISE * mean)
    counters.spiking = counters.spiking + 1 if seen >= _FIRST_STEPS and not loss <= limit else 0
    counters.spike_start = step if counters.spiking == 1 else counters.spike_start
    if not counters.spiking and math.isfinite(loss):
        share = max(1 - _MEMORY, 1 / (seen + 1))
        mean, change = mean + share * (loss - mean), change + share * (abs(loss - last) - change)
        counters.steady_loss = seen + 1, loss, mean, change


def next_rollback(config: Config, counters: Counters, target: int, earlier: Sequence[Rollback]) -> Rollback | None:
    """Return a rollback to the step `target`, or None if the run must give up.

    Each try from the same checkpoint skips twice as many steps as the one before.
    """
    train = config.train
    tries = sum(rollback.returned_to == target for rollback in earlier)
    if tries >= train.max_rollbacks:
        return None
    first = counters.spike_start
    return Rollback(counters.step, target, f"{first}-{min(first + (train.spike_steps << tries) - 1, train.steps)}")


def read_rollbacks(run: Path) -> list[Rollback]:
    return [Rollback(**each) for each in read_json(run / ROLLBACKS)["rollbacks"]] if (run / ROLLBACKS).exists() else []


def write_rollbacks(run: Path, rollbacks: Sequence[Rollback]) -> None:
    write_json(run / ROLLBACKS, {"rollbacks": [asdict(each) for each in rollbacks]})


def with_rollbacks(config: Config, rollbacks: Sequence[Rollback]) -> Config:
    """Their steps become entries of `train.skip_steps`, after the user's own."""
    entries = [each.skip_steps for each in rollbacks]
    own = [entry for entry in config.train.skip_steps or () if entry not in entries]
    return replace(config, train=replace(config.train, skip_steps=[*own, *entries] or None))
