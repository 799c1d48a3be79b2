"""The learning rate, as a function of the step alone. So a resume has nothing to restore."""

import math
from collections.abc import Callable

from shardwright.conf.schema import OptimConfig

# From the fraction of the decay that has passed, to how much of the way from the floor to the peak is left.
_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
    "wsd": lambda passed: 1 - passed,
    "constant": lambda passed: 1,
}


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """The rate of `step`, from 1 to `steps`: the peak at the end of the warm-up, the floor at the last."""
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    decay_start = optim.warmup_steps
    if optim.schedule == "wsd":
        decay_start = max(decay_start, steps - round(optim.decay_fraction * steps))
    if step <= decay_start:
        return optim.lr
    left = _SHAPES[optim.schedule]((step - decay_start) / (steps - decay_start))
    return optim.lr * (left + optim.min_lr_ratio * (1 - left))
