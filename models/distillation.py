"""The loss of distillation for one chunk of tokens, with the vocabulary split over tensor ranks as in loss.py."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwright.data.batch import IGNORED
from shardwright.models.compiling import compiled_if
from shardwright.models.loss import PADDING_LOGIT, ChunkCrossEntropy, soft_capped
from shardwright.parallel.collectives import all_gather_detached


class DistillationMix(NamedTuple):
    """With w as `kl_weight` and T as `temperature`, the loss is (1 - w) · cross-entropy + w · T² · KL.

    KL is the divergence of the student's distribution from the teacher's, after both logits are divided by T. The
    factor T² keeps its gradient at about the same size for any T (Hinton et al., arXiv:1503.02531).
    """

    temperature: float
    kl_weight: float
    teacher_rows: int
    """The teacher has logits for so many of this rank's tokens of the vocabulary. The rest get no probability."""
    teacher_softcap: float | None


class ChunkDistillation(nn.Module):
    """Adds the KL divergence from a teacher to the student's `entropy`."""

    def __init__(self, entropy: ChunkCrossEntropy, is_compiled: bool) -> None:
        super().__init__()
        self.entropy = entropy
        self._compiled = compiled_if(is_compiled, self.compute)

    def forward(
        self, logits: Tensor, teacher_logits: Tensor, labels: Tensor, scale: Tensor, mix: DistillationMix
    ) -> tuple[Tensor, Tensor]:
        return self._compiled(logits, teacher_logits, labels, scale, mix)

    def compute(
        self, logits: Tensor, teacher_logits: Tensor, labels: Tensor, scale: Tensor, mix: DistillationMix
    ) -> tuple[Tensor, Tensor]:
        """Return this rank's share of the losses, and `scale` times the gradient of `logits`.

        Both logits are `[tokens, rows]`. The losses are `[3, tokens]`: the mix, the cross-entropy and the KL.
        """
        is_counted = labels != IGNORED
        capped, slope = soft_capped(logits, self.entropy.softcap)
        teacher_capped, _ = soft_capped(teacher_logits, mix.teacher_softcap)
        log_student = self._log_softmax(capped / mix.temperature, self.entropy.real_rows)
        log_teacher = self._log_softmax(teacher_capped / mix.temperature, mix.teacher_rows)
        teacher = log_teacher.exp()
        kl = (teacher * (log_teacher - log_student)).sum(1) * is_counted

        kl_gradient = (log_student.exp() - teacher) * (mix.kl_weight * mix.temperature * scale * is_counted[:, None])
        if slope is not None:
            kl_gradient = kl_gradient * slope

        # This comes last, since it may overwrite the logits.
        cross_entropy, gradient = self.entropy.compute(logits, labels, scale, weight=1 - mix.kl_weight)
        loss = (1 - mix.kl_weight) * cross_entropy + mix.kl_weight * mix.temperature**2 * kl
        return torch.stack([loss, cross_entropy, kl]), gradient.add_(kl_gradient)

    def _log_softmax(self, logits: Tensor, real_rows: int) -> Tensor:
        """Return the log-probabilities of this rank's rows within the whole vocabulary."""
        if real_rows < logits.shape[1]:
            logits = logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= real_rows, PADDING_LOGIT)
        log_total = logits.logsumexp(1, keepdim=True)
        if self.entropy.group is not None:
            log_total = all_gather_detached(log_total[None], self.entropy.group).logsumexp(0)
        return logits - log_total
