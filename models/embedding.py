"""From token ids to the residual stream."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.errors import UserError
from shardwright.models.init import fill_normal
from shardwright.parallel.groups import context_group, local_chunk, size_of
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of, redeclare
from shardwright.parallel.randomness import Dropout, DropoutSeeds, slice_number
from shardwright.parallel.tables import build_table


class Embedding(nn.Module):
    """Word embeddings times `scale`, plus learned positions if `max_position_embeddings` is given, and then dropout.

    The weights follow from `torch.initial_seed()` on any layout and in any `split`, or stay zero if
    `config.perform_initialization` is off.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        vocab_size: int,
        hidden_size: int,
        *,
        split: str = "vocab",
        max_position_embeddings: int | None = None,
        dropout: float = 0.0,
        freeze: bool = False,
        init_method_std: float = 0.02,
        make_vocab_size_divisible_by: int = 128,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.scale = scale
        self.context_group = context_group(config)
        self.words = build_table(config, split, vocab_size, hidden_size, make_vocab_size_divisible_by)
        self.positions = replicated(config, max_position_embeddings, hidden_size) if max_position_embeddings else None
        self.dropout = Dropout(dropout, slice_number(self.context_group, self.words.sequence_group))
        for parameter in self.parameters():
            parameter.requires_grad_(not freeze)
            redeclare(parameter, is_embedding=True, matrices=None)
        if config.perform_initialization:
            for piece in pieces_of(self, "embedding"):
                fill_normal(piece, torch.initial_seed(), init_method_std)

    def forward(
        self,
        tokens: Tensor,
        first_position: int = 0,
        documents: Tensor | None = None,
        dropout_seeds: DropoutSeeds = None,
    ) -> Tensor:
        """Map ids of any shape, such as `[seq, batch]`, to that shape followed by `[hidden]`.

        The first dimension is the sequence. Where ranks split it, each passes all of it and gets its own slice.
        With `documents`, which is `[seq, batch]`, learned positions start again in each document.
        """
        if tokens.ndim == 0:
            return self(tokens[None], first_position)[0]
        slices = size_of(self.context_group) * size_of(self.words.sequence_group)
        if len(tokens) % slices:
            raise UserError(f"{slices} ranks cannot split a sequence of {len(tokens)} evenly")
        x = self.words(local_chunk(tokens, self.context_group))
        if self.scale != 1:
            x = x * self.scale
        if self.positions is not None:
            positions = _position_embeddings(self.positions, tokens, first_position, documents)
            x = x + local_chunk(local_chunk(positions, self.context_group), self.words.sequence_group)
        return self.dropout(x, dropout_seeds)

    def load_words(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Take this rank's part of the whole `[vocabulary, hidden]` table `prefix`.weight of a state dict."""
        self.words.load(state, prefix)


def build_embedding(config: ModelParallelConfig, model: ModelConfig) -> Embedding:
    """Build the embedding of a language model."""
    assert model.vocab_size is not None
    return Embedding(
        config,
        model.vocab_size,
        model.hidden_size,
        split=model.embedding_split,
        max_position_embeddings=model.max_position_embeddings,
        dropout=model.hidden_dropout,
        freeze=model.freeze_embedding,
        init_method_std=model.init_method_std,
        make_vocab_size_divisible_by=model.make_vocab_size_divisible_by,
        scale=model.embedding_scale,
    )


def _position_embeddings(table: Tensor, tokens: Tensor, first_position: int, documents: Tensor | None) -> Tensor:
    """Return the rows of the position table for the whole sequence, in a shape that broadcasts over the batch."""
    length = len(tokens)
    if first_position + length > len(table):
        raise UserError(f"{first_position + length} tokens exceed the {len(table)} positions")
    if documents is None:
        batch_dimensions = (1,) * (tokens.ndim - 1)
        return table[first_position : first_position + length].view(length, *batch_dimensions, table.shape[1])
    positions = torch.arange(length, device=tokens.device)[:, None]
    document_starts = (positions * (documents != documents.roll(1, 0))).cummax(0).values
    return nn.functional.embedding(positions - document_starts, table)
