"""From the residual stream to logits, or straight to the loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.data.batch import IGNORED
from shardwright.kernels.table import kernel_options_of
from shardwright.models.loss import ChunkCrossEntropy, output_loss
from shardwright.parallel.groups import Group, own_part
from shardwright.parallel.mcore import tensor_parallel
from shardwright.parallel.tables import EmbeddingTable


class OutputLayer(nn.Module):
    """Multiplies by `table`, which is an embedding's if they are tied, and is split as that is."""

    def __init__(self, table: EmbeddingTable, bias: bool = False, z_loss: float = 0.0) -> None:
        super().__init__()
        self._table = (table,)  # not a submodule, so that its weight is `weight` here
        self.weight, self.bias = table.weight, table.new_bias() if bias else None
        groups, is_compiled = (table.row_group, table.column_group), kernel_options_of(table.config).compile
        self.entropy = ChunkCrossEntropy(table.first_token, table.real_rows, *groups, is_compiled, z_loss)

    def forward(self, hidden: Tensor) -> Tensor:
        """`[seq, ..., hidden]` to the logits of the whole vocabulary, and of all tensor ranks' tokens, on each."""
        (table,) = self._table
        logits = F.linear(table.enter(hidden), self.weight)
        if table.column_group:
            logits = tensor_parallel.reduce_from_tensor_model_parallel_region(logits, table.column_group)
        if self.bias is not None:
            logits = logits + self.bias
        if table.row_group:
            logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits, table.row_group)
        if table.token_group:
            logits = tensor_parallel.gather_from_sequence_parallel_region(logits, False, table.token_group)
        return logits[..., : table.vocab_size]

    def loss(self, hidden: Tensor, labels: Tensor, scale: float = 1.0, expected: float = 1.0) -> Tensor:
        """The summed loss of `labels` `[seq, batch]`, on every tensor rank. `output_loss` describes the factors."""
        (table,) = self._table
        labels = own_part(labels, table.token_group)
        loss = output_loss(
            table.enter(hidden),
            self.weight,
            labels,
            self.entropy,
            self.bias,
            scale,
            kernel_options_of(table.config),
            expected,
        )
        if table.token_group:
            loss = tensor_parallel.reduce_from_tensor_model_parallel_region(loss, table.token_group)
        return loss


class Prediction(NamedTuple):
    """What the last stage has made of a micro-batch, for a recipe's loss. It covers this context rank's tokens."""

    output: OutputLayer
    hidden: Tensor
    labels: Tensor
    context_group: Group
    scale: float  # that fp16 will multiply the loss by

    def cross_entropy(self) -> Tensor:
        """Summed over the counted labels. The logits never exist all at once."""
        return self.output.loss(self.hidden, self.labels, expected=self.scale)

    def logits(self) -> Tensor:
        """`[seq, batch, vocabulary]` in fp32, whole on every tensor rank."""
        return self.output(self.hidden).float()

    def scores(self) -> Tensor:
        """`[batch, 2]` in fp64: the log-probability of a sample's labels, and how many are not the likeliest token."""
        is_counted = self.labels != IGNORED
        logits, labels = self.output(self.hidden)[is_counted].float(), self.labels[is_counted]
        scores = self.hidden.new_zeros((*self.labels.shape, 2), dtype=torch.float64)
        losses = F.cross_entropy(logits, labels, reduction="none")
        scores[is_counted] = torch.stack([-losses, logits.argmax(1) != labels], 1).double()
        return scores.sum(0)

    def losses(self) -> Tensor:
        """`[batch, 2]` in fp64: each sample's summed cross-entropy, and its number of labels."""
        sums = [self.output.loss(*each) for each in zip(self.hidden.split(1, 1), self.labels.split(1, 1), strict=True)]
        return torch.stack([torch.stack(sums).double(), (self.labels != IGNORED).sum(0)], 1)

    def own(self, values: Tensor) -> Tensor:
        """Of a micro-batch's `[seq, batch]`, the part that goes with `labels`."""
        return own_part(values, self.context_group)
