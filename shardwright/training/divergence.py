"""Judging from the loss whether a run is healthy, has a sustained loss spike, or has diverged.

Losses are compared with that of uniform guessing, log(vocabulary size), and with running means of the run's own. The
means live in the run's `Counters`, so that a resumed run decides as an uninterrupted one would.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.conf.schema import TrainConfig
from shardwright.stored.checkpoint import Counters
from shardwright.training.feed import Feed
from shardwright.training.trainer import Trainer

# A loss has diverged above this multiple of the loss of guessing, or of the run's first loss if that is higher.
_DIVERGED_FACTOR = 2

# A run's progress is how far the running mean of its healthy losses lies below the loss of guessing.
_HEALTHY_MEAN_DECAY = 0.9
_MIN_PROGRESS = 1.0  # With fewer nats than this, the run has no progress to lose.
_UNHEALTHY_SHARE = 0.5  # A loss that gives up this share of the progress is not healthy.
_COLLAPSED_SHARE = 0.95

# A loss spikes if it exceeds the baseline's mean by both margins.
_SPIKE_MARGIN_IN_CHANGES = 3  # This multiplies the mean change from step to step, which a trend hardly raises.
_SPIKE_MARGIN_OF_MEAN = 0.05
_BASELINE_DECAY = 0.95
_BASELINE_WARMUP_STEPS = 20


class _SpikeBaseline(NamedTuple):
    """Running statistics of the losses that were no spike. They are stored as `Counters.steady_loss`."""

    steps: int
    last_loss: float
    mean: float
    mean_change: float


class DivergenceDetector:
    """Follows a run's training loss, and judges its weights by it. All ranks see the same losses, so they agree."""

    def __init__(self, counters: Counters, train: TrainConfig, vocab_size: int) -> None:
        self._counters = counters
        self._train = train
        self._guessing_loss = math.log(vocab_size)
        # These two cover only the steps that this detector has seen.
        self.latest_update_step: int | None = None
        self.latest_healthy_step: int | None = None

    def observe(self, step: int, loss: float) -> None:
        """Record the loss of a step that the counters already include. It is NaN if the step made no update."""
        counters = self._counters
        if self._train.on_spike == "rollback":
            self._track_spike(step, loss)
        if not math.isfinite(loss):
            return
        self.latest_update_step = step
        if counters.updates == 1:
            counters.first_loss = loss
        if self.is_healthy(loss):
            mean = counters.usual_loss or loss
            counters.usual_loss = _HEALTHY_MEAN_DECAY * mean + (1 - _HEALTHY_MEAN_DECAY) * loss
        if self.is_healthy(loss):  # The verdict is by the mean that includes this loss.
            self.latest_healthy_step = step

    def _track_spike(self, step: int, loss: float) -> None:
        """Count the steps in a row whose loss is far above the baseline. Such steps do not move the baseline."""
        counters = self._counters
        baseline = _SpikeBaseline(*(counters.steady_loss or (0, loss, loss, 0.0)))
        margin = max(_SPIKE_MARGIN_IN_CHANGES * baseline.mean_change, _SPIKE_MARGIN_OF_MEAN * baseline.mean)
        is_within_margin = loss <= baseline.mean + margin  # This is false for NaN.
        if baseline.steps >= _BASELINE_WARMUP_STEPS and not is_within_margin:
            counters.spiking += 1
            if counters.spiking == 1:
                counters.spike_start = step
            return
        counters.spiking = 0
        if math.isfinite(loss):
            weight = max(1 - _BASELINE_DECAY, 1 / (baseline.steps + 1))
            mean = baseline.mean + weight * (loss - baseline.mean)
            mean_change = baseline.mean_change + weight * (abs(loss - baseline.last_loss) - baseline.mean_change)
            counters.steady_loss = baseline.steps + 1, loss, mean, mean_change

    @property
    def has_sustained_spike(self) -> bool:
        """Tell whether the loss has spiked for `train.spike_steps` steps in a row, which calls for a rollback."""
        return self._counters.spiking >= self._train.spike_steps

    def has_diverged(self, loss: float) -> bool:
        """Tell whether a loss is not finite, or far above both the loss of guessing and the run's first loss."""
        return not loss <= _DIVERGED_FACTOR * max(self._guessing_loss, self._counters.first_loss)

    def is_healthy(self, loss: float) -> bool:
        """Tell whether a loss shows that the weights work, so that older checkpoints may be removed."""
        return not self._has_lost_progress(loss, _UNHEALTHY_SHARE)

    def _has_lost_progress(self, loss: float, share: float) -> bool:
        """Tell whether a loss has diverged, or gives up more than `share` of what the run had learned."""
        usual_loss = self._counters.usual_loss or self._guessing_loss
        progress = self._guessing_loss - usual_loss
        return self.has_diverged(loss) or (progress > _MIN_PROGRESS and loss > usual_loss + share * progress)

    def probe(self, trainer: Trainer, feed: Feed) -> float:
        """Return the current weights' loss on a batch that has worked before, or NaN if its gradient is not finite.

        No training step follows the last update, so only this tests its result. All ranks call it together. If no
        update was seen, it returns NaN for a run that ends on a non-finite step, and otherwise 0.
        """
        if self.latest_update_step is None:
            ends_nonfinite = self._counters.nonfinite_in_a_row and self._counters.step == self._train.steps
            return math.nan if ends_nonfinite else 0
        step = self.latest_healthy_step or self.latest_update_step
        (batch,) = feed.batches([step])
        result = trainer.compute_gradients(step, trainer.inputs(batch))
        return result.judged_loss if result.is_finite else math.nan

    def final_weights_have_diverged(self, probed_loss: float, validation_losses: Sequence[float]) -> bool:
        """Judge the weights after a stage's last step, by the loss from `probe` and by their validation losses.

        One batch or one source that is hard for them, or that they have forgotten, does not count as divergence.
        """
        if not all(map(math.isfinite, [probed_loss, *validation_losses])):
            return True
        if self.latest_healthy_step is not None and self._has_lost_progress(probed_loss, _COLLAPSED_SHARE):
            return True
        return self.has_diverged(min(validation_losses, default=0))
