"""From the residual stream to the logits, or straight to the loss."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.data.batch import IGNORED
from shardwright.kernels.table import kernel_options_of
from shardwright.models.loss import ChunkCrossEntropy, output_loss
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

    def loss(self, hidden: Tensor, labels: Tensor, scale: float = 1.0, expected: float = 1.0) -> Tensor:
        """Return the summed loss of `[seq, batch]` labels on every tensor rank. `output_loss` describes the factors."""
        (table,) = self._table
        hidden = table.enter(hidden)
        labels = local_chunk(labels, table.token_group)
        loss = output_loss(hidden, self.weight, labels, self.entropy, self.bias, scale, self.kernel_options, expected)
        if table.token_group:
            loss = tensor_parallel.reduce_from_tensor_model_parallel_region(loss, table.token_group)
        return loss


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
        """Return `[batch, 2]` in fp64: the log-probability of a sample's labels, and how many are not the top token."""
        is_counted = self.labels != IGNORED
        logits = self.output(self.hidden)[is_counted].float()
        labels = self.labels[is_counted]
        log_probabilities = -F.cross_entropy(logits, labels, reduction="none")
        scores = self.hidden.new_zeros((*self.labels.shape, 2), dtype=torch.float64)
        scores[is_counted] = torch.stack([log_probabilities, logits.argmax(1) != labels], 1).double()
        return scores.sum(0)

    def losses(self) -> Tensor:
        """Return `[batch, 2]` in fp64: each sample's summed cross-entropy, and its number of labels."""
        samples = zip(self.hidden.split(1, 1), self.labels.split(1, 1), strict=True)
        losses = torch.stack([self.output.loss(hidden, labels) for hidden, labels in samples])
        return torch.stack([losses.double(), (self.labels != IGNORED).sum(0)], 1)
