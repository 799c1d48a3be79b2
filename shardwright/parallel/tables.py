"""A row for each token, in the three ways to split that over tensor ranks. All give the same results."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import round_up
from shardwright.errors import UserError
from shardwright.parallel.gradients import buffered, embedding
from shardwright.parallel.groups import Group, changed, own_part, rank_in, sequence_group, size_of, tensor_group
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig, mark, tensor_parallel
from shardwright.parallel.placement import Placement, Span, declare, pieces_of, placement_of, redeclare


class EmbeddingTable(nn.Module):
    """Every rank holds all of it. The other two splits differ from this one only above tensor size 1.

    Rows are padded to a multiple of `multiple`. As an output layer, a table multiplies what `enter` gives.
    """

    # The ranks over which an output layer's work is split, by what they have their own of:
    row_group: Group = None
    column_group: Group = None
    token_group: Group = None

    def __init__(self, config: ModelParallelConfig, vocab_size: int, hidden_size: int, multiple: int) -> None:
        super().__init__()
        self.config, self.vocab_size, self.first_token, self.real_rows = config, vocab_size, 0, vocab_size
        self.group, self.sequence_group = tensor_group(config), sequence_group(config)
        self.weight = self._allocate(hidden_size, multiple)
        redeclare(self.weight, matrices=None)

    def _allocate(self, hidden_size: int, multiple: int) -> Tensor:
        self.token_group = self.sequence_group
        weight = replicated(self.config, round_up(self.vocab_size, multiple), hidden_size)
        rows = (Span(0, 0, self.vocab_size),)
        declare(weight, replace(placement_of(weight), shape=(self.vocab_size, hidden_size), rows=rows))
        return weight

    def forward(self, tokens: Tensor) -> Tensor:
        """Ids of any shape to that and `[hidden]`. With sequence parallelism, a slice of the first dimension."""
        # A split or padded table would answer a stray id with zeros. The host does not wait for this check.
        torch._assert_async(((tokens >= 0) & (tokens < self.vocab_size)).all(), "an id is outside the vocabulary")
        return self._look_up(tokens)

    def _look_up(self, tokens: Tensor) -> Tensor:
        tokens = own_part(tokens, self.sequence_group)
        return F.embedding(tokens, buffered(self.weight)) if self.group else embedding(tokens, self.weight)

    def enter(self, hidden: Tensor) -> Tensor:
        """From the residual stream to the tokens and features that this rank's part multiplies."""
        return hidden

    def new_bias(self) -> nn.Parameter:
        """A bias for the logits, split as they are."""
        bias = nn.Parameter(self.weight.new_zeros(len(self.weight)))
        where = placement_of(self.weight)
        is_copy = self.row_group is None and rank_in(self.group) > 0
        declare(bias, Placement((self.vocab_size,), where.rows, 1, is_copy=is_copy), init=0)
        is_alike = self.group is not None and self.row_group is None and self.token_group is None
        mark(bias, sequence_parallel=self.token_group is not None, computed_alike=is_alike)
        return bias

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        """Take this rank's part of the whole table at `prefix`.weight in a state dict, in our dtype."""
        key, shape = f"{prefix.removesuffix('.')}.weight".removeprefix("."), placement_of(self.weight).shape
        if key not in state or tuple(state[key].shape) != shape:
            found = f"one of {tuple(state[key].shape)}" if key in state else "none of that name"
            raise UserError(f"the embedding needs a table {key} of shape {shape}, and the state dict has {found}")
        for piece in pieces_of(self):
            piece.values.copy_(state[key][piece.slices])


class VocabParallelTable(EmbeddingTable):
    """A rank has some of the rows, in megatron-core's embedding."""

    def _allocate(self, hidden_size: int, multiple: int) -> Tensor:
        self.row_group = self.group
        layer = tensor_parallel.VocabParallelEmbedding(
            round_up(self.vocab_size, multiple * size_of(self.group)),
            hidden_size,
            reduce_scatter_embeddings=self.config.sequence_parallel,
            # So that it allocates on the default device, and does not draw its weights.
            config=changed(self.config, perform_initialization=False, use_cpu_initialization=True),
            init_method=None,
            tp_group=self.group,
        )
        # Not as a submodule, which would give the weight a second name.
        self._megatrons = partial(torch.func.functional_call, layer)
        self.first_token = layer.vocab_start_index
        self.real_rows = max(min(layer.vocab_end_index, self.vocab_size) - self.first_token, 0)
        rows = (Span(0, self.first_token, self.real_rows),)
        declare(layer.weight, Placement((self.vocab_size, hidden_size), rows, hidden_size))
        return nn.init.zeros_(layer.weight)

    def _look_up(self, tokens: Tensor) -> Tensor:
        # It takes [batch, seq], and scatters seq.
        return self._megatrons({"weight": buffered(self.weight)}, tokens.reshape(1, -1)).view(
            *own_part(tokens, self.sequence_group).shape, self.weight.shape[1]
        )

    def enter(self, hidden: Tensor) -> Tensor:
        if self.sequence_group:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.group)


class HiddenParallelTable(EmbeddingTable):
    """A rank has some of the columns."""

    def _allocate(self, hidden_size: int, multiple: int) -> Tensor:
        self.column_group, ranks = self.group, size_of(self.group)
        if hidden_size % ranks:
            raise UserError(f"{ranks} tensor ranks cannot split the embedding's {hidden_size} columns evenly")
        columns, rows = hidden_size // ranks, (Span(0, 0, self.vocab_size),)
        weight = nn.Parameter(torch.zeros(round_up(self.vocab_size, multiple), columns, dtype=self.config.params_dtype))
        declare(weight, Placement((self.vocab_size, hidden_size), rows, columns, rank_in(self.group) * columns))
        return weight

    def _look_up(self, tokens: Tensor) -> Tensor:
        x = tensor_parallel.gather_from_tensor_model_parallel_region(
            F.embedding(tokens, buffered(self.weight)), self.group
        )
        return tensor_parallel.scatter_to_sequence_parallel_region(x, self.group) if self.sequence_group else x

    def enter(self, hidden: Tensor) -> Tensor:
        if self.sequence_group:  # what follows leaves the whole gradient on every rank
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.group)
        return tensor_parallel.scatter_to_tensor_model_parallel_region(hidden, self.group)


SPLITS = {"vocab": VocabParallelTable, "hidden": HiddenParallelTable, "replicated": EmbeddingTable}


def build_table(
    config: ModelParallelConfig, split: str, vocab_size: int, hidden_size: int, multiple: int
) -> EmbeddingTable:
    if split not in SPLITS:
        raise UserError(f"an embedding's split must be {' or '.join(SPLITS)}, not {split!r}")
    return (SPLITS[split] if tensor_group(config) else EmbeddingTable)(config, vocab_size, hidden_size, multiple)
