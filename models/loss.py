"""The output layer and the cross-entropy as one operation, so that the full logits never exist.

Tokens go through in chunks. The forward pass turns a chunk's logits into their own gradient, and multiplies that out
at once into the gradients of the hidden states and the weight. The backward pass only has a factor left to apply.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.data.batch import IGNORED
from shardwright.kernels.table import KernelOptions, stand_in, target
from shardwright.models.compiling import compiled_if
from shardwright.parallel.collectives import all_gather_detached
from shardwright.parallel.exact_sums import addend
from shardwright.parallel.gradients import add_matmul, buffer_of
from shardwright.parallel.groups import Group

CHUNK_TOKENS = 4096
# The logit of padding is not -inf, because a rank may hold only padding, and its largest logit is subtracted.
PADDING_LOGIT = torch.finfo(torch.float32).min

# A function from a chunk's logits, its labels, the factor on the gradient and the chunk's place among the tokens, to
# its losses and the logits' gradient. The losses are `[tokens]`, or `[1 + metrics, tokens]`.
ChunkLoss = Callable[[Tensor, Tensor, Tensor, slice], tuple[Tensor, Tensor]]


def soft_capped(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """Return the soft-capped logits in fp32, and their derivative. Without a `cap`, that is None."""
    if not cap:
        return logits.float(), None
    squashed = (logits.float() / cap).tanh()
    return cap * squashed, 1 - squashed.square()


def chunk_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, column_group: Group) -> Tensor:
    """Return the logits of `[tokens, hidden]` for this rank's rows of the output layer, without a gradient."""
    logits = hidden @ weight.T
    if column_group is not None:
        dist.all_reduce(logits, group=column_group)
    return logits if bias is None else logits.add_(bias)


class ChunkCrossEntropy(nn.Module):
    """Vocabulary-parallel cross-entropy. This rank has `real_rows` tokens of the vocabulary, from `first_token` on.

    The ranks of `group` have the other tokens, and those of `column_group` have the other hidden features. The z-loss,
    which is `z_loss` times the squared log of the sum of exponentials, enters the gradient and not the returned loss.
    With a `softcap`, the loss is that of the soft-capped logits.
    """

    def __init__(
        self,
        first_token: int,
        real_rows: int,
        group: Group,
        column_group: Group = None,
        is_compiled: bool = False,
        z_loss: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.first_token = first_token
        self.real_rows = real_rows
        self.group = group
        self.column_group = column_group
        self.z_loss = z_loss
        self.softcap = softcap
        self._compiled = compiled_if(is_compiled, self.compute)

    def forward(self, logits: Tensor, labels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return self._compiled(logits, labels, scale)

    def compute(self, logits: Tensor, labels: Tensor, scale: Tensor, weight: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the loss of each token whose label this rank has, and `scale` times the gradient of `logits`.

        This is the one definition of the loss. `logits` is `[tokens, rows]` and may be overwritten, which spares copies
        when it runs uncompiled. Compiled, it stores no fp32 logits. `weight` multiplies the gradient of the
        cross-entropy, and not that of the z-loss.
        """
        label_rows = labels[:, None] - self.first_token
        has_label = (label_rows >= 0) & (label_rows < self.real_rows)
        label_rows = label_rows * has_label
        scale = scale * (labels[:, None] != IGNORED)

        dtype = logits.dtype
        wide, slope = soft_capped(logits, self.softcap)
        logits = logits if slope is None else wide
        if self.real_rows < logits.shape[1]:
            wide.masked_fill_(torch.arange(logits.shape[1], device=logits.device) >= self.real_rows, PADDING_LOGIT)
        largest = wide.amax(1, keepdim=True)
        label_logit = (logits.gather(1, label_rows).float() if self.real_rows else largest) - largest
        exponentials = wide.sub_(largest).exp_()
        log_total = exponentials.sum(1, keepdim=True).log()
        if self.group is not None:
            log_total = all_gather_detached((largest + log_total)[None], self.group).logsumexp(0) - largest
        log_probability = label_logit - log_total

        # The gradient is the probabilities, less 1 at the label. They are scaled before the cast, since most of them
        # lie below fp16's range.
        z_factor = weight + 2 * self.z_loss * (largest + log_total) if self.z_loss else weight
        gradient = exponentials.mul_((-log_total).exp() * scale * z_factor)
        at_label = (log_probability.exp() * z_factor - weight * has_label) * scale
        if slope is not None:
            gradient.mul_(slope)
            at_label = at_label * slope.gather(1, label_rows)
        gradient = gradient.to(dtype).scatter_(1, label_rows, at_label.to(dtype))
        return -log_probability.where(has_label, 0)[:, 0], gradient


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        entropy: ChunkCrossEntropy,
        chunk_loss: ChunkLoss,
        scale: Tensor,
        expected: float,
        kernel_options: KernelOptions,
        is_grad_enabled: bool,
        weight_buffer: Tensor | None,
    ) -> Tensor:
        hidden_grad = weight_grad = bias_grad = None
        if is_grad_enabled:
            hidden_grad = torch.empty_like(hidden)
            if ctx.needs_input_grad[1]:
                weight_grad = torch.zeros_like(weight, dtype=torch.float32)
            if bias is not None and ctx.needs_input_grad[2]:
                bias_grad = torch.zeros_like(bias, dtype=torch.float32)
        accumulate = stand_in(add_matmul, "weight gradient", target(kernel_options, hidden.device, hidden.dtype))

        losses = []
        for start in range(0, len(hidden), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            logits = chunk_logits(hidden[chunk], weight, bias, entropy.column_group)
            loss, logits_grad = chunk_loss(logits, labels[chunk], scale, chunk)
            del logits
            losses.append(loss)
            if hidden_grad is not None:
                torch.mm(logits_grad, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                accumulate(weight_grad, logits_grad.T, hidden[chunk])
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=torch.float32)
            del logits_grad  # Its memory is free before the next chunk's logits are made.

        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        ctx.weight_buffer = weight_buffer
        ctx.expected = expected
        loss = torch.cat(losses, -1).sum(-1)
        if entropy.group is not None:
            dist.all_reduce(loss, group=entropy.group)  # Each rank has the losses of the labels in its rows.
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad, bias_grad = ctx.saved_tensors
        factor = loss_grad.flatten()[0] / ctx.expected  # The metrics after the loss have no gradient.
        buffer = ctx.weight_buffer
        if buffer is not None:
            if buffer.dtype == torch.float64:
                buffer.add_(addend(buffer, weight_grad * factor))
            else:
                buffer.addcmul_(weight_grad, factor)  # This needs no temporary of the whole table's size.
            weight_grad = None
        grads = [None if grad is None else grad * factor for grad in (hidden_grad, weight_grad, bias_grad)]
        return *grads, *(None,) * 8


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    entropy: ChunkCrossEntropy,
    bias: Tensor | None = None,
    scale: float = 1.0,
    kernel_options: KernelOptions = KernelOptions(),  # noqa: B008
    expected: float = 1.0,
    chunk_loss: ChunkLoss | None = None,
) -> Tensor:
    """Return the loss of the logits `hidden @ weight.T + bias`, summed over the counted `[seq, batch]` labels.

    With a split vocabulary every rank gets the whole loss, and its own share of the gradient of `hidden`.
    The gradients, and not the loss, are multiplied by `scale`. `expected` is the factor that the backward pass will
    bring. It changes only rounding: both factors are applied before the gradients are rounded to 16 bits.
    A `chunk_loss` takes the place of the cross-entropy. The sums of its metrics then follow the loss, in one vector.
    """

    def cross_entropy(logits: Tensor, labels: Tensor, scale: Tensor, _: slice) -> tuple[Tensor, Tensor]:
        return entropy(logits, labels, scale)

    factor = torch.full((), scale * expected, device=hidden.device)  # As a tensor, a new value compiles no new graph.
    return _OutputLoss.apply(
        hidden.reshape(-1, hidden.shape[-1]),
        weight,
        bias,
        labels.flatten(),
        entropy,
        chunk_loss or cross_entropy,
        factor,
        expected,
        kernel_options,
        torch.is_grad_enabled(),
        buffer_of(weight),
    )
