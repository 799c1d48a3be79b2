"""Multi-token prediction (MTP), as in DeepSeek-V3: further layers that each learn to predict one token further."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.data.batch import IGNORED
from shardwright.models.norms import build_norm
from shardwright.models.transformer import TransformerDecoder
from shardwright.parallel.layers import ReplicatedLinear
from shardwright.parallel.mcore import ModelParallelConfig


class MtpLayer(nn.Module):
    """Its block is of the kind, and has the number, of the model's last."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.embedding_norm, self.hidden_norm = (build_norm(config, model, model.hidden_size) for _ in range(2))
        self.proj = ReplicatedLinear(config, 2 * model.hidden_size, model.hidden_size)
        self.decoder = TransformerDecoder(config, model, range(model.num_layers - 1, model.num_layers), True, True)

    def forward(self, hidden: Tensor, words: Tensor, **inputs: Any) -> Tensor:
        """From the states of the depth before, and the vectors of the tokens that those predict."""
        return self.decoder(self.proj(torch.cat([self.embedding_norm(words), self.hidden_norm(hidden)], -1)), **inputs)


def ahead(tokens: Tensor, labels: Tensor, documents: Tensor | None, depth: int) -> tuple[Tensor, Tensor]:
    """For each place of `[seq, batch]`, the token and the label so many later. Only its own document's labels count."""

    def later(values: Tensor, beyond: int) -> Tensor:
        return F.pad(values[depth:], (0, 0, 0, min(depth, len(values))), value=beyond)

    labels = later(labels, IGNORED)
    return later(tokens, 0), labels if documents is None else labels.where(later(documents, -1) == documents, IGNORED)
