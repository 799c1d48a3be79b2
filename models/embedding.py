"""From token ids to the residual stream."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardwright.errors import UserError
from shardwright.models.init import fill_normal
from shardwright.parallel.groups import context_group, own_part, size_of
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of, redeclare
from shardwright.parallel.randomness import Dropout, Keys, part_in
from shardwright.parallel.tables import build_table


class Embedding(nn.Module):
    """Word vectors times `scale`, plus learned positions if `max_position_embeddings` is given, and then dropout.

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
        self.words = build_table(config, split, vocab_size, hidden_size, make_vocab_size_divisible_by)
        self.positions = replicated(config, max_position_embeddings, hidden_size) if max_position_embeddings else None
        self.context_group, self.scale = context_group(config), scale
        self.dropout = Dropout(dropout, part_in(self.context_group, self.words.sequence_group))
        for parameter in self.parameters():
            redeclare(parameter.requires_grad_(not freeze), is_embedding=True, matrices=None)
        if config.perform_initialization:
            for piece in pieces_of(self, "embedding"):
                fill_normal(piece, torch.initial_seed(), init_method_std)

    def forward(
        self, tokens: Tensor, first_position: int = 0, documents: Tensor | None = None, keys: Keys = None
    ) -> Tensor:
        """Ids of any shape, such as `[seq, batch]`, to that shape and `[hidden]`.

        The first dimension is the sequence. Where ranks split it, each passes all and gets its own slice.
        With `documents`, `[seq, batch]`, learned positions start again in each.
        """
        if tokens.ndim == 0:
            return self(tokens[None], first_position)[0]
        if len(tokens) % (parts := size_of(self.context_group) * size_of(self.words.sequence_group)):
            raise UserError(f"{parts} ranks cannot split a sequence of {len(tokens)} evenly")
        x = self.words(own_part(tokens, self.context_group))
        x = x if self.scale == 1 else x * self.scale
        if self.positions is not None:
            rows = self.positions[first_position : first_position + len(tokens)]
            if len(rows) < len(tokens):
                raise UserError(f"{first_position + len(tokens)} tokens exceed the {len(self.positions)} positions")
            rows = rows.view(len(rows), *[1] * (tokens.ndim - 1), rows.shape[1])
            if documents is not None:
                places = torch.arange(len(tokens), device=tokens.device)[:, None]
                starts = (places * (documents != documents.roll(1, 0))).cummax(0).values
                rows = nn.functional.embedding(places - starts, self.positions)
            x = x + own_part(own_part(rows, self.context_group), self.words.sequence_group)
        return self.dropout(x, keys)

    def load_words(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Take this rank's part of the whole `[vocabulary, hidden]` table `prefix`.weight of a state dict."""
        self.words.load(state, prefix)
