"""From the residual stream to the logits, or straight to the loss."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.data.batch import IGNORED
from shardwright.kernels.table import kernel_options_of
from shardwright.models.distillation import ChunkDistillation, DistillationMix
from shardwright.models.loss import ChunkCrossEntropy, ChunkLoss, chunk_logits, output_loss
from shardwright.parallel.groups import Group, local_chunk
from shardwright.parallel.mcore import tensor_parallel
from shardwright.parallel.tables import EmbeddingTable

RECIPE_METRICS = "recipe/"  # The names of a recipe's metrics get this prefix.


class OutputLayer(nn.Module):
    """The matmul with `table`, which is the embedding's if the two are tied. Ranks split it as they do the table."""

    def __init__(
        self, table: EmbeddingTable, bias: bool = False, z_loss: float = 0.0, softcap: float | None = None
    ) -> None:
        super().__init__()
        self._table = (table,)  # In a tuple it is no submodule, so that its weight is named `weight` here.
        self.weight = table.weight
        self.bias = table.new_bias() if bias else None
        self.softcap = softcap
        self.kernel_options = kernel_options_of(table.config)
        self.entropy = ChunkCrossEntropy(
            table.first_token,
            table.real_rows,
            table.row_group,
            table.column_group,
            self.kernel_options.compile,
            z_loss,
            softcap,
        )
        self.distillation = ChunkDistillation(self.entropy, self.kernel_options.compile)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map `[seq, ..., hidden]` to logits. Every tensor rank gets the whole vocabulary for all their tokens."""
        (table,) = self._table
        logits = F.linear(table.enter(hidden), self.weight)
        if table.column_group:
            logits = tensor_parallel.reduce_from_tensor_model_parallel_region(logits, table.column_group)
        if self.bias is not None:
            logits = logits + self.bias
        if self.softcap:
            logits = self.softcap * (logits / self.softcap).tanh()
        if table.row_group:
            logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits, table.row_group)
        if table.token_group:
            logits = tensor_parallel.gather_from_sequence_parallel_region(logits, False, table.token_group)
        return logits[..., : table.vocab_size]

    def loss(
        self,
        hidden: Tensor,
        labels: Tensor,
        scale: float = 1.0,
        expected: float = 1.0,
        chunk_loss: ChunkLoss | None = None,
    ) -> Tensor:
        """Return the summed loss of `[seq, batch]` labels on every tensor rank. `output_loss` describes the factors."""
        (table,) = self._table
        hidden = table.enter(hidden)
        labels = local_chunk(labels, table.token_group)
        loss = output_loss(
            hidden, self.weight, labels, self.entropy, self.bias, scale, self.kernel_options, expected, chunk_loss
        )
        if table.token_group:
            loss = tensor_parallel.reduce_from_tensor_model_parallel_region(loss, table.token_group)
        return loss

    def logits_by_chunk(self, hidden: Tensor) -> Callable[[slice], Tensor]:
        """Return a function from a chunk of the tokens of `loss` to this rank's logits for them, before any capping."""
        (table,) = self._table
        rows = table.enter(hidden).flatten(0, -2)
        return lambda chunk: chunk_logits(rows[chunk], self.weight, self.bias, table.column_group)


def label_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """Return `[batch, 2]` in fp64: the log-probability of a sample's labels, and how many are not the top token.

    `labels` is `[seq, batch]`, and `logits` is `[labels, vocabulary]`, with a row only for each label that is counted.
    """
    is_counted = labels != IGNORED
    counted = labels[is_counted]
    log_probabilities = -F.cross_entropy(logits.float(), counted, reduction="none")
    scores = logits.new_zeros((*labels.shape, 2), dtype=torch.float64)
    scores[is_counted] = torch.stack([log_probabilities, logits.argmax(1) != counted], 1).double()
    return scores.sum(0)


class DistillationLosses(NamedTuple):
    """Sums over the counted labels. Only `loss` has a gradient."""

    loss: Tensor
    cross_entropy: Tensor
    kl: Tensor


class Prediction(NamedTuple):
    """What the last stage has made of a micro-batch, for a recipe's loss. It covers this context rank's tokens."""

    output: OutputLayer
    hidden: Tensor
    labels: Tensor
    context_group: Group
    loss_scale: float
    """The factor by which the trainer will multiply the loss."""
    companions: Mapping[str, "Prediction"]
    """The predictions of the recipe's frozen models for the same tokens, by name."""
    metrics: dict[str, Tensor]
    """What `log` has been given."""

    def cross_entropy(self) -> Tensor:
        """Return the cross-entropy, summed over the counted labels. The logits never exist all at once."""
        return self.output.loss(self.hidden, self.labels, expected=self.loss_scale)

    def distillation(self, teacher: "Prediction", temperature: float, kl_weight: float) -> DistillationLosses:
        """Mix the cross-entropy with the KL divergence from a companion. Neither model's logits exist all at once."""
        teacher_logits = teacher.output.logits_by_chunk(teacher.hidden)
        mix = DistillationMix(temperature, kl_weight, teacher.output.entropy.real_rows, teacher.output.softcap)

        def chunk_loss(logits: Tensor, labels: Tensor, scale: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
            return self.output.distillation(logits, teacher_logits(chunk), labels, scale, mix)

        sums = self.output.loss(self.hidden, self.labels, expected=self.loss_scale, chunk_loss=chunk_loss)
        return DistillationLosses(sums[0], *sums[1:].detach())

    def logits(self) -> Tensor:
        """Return the `[seq, batch, vocabulary]` logits in fp32. They are whole on every tensor rank."""
        return self.output(self.hidden).float()

    def own(self, values: Tensor) -> Tensor:
        """Return this context rank's slice of a micro-batch's `[seq, batch]` values, which goes with `labels`."""
        return local_chunk(values, self.context_group)

    def log(self, name: str, total: Tensor | float) -> None:
        """Add the sum of `total` to one of the recipe's `metrics`. It is summed and divided as the loss is."""
        key = RECIPE_METRICS + name
        added = (
            total.detach().sum() if isinstance(total, Tensor) else self.labels.new_full((), total, dtype=torch.float64)
        )
        self.metrics[key] = self.metrics[key] + added if key in self.metrics else added

    def scores(self) -> Tensor:
        """Return the `[batch, 2]` of `label_scores`."""
        return label_scores(self.output(self.hidden)[self.labels != IGNORED], self.labels)

    def losses(self) -> Tensor:
        """Return `[batch, 2]` in fp64: each sample's summed cross-entropy, and its number of labels."""
        samples = zip(self.hidden.split(1, 1), self.labels.split(1, 1), strict=True)
        losses = torch.stack([self.output.loss(hidden, labels) for hidden, labels in samples])
        return torch.stack([losses.double(), (self.labels != IGNORED).sum(0)], 1)
