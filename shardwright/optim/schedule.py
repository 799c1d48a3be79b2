"""The learning rate of each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardwright.conf.schema import Config, OptimConfig
from shardwright.conf.stages import stages_of, steps_before

# Each maps the fraction of the decay that has passed to the rate's height, from 1 at the peak to 0 at the floor.
_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
    "wsd": lambda passed: 1 - passed,
    "constant": lambda passed: 1,
}
_SHORTEST_RAMP = 100  # A ramp has at least this many steps, unless that is over a third of those that are left.

# This is the step after which a run's schedule was changed, and the rate that it had reached.
Anchor = tuple[int, float]


@dataclass(frozen=True)
class Schedule:
    """A curve of `steps` steps that begins after the run's step `first`. All other steps are counted in the run.

    It warms up from `start_rate` to its peak, reaches its floor at its last step, and then stays where it is.
    From an `anchor`, the rate goes on without a jump: it ramps to that curve, or decays from where it stands.
    """

    optim: OptimConfig
    steps: int
    anchor: Anchor | None = None
    first: int = 0
    start_rate: float = 0.0

    @classmethod
    def of(cls, config: Config, stage: int, start_rate: float | None = None) -> "Schedule":
        """Return the schedule that holds in a stage. By default it starts where the one before is planned to end."""
        stages = stages_of(config)
        # A stage without an `optim` section goes on with the schedule that an earlier stage has opened.
        opening = max(number for number in range(stage + 1) if "optim" in stages[number])
        first = steps_before(config, opening)
        if start_rate is None:
            start_rate = cls.of(config, opening - 1).rate(first) if opening else 0.0
        optim = OptimConfig(**{"lr": start_rate} | stages[opening]["optim"])
        return cls(optim, stages[opening]["schedule_steps"], first=first, start_rate=start_rate)

    def rate(self, step: int) -> float:
        """Return the learning rate of a step of the run."""
        if self.anchor is None:
            return self._curve_rate(step)
        anchor_step, anchor_rate = self.anchor
        ramp_end = self._ramp_end
        if ramp_end is None:
            return self._floor + (anchor_rate - self._floor) * self._decay_height(step) / self._decay_height(
                anchor_step
            )
        if step >= ramp_end:
            return self._curve_rate(step)
        return anchor_rate + (self._curve_rate(ramp_end) - anchor_rate) * (step - anchor_step) / (
            ramp_end - anchor_step
        )

    def followed_by(self, config: Config, stage: int, step: int) -> "Schedule":
        """Return the schedule of a stage of `config`, for a run that has had this schedule up to `step`."""
        planned = Schedule.of(config, stage)
        if planned.first == step:
            return Schedule.of(config, stage, self.rate(step))
        if planned.first == self.first:
            planned = Schedule.of(config, stage, self.start_rate)
        return self.continued(step, planned)

    def continued(self, step: int, new: "Schedule") -> "Schedule":
        """Go over to `new` after `step`. A lower `optim.lr` acts at once, since that is the remedy for a spike."""
        if new._curve == self._curve:
            return replace(new, anchor=self.anchor)
        rate = self.rate(step)
        if new.optim.lr < self.optim.lr:  # The rate falls in proportion, but not to below the new curve.
            rate = max(rate * new.optim.lr / self.optim.lr, min(rate, new.rate(step)))
        return new if math.isclose(rate, new.rate(step)) else replace(new, anchor=(step, rate))

    def describe(self, after: int, last: int) -> str:
        """Say what the rate does between these two steps."""
        start = max(after, self.anchor[0] if self.anchor else self.first)
        ends = {}  # This maps each phase to its last step.
        if self.anchor:
            ends["ramp"] = self._ramp_end or start
        ends["warm-up"] = min(self._warmup_end, self._end)
        if self._decay_start < self._end:
            ends |= {"peak": self._decay_start, "decay": self._end}
        ends["level"] = last
        phrases = []
        for phase, end in ends.items():
            stop = min(end, last)
            if start < stop:
                phrases.append(self._describe_phase(phase, start, stop))
                start = stop
        return ", ".join(phrases)

    def _describe_phase(self, phase: str, start: int, stop: int) -> str:
        old = self.rate(start)
        new = self.rate(stop)
        if phase == "ramp":
            verb = "warms up again" if new > old else "falls"
            return f"{verb} from {old:.3g} to {new:.3g} over steps {start + 1:,} to {stop:,}"
        if phase == "warm-up":
            origin = f" from {old:.3g}" if old else ""
            return f"{'warms up' if new >= old else 'falls'}{origin} to {new:.3g} at step {stop:,}"
        if phase == "decay":
            shape = "along a cosine" if self.optim.schedule == "cosine" else "linearly"
            return f"decays {shape} from {old:.3g} at step {start:,} to {new:.3g} at {stop:,}"
        return f"stays at {new:.3g} until step {stop:,}"

    @property
    def _curve(self) -> tuple[object, ...]:
        """All that decides the rates, apart from the anchor."""
        steps = self.first, self._warmup_end, self._decay_start, self._end
        return self.optim.schedule, self.start_rate, self.optim.lr, self._floor, steps

    @property
    def _floor(self) -> float:
        return self.optim.lr * self.optim.min_lr_ratio

    @property
    def _warmup_end(self) -> int:
        return self.first + self.optim.warmup_steps

    @property
    def _end(self) -> int:
        return self.first + self.steps

    @property
    def _decay_start(self) -> int:
        """The last step at the peak."""
        optim = self.optim
        if optim.schedule == "wsd":
            return max(self._warmup_end, self._end - (optim.decay_steps or round(optim.decay_fraction * self.steps)))
        return max(self._warmup_end, self._end if optim.schedule == "constant" else 0)

    @property
    def _ramp_end(self) -> int | None:
        """The step at which the ramp from the anchor meets the curve, or None if the rate decays from the anchor.

        It does that where the anchor lies above a decay that is under way.
        """
        assert self.anchor is not None
        anchor_step, anchor_rate = self.anchor
        length = max(self.optim.warmup_steps, _SHORTEST_RAMP)
        if anchor_step >= self._end:
            return anchor_step + length
        if anchor_step >= self._decay_start and anchor_rate >= self._curve_rate(anchor_step):
            return None
        return anchor_step + max(min(length, (self._end - anchor_step) // 3), 1)

    def _decay_height(self, step: int) -> float:
        """Return the curve's height in a step of the decay, from 1 at the peak to 0 at the floor."""
        passed = (min(step, self._end) - self._decay_start) / (self._end - self._decay_start)
        return _SHAPES[self.optim.schedule](passed)

    def _curve_rate(self, step: int) -> float:
        """Return the rate of the curve itself, as if there were no anchor."""
        optim = self.optim
        step = min(step, self._end)
        if optim.warmup_steps and step <= self._warmup_end:
            done = step - self.first
            return optim.lr * done / optim.warmup_steps + self.start_rate * (1 - done / optim.warmup_steps)
        if step <= self._decay_start:
            return optim.lr
        height = self._decay_height(step)
        return optim.lr * (height + optim.min_lr_ratio * (1 - height))
