"""From token ids to the residual stream."""

from torch import Tensor, nn

from shardwright.conf.schema import ModelConfig
from shardwright.parallel.layers import VocabTable, replicated, tensor_rank
from shardwright.parallel.mcore import ModelParallelConfig


def build_vocab_table(config: ModelParallelConfig, model: ModelConfig) -> VocabTable:
    if model.vocab_size is None:
        raise ValueError("an embedding needs vocab_size")
    return VocabTable(config, model.vocab_size, model.hidden_size, model.make_vocab_size_divisible_by)


class Embedding(nn.Module):
    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.words = build_vocab_table(config, model)
        self.positions = None
        if model.position_embedding_type == "learned_absolute":
            if model.max_position_embeddings is None:
                raise ValueError("learned positions need max_position_embeddings")
            self.positions = replicated(config, model.max_position_embeddings, model.hidden_size)
        self.sequence_part = tensor_rank(config) if config.sequence_parallel else 0
        self.dropout = nn.Dropout(model.hidden_dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """`[seq, batch]` to `[seq, batch, hidden]`. With sequence parallelism, this rank's slice of it."""
        x = self.words(tokens)
        if self.positions is not None:
            x = x + self.positions.narrow(0, self.sequence_part * len(x), len(x))[:, None]
        return self.dropout(x)
