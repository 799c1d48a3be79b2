"""The output layer and the cross-entropy as one operation, so that the full logits never exist.

Tokens go through in chunks. A chunk's logits turn into their own gradient in place, and that is
multiplied out at once, so the backward pass has only a factor left to apply.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.parallel.pipeline import IGNORED

CHUNK_TOKENS = {"cpu": 256, "cuda": 4096}


class ChunkCrossEntropy(nn.Module):
    """Cross-entropy over a vocabulary of which this rank has `real_rows` tokens from `first_token`."""

    def __init__(self, first_token: int, real_rows: int, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.first_token, self.real_rows, self.group = first_token, real_rows, group

    def forward(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss of `[tokens, rows]` logits, and its gradient. Overwrites `logits`."""
        scores = logits.float()
        # Not -inf: a rank may hold nothing but padding, and its maximum is subtracted.
        scores[:, self.real_rows :] = torch.finfo(scores.dtype).min
        rows = labels[:, None] - self.first_token
        is_here = (rows >= 0) & (rows < self.real_rows)
        rows = rows * is_here
        target = scores.gather(1, rows).where(is_here, 0)
        top = scores.amax(1, keepdim=True)
        total = scores.sub_(top).exp_().sum(1, keepdim=True)
        log_total = top + total.log()
        if self.group is not None:
            log_total, target = _over_ranks(log_total, target, self.group)
        is_counted = labels[:, None] != IGNORED
        gradient = scores.mul_((top - log_total).exp() * is_counted).scatter_add_(1, rows, -is_here.float())
        return ((log_total - target) * is_counted).sum(), gradient.to(logits.dtype)


@torch.compiler.disable
def _over_ranks(log_total: Tensor, target: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    mine = torch.stack([log_total, target])
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group=group)
    log_totals, targets = torch.stack(everyone, 1)
    return log_totals.logsumexp(0), targets.sum(0)


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, entropy: ChunkCrossEntropy, learning: bool
    ) -> Tensor:
        size = min(CHUNK_TOKENS[hidden.device.type], len(hidden))
        buffer = hidden.new_empty(size, len(weight))
        loss = hidden.new_zeros((), dtype=torch.float32)
        if learning:
            hidden_grad, weight_grad = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            x = hidden[chunk]
            part, gradient = entropy(torch.mm(x, weight.T, out=buffer[: len(x)]), labels[chunk])
            loss += part
            if not learning:
                continue
            torch.mm(gradient, weight, out=hidden_grad[chunk])
            if gradient.dtype == weight_grad.dtype:
                weight_grad.addmm_(gradient.T, x)
            else:
                weight_grad += gradient.T @ x
        if learning:
            ctx.save_for_backward(hidden_grad, weight_grad.to(weight.dtype))
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad.mul_(factor), weight_grad.mul_(factor), None, None, None


def output_loss(hidden: Tensor, weight: Tensor, labels: Tensor, entropy: ChunkCrossEntropy) -> Tensor:
    """The sum over counted `labels` `[seq, batch]` of the loss of the logits `hidden @ weight.T`.

    With a split vocabulary every rank gets the whole loss, and its own share of the gradient of `hidden`.
    """
    return _OutputLoss.apply(hidden.flatten(0, 1), weight, labels.flatten(), entropy, torch.is_grad_enabled())
