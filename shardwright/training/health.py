"""What a training loss says about the weights that gave it."""

import math

from shardwright.stored.checkpoint import Counters

_HOPELESS = 2  # times the loss of guessing, or the run's first
_LEARNED = 1.0  # nats below the loss of guessing
_MEMORY = 0.9  # of the running mean


class Health:
    def __init__(self, counters: Counters, vocab_size: int) -> None:
        self._counters, self._guessing = counters, math.log(vocab_size)

    def is_hopeless(self, loss: float) -> bool:
        """It is not finite, or far beyond both that of guessing and the run's first."""
        return not loss <= _HOPELESS * max(self._guessing, self._counters.first_loss)

    def has_collapsed(self, loss: float) -> bool:
        """The run has lost about all that it had learned."""
        return self._has_lost(0.95, loss)

    def is_good(self, loss: float) -> bool:
        """Good enough for older checkpoints to go."""
        return not self._has_lost(0.5, loss)

    def note(self, loss: float) -> None:
        """Of a step that made an update."""
        counters = self._counters
        if counters.updates == 1:
            counters.first_loss = loss
        if self.is_good(loss):
            counters.usual_loss = _MEMORY * (counters.usual_loss or loss) + (1 - _MEMORY) * loss

    def _has_lost(self, share: float, loss: float) -> bool:
        usual = self._counters.usual_loss or self._guessing
        gain = self._guessing - usual
        return self.is_hopeless(loss) or (gain > _LEARNED and loss > usual + share * gain)
