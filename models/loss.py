"""The output layer and the cross-entropy as one operation, so that the full logits never exist.

Tokens go through in chunks. A chunk's logits turn into their own gradient, and that is
multiplied out at once, so the backward pass has only a factor left to apply.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.data.batch import IGNORED
from shardwright.kernels.table import KernelOptions, stand_in, target
from shardwright.models.compiling import Compilable
from shardwright.parallel.collectives import gathered
from shardwright.parallel.gradients import add_matmul, addend, buffer_of
from shardwright.parallel.groups import Group

CHUNK_TOKENS = 4096
LOWEST = torch.finfo(torch.float32).min  # not -inf: a rank may hold only padding, and its maximum is subtracted


class ChunkCrossEntropy(Compilable):
    """Cross-entropy over a vocabulary of which this rank has `real_rows` tokens from `first_token`.

    The ranks of `group` have the other tokens. Those of `column_group` have the other features. The gradient,
    and not the loss, also has that of `z_loss` times the squared log of the sum of exponentials.
    """

    def __init__(
        self,
        first_token: int,
        real_rows: int,
        group: Group,
        column_group: Group = None,
        is_compiled: bool = False,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(is_compiled)
        self.first_token, self.real_rows, self.group, self.column_group = first_token, real_rows, group, column_group
        self.z_loss = z_loss

    def compute(self, logits: Tensor, labels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of each token whose label this rank has, and `scale` times the gradient of all ranks' losses.

        This is the loss's one definition. It may overwrite `logits`, which are `[tokens, rows]`: uncompiled, that
        spares copies of them. Compiled, it stores no fp32 logits.
        """
        rows = labels[:, None] - self.first_token
        is_here = (rows >= 0) & (rows < self.real_rows)
        rows, scale = rows * is_here, scale * (labels[:, None] != IGNORED)

        scores = logits.float()
        if self.real_rows < logits.shape[1]:
            scores.masked_fill_(torch.arange(logits.shape[1], device=logits.device) >= self.real_rows, LOWEST)
        top = scores.amax(1, keepdim=True)
        label_score = (logits.gather(1, rows).float() if self.real_rows else top) - top
        exponentials = scores.sub_(top).exp_()
        log_total = exponentials.sum(1, keepdim=True).log()
        if self.group is not None:
            log_total = _over_all_ranks(top + log_total, self.group) - top
        log_probability = label_score - log_total

        # Probabilities, less 1 at the label. They are scaled before the cast, since most lie below fp16's range.
        rise = 1 + 2 * self.z_loss * (top + log_total) if self.z_loss else 1.0
        gradient = exponentials.mul_((-log_total).exp() * scale * rise).to(logits.dtype)
        at_label = (log_probability.exp() * rise - is_here.float()) * scale
        return -log_probability.where(is_here, 0)[:, 0], gradient.scatter_(1, rows, at_label.to(logits.dtype))


def _over_all_ranks(log_total: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The log of the sum of exponentials, from each rank's."""
    return gathered(log_total[None], group).logsumexp(0)


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        labels, entropy, scale, kernel_options, is_learning, ctx.total, ctx.expected = rest
        hidden_grad = torch.empty_like(hidden) if is_learning else None
        weight_grad, bias_grad = (
            torch.zeros_like(each, dtype=torch.float32) if is_learning and is_needed and each is not None else None
            for each, is_needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        losses, add = [], stand_in(add_matmul, "weight gradient", target(kernel_options, hidden.device, hidden.dtype))
        for start in range(0, len(hidden), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            logits = hidden[chunk] @ weight.T
            if entropy.column_group is not None:
                dist.all_reduce(logits, group=entropy.column_group)
            loss, logits = entropy(logits if bias is None else logits.add_(bias), labels[chunk], scale)
            losses.append(loss)
            if hidden_grad is not None:
                torch.mm(logits, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                add(weight_grad, logits.T, hidden[chunk])
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)
            del logits  # before the next chunk's are made
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        loss = torch.cat(losses).sum()
        if entropy.group is not None:
            dist.all_reduce(loss, group=entropy.group)  # each rank has the losses of the labels in its rows
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        (hidden_grad, weight_grad, bias_grad), factor = ctx.saved_tensors, factor / ctx.expected
        if ctx.total is not None:
            if ctx.total.dtype == torch.float64:
                ctx.total.add_(addend(ctx.total, weight_grad * factor))
            else:  # without a copy of the whole table's size
                ctx.total.addcmul_(weight_grad, factor)
            weight_grad = None
        grads = hidden_grad, weight_grad, bias_grad
        return *(grad if grad is None else grad * factor for grad in grads), *[None] * 7


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    entropy: ChunkCrossEntropy,
    bias: Tensor | None = None,
    scale: float = 1.0,
    kernel_options: KernelOptions = KernelOptions(),  # noqa: B008
    expected: float = 1.0,
) -> Tensor:
    """The sum over counted `labels` `[seq, batch]` of the loss of the logits `hidden @ weight.T + bias`.

    With a split vocabulary every rank gets the whole loss, and its own share of the gradient of `hidden`.
    The gradients, and not the loss, are multiplied by `scale`. `expected` is the factor that the backward pass will
    bring. It changes only rounding: both are applied before the gradients are rounded to 16 bits.
    """
    factor = torch.full((), scale * expected, device=hidden.device)  # so that a new value compiles no new graph
    inputs = hidden.reshape(-1, hidden.shape[-1]), weight, bias, labels.flatten()
    return _OutputLoss.apply(
        *inputs, entropy, factor, kernel_options, torch.is_grad_enabled(), buffer_of(weight), expected
    )
