"""Multi-token prediction (MTP), as in DeepSeek-V3. Each further layer learns to predict one token further ahead."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.data.batch import IGNORED
from shardwright.models.context import ForwardContext
from shardwright.models.norms import build_norm
from shardwright.models.spec import LayerSpec, ModelSpec
from shardwright.models.transformer import TransformerDecoder
from shardwright.parallel.layers import ReplicatedLinear
from shardwright.parallel.mcore import ModelParallelConfig

# These are the step statistics from which the mean MTP loss is logged.
MTP_LOSS = "mtp_loss"
MTP_LABELS = "mtp_labels"


class MtpLayer(nn.Module):
    """One depth of multi-token prediction: a projection of its two inputs, one block, and a final norm."""

    def __init__(self, config: ModelParallelConfig, spec: ModelSpec, layer: LayerSpec) -> None:
        super().__init__()
        hidden_size = spec.model.hidden_size
        self.embedding_norm = build_norm(config, spec.model, hidden_size)
        self.hidden_norm = build_norm(config, spec.model, hidden_size)
        self.proj = ReplicatedLinear(config, 2 * hidden_size, hidden_size)
        self.decoder = TransformerDecoder(config, spec, [layer], pre_process=True, post_process=True)

    def forward(self, hidden: Tensor, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """Combine the hidden states of the previous depth with the embeddings of the tokens that those predict."""
        x = self.proj(torch.cat([self.embedding_norm(embeddings), self.hidden_norm(hidden)], -1))
        x, _ = self.decoder.run_layers(self.decoder.residual_stream(x), context, memory=None)
        return self.decoder.stage_output(x, memory=None)


def tokens_and_labels_ahead(
    tokens: Tensor, labels: Tensor, documents: Tensor | None, depth: int
) -> tuple[Tensor, Tensor]:
    """Shift `[seq, batch]` tokens and labels back by `depth`. A label from another document is not counted."""

    def shifted(values: Tensor, past_the_end: int) -> Tensor:
        return F.pad(values[depth:], (0, 0, 0, min(depth, len(values))), value=past_the_end)

    labels = shifted(labels, IGNORED)
    if documents is not None:
        labels = labels.where(shifted(documents, -1) == documents, IGNORED)
    return shifted(tokens, 0), labels
