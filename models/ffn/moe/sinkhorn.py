"""Sinkhorn's iteration, which spreads a micro-batch's tokens evenly over the experts."""

import math

import torch
from torch import Tensor

_TOLERANCE = 1e-4
_CHECKED_ITERATIONS = (16, 32, 64, 128, 256, 512, 1000)  # After these, the host asks the device whether it is done.


# It is an operator because a compiled graph cannot hold a loop whose length depends on the data.
@torch.library.custom_op("shardwright::sinkhorn", mutates_args=())
def sinkhorn(logits: Tensor, is_real: Tensor | None = None) -> Tensor:
    """Scale exp(logits) until its rows sum to 1 and its columns sum alike over the real rows, and return the log.

    It stays in logs, where nothing overflows. Very sharp logits converge slowly, so the iterations are limited. Those
    after convergence change nothing, so the host need not wait for the device in each.
    """
    tokens, experts = logits.shape
    logits = logits.log_softmax(1)
    log_even_share = math.log(tokens / experts) if is_real is None else (is_real.sum() / experts).log()
    for iteration in range(1, _CHECKED_ITERATIONS[-1] + 1):
        real_logits = logits if is_real is None else logits.where(is_real, -torch.inf)
        excess = real_logits.logsumexp(0) - log_even_share
        is_uneven = excess.abs().max() > _TOLERANCE  # This is false for NaN.
        if iteration in _CHECKED_ITERATIONS and not is_uneven:
            break
        logits = (logits - excess).log_softmax(1).where(is_uneven, logits)
    return logits


sinkhorn.register_fake(lambda logits, is_real=None: logits.new_empty(logits.shape))
