"""The learning rate of each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardwright.conf.schema import Config, OptimConfig

# From the fraction of the decay that has passed, to how much of the way from the floor to the peak is left.
_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
    "wsd": lambda passed: 1 - passed,
    "constant": lambda passed: 1,
}
_SHORTEST_RAMP = 100  # steps, unless that is over a third of those that are left

Anchor = tuple[int, float]  # the step after which a run's schedule was changed, and the rate that it had reached


@dataclass(frozen=True)
class Schedule:
    """The peak is at the end of the warm-up, and the floor at the last of `steps`.

    From an `anchor`, the rate goes on without a jump: it ramps to that curve, or decays from where it stands.
    """

    optim: OptimConfig
    steps: int
    anchor: Anchor | None = None

    def rate(self, step: int) -> float:
        if self.anchor is None:
            return self._plain(step)
        first, rate = self.anchor
        if (last := self._ramp_end) is None:
            return self._floor + (rate - self._floor) * self._left(step) / self._left(first)
        return rate + (self._plain(last) - rate) * (step - first) / (last - first) if step < last else self._plain(step)

    def continued(self, step: int, optim: OptimConfig, steps: int) -> "Schedule":
        """With these settings after `step`. A lower `optim.lr` acts at once, since that is how a spike is met."""
        new = Schedule(optim, steps)
        if new._curve == self._curve or step >= steps:
            return replace(new, anchor=self.anchor)
        rate = self.rate(step)
        if optim.lr < self.optim.lr:  # in proportion, but not to below the new curve
            rate = max(rate * optim.lr / self.optim.lr, min(rate, new.rate(step)))
        return new if math.isclose(rate, new.rate(step)) else replace(new, anchor=(step, rate))

    def describe(self) -> str:
        (first, rate), phases = self.anchor or (0, 0.0), []
        peak = first if self.anchor else self.optim.warmup_steps
        if self.anchor and (last := self._ramp_end) is not None:
            peak, verb = last, "warms up again" if self.rate(last) > rate else "falls"
            phases.append(f"{verb} from {rate:.3g} to {self.rate(last):.3g} over steps {first + 1:,} to {last:,}")
            if last < self.optim.warmup_steps:
                peak = self.optim.warmup_steps
                phases.append(f"rises to {self.optim.lr:.3g} at step {peak:,}")
        elif not self.anchor and peak:
            phases.append(f"warms up to {self.optim.lr:.3g} at step {peak:,}")
        start = min(max(self._decay_start, peak), self.steps)
        if peak < start:
            phases.append(f"stays at {self.optim.lr:.3g} until step {start:,}")
        if start < self.steps:
            shape = "along a cosine" if self.optim.schedule == "cosine" else "linearly"
            phases.append(
                f"decays {shape} from {self.rate(start):.3g} at step {start:,} to {self._floor:.3g} at {self.steps:,}"
            )
        return ", ".join(phases)

    @property
    def _curve(self) -> tuple[object, ...]:
        optim = self.optim
        return optim.lr, optim.schedule, optim.warmup_steps, self._decay_start, self.steps, self._floor

    @property
    def _floor(self) -> float:
        return self.optim.lr * self.optim.min_lr_ratio

    @property
    def _decay_start(self) -> int:
        """The last step at the peak."""
        optim = self.optim
        if optim.schedule == "wsd":
            return max(optim.warmup_steps, self.steps - (optim.decay_steps or round(optim.decay_fraction * self.steps)))
        return max(optim.warmup_steps, self.steps if optim.schedule == "constant" else 0)

    @property
    def _ramp_end(self) -> int | None:
        """None where the anchor lies above a decay that has begun."""
        assert self.anchor is not None
        first, rate = self.anchor
        if first >= self._decay_start and rate >= self._plain(first):
            return None
        return first + max(min(max(self.optim.warmup_steps, _SHORTEST_RAMP), (self.steps - first) // 3), 1)

    def _left(self, step: int) -> float:
        return _SHAPES[self.optim.schedule]((step - self._decay_start) / (self.steps - self._decay_start))

    def _plain(self, step: int) -> float:
        optim = self.optim
        if optim.warmup_steps and step <= optim.warmup_steps:
            return optim.lr * step / optim.warmup_steps
        if step <= self._decay_start:
            return optim.lr
        left = self._left(step)
        return optim.lr * (left + optim.min_lr_ratio * (1 - left))


@dataclass(frozen=True)
class StageSchedule:
    """A schedule that began after the step `first`. It warms up from the rate `before`, and then stays at its end."""

    curve: Schedule
    first: int
    before: float
    anchor: None = None

    @classmethod
    def of(cls, config: Config, stage: int) -> "StageSchedule":
        """The one that holds in that stage, of a config from `in_stages`."""
        schedule, first = cls(Schedule(config.optim, 1), 0, 0.0), 0
        for values in (config.stages or [])[: stage + 1]:
            if "optim" in values:
                before = schedule.rate(first) if first else 0.0
                optim = OptimConfig(**{"lr": before} | values["optim"])
                schedule = cls(Schedule(optim, values["schedule_steps"]), first, before)
            first += values["steps"]
        return schedule

    def rate(self, step: int) -> float:
        step, warmup = min(step - self.first, self.curve.steps), self.curve.optim.warmup_steps
        return self.curve.rate(step) + self.before * max(1 - step / warmup, 0) if warmup else self.curve.rate(step)

    def describe(self) -> str:
        return self.curve.describe() + f"; its step 0 is the run's step {self.first:,}" * bool(self.first)
