"""Embedding tables, in the three ways to split one over tensor ranks. All give the same results."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import round_up
from shardwright.errors import UserError
from shardwright.parallel.buffered_embedding import buffered_embedding
from shardwright.parallel.config import changed
from shardwright.parallel.gradients import buffered
from shardwright.parallel.groups import Group, local_chunk, rank_in, sequence_group, size_of, tensor_group
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig, mark, tensor_parallel
from shardwright.parallel.placement import Placement, Span, declare, info_of, pieces_of, placement_of, redeclare


class EmbeddingTable(nn.Module):
    """A `[vocab, hidden]` table that every tensor rank holds whole. At tensor size 1, this serves for all splits.

    The rows are padded to a multiple of `multiple`. This rank's rows are those of the `real_rows` tokens from
    `first_token` on, followed by padding. As an output layer, a table multiplies what `enter` returns.
    """

    # An output layer's work is split over the tensor ranks by the table's rows, by its columns, or by the tokens.
    row_group: Group = None
    column_group: Group = None
    token_group: Group = None

    def __init__(self, config: ModelParallelConfig, vocab_size: int, hidden_size: int, multiple: int) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = vocab_size
        self.first_token = 0
        self.real_rows = vocab_size
        self.group = tensor_group(config)
        self.sequence_group = sequence_group(config)
        self.weight = self._allocate(hidden_size, multiple)
        redeclare(self.weight, matrices=None)

    def _allocate(self, hidden_size: int, multiple: int) -> Tensor:
        """Create and declare this rank's part of the weight, and note how the table is split."""
        self.token_group = self.sequence_group
        weight = replicated(self.config, round_up(self.vocab_size, multiple), hidden_size)
        rows = (Span(0, 0, self.vocab_size),)
        redeclare(weight, placement=replace(placement_of(weight), shape=(self.vocab_size, hidden_size), rows=rows))
        return weight

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed `[seq, ...]` ids as `[seq, ..., hidden]`. With sequence parallelism, return this rank's slice."""
        # A split or padded table would answer a stray id with zeros. The host does not wait for this check.
        torch._assert_async(((tokens >= 0) & (tokens < self.vocab_size)).all(), "an id is outside the vocabulary")
        return self._look_up(tokens)

    def _look_up(self, tokens: Tensor) -> Tensor:
        tokens = local_chunk(tokens, self.sequence_group)
        return F.embedding(tokens, buffered(self.weight)) if self.group else buffered_embedding(tokens, self.weight)

    def enter(self, hidden: Tensor) -> Tensor:
        """Turn the residual stream into the tokens and features that this rank's part of an output layer multiplies."""
        return hidden

    def new_bias(self) -> nn.Parameter:
        """Create a bias for the logits, which is split as they are."""
        bias = nn.Parameter(self.weight.new_zeros(len(self.weight)))
        rows = placement_of(self.weight).rows
        is_copy = self.row_group is None and rank_in(self.group) > 0
        declare(bias, Placement((self.vocab_size,), rows, 1, is_copy=is_copy), init=0)
        mark(bias, sequence_parallel=self.token_group is not None)
        if self.group is not None and self.row_group is None and self.token_group is None:
            info_of(bias).is_computed_alike = True
        return bias

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        """Copy this rank's part of the whole table at `prefix`.weight in a state dict, and convert its dtype."""
        key = f"{prefix.removesuffix('.')}.weight".removeprefix(".")
        shape = placement_of(self.weight).shape
        if key not in state or tuple(state[key].shape) != shape:
            actual = f"one of {tuple(state[key].shape)}" if key in state else "none of that name"
            raise UserError(f"the embedding needs a table {key} of shape {shape}, and the state dict has {actual}")
        for piece in pieces_of(self):
            piece.values.copy_(state[key][piece.slices])


class VocabParallelTable(EmbeddingTable):
    """A table whose rows are split over the tensor ranks, by megatron-core's `VocabParallelEmbedding`."""

    def _allocate(self, hidden_size: int, multiple: int) -> Tensor:
        self.row_group = self.group
        layer = tensor_parallel.VocabParallelEmbedding(
            round_up(self.vocab_size, multiple * size_of(self.group)),
            hidden_size,
            reduce_scatter_embeddings=self.config.sequence_parallel,
            # With these settings it allocates on the default device, and does not draw its weights.
            config=changed(self.config, perform_initialization=False, use_cpu_initialization=True),
            init_method=None,
            tp_group=self.group,
        )
        # The layer is not kept as a submodule, which would give the weight a second name.
        self._call_layer = partial(torch.func.functional_call, layer)
        self.first_token = layer.vocab_start_index
        self.real_rows = max(min(layer.vocab_end_index, self.vocab_size) - self.first_token, 0)
        rows = (Span(0, self.first_token, self.real_rows),)
        declare(layer.weight, Placement((self.vocab_size, hidden_size), rows, hidden_size))
        return nn.init.zeros_(layer.weight)

    def _look_up(self, tokens: Tensor) -> Tensor:
        # megatron-core's layer takes `[batch, seq]`, and with sequence parallelism scatters `seq`.
        x = self._call_layer({"weight": buffered(self.weight)}, tokens.reshape(1, -1))
        return x.view(*local_chunk(tokens, self.sequence_group).shape, self.weight.shape[1])

    def enter(self, hidden: Tensor) -> Tensor:
        if self.sequence_group:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.group)


class HiddenParallelTable(EmbeddingTable):
    """A table whose columns are split over the tensor ranks."""

    def _allocate(self, hidden_size: int, multiple: int) -> Tensor:
        self.column_group = self.group
        ranks = size_of(self.group)
        if hidden_size % ranks:
            raise UserError(f"{ranks} tensor ranks cannot split the embedding's {hidden_size} columns evenly")
        columns = hidden_size // ranks
        rows = (Span(0, 0, self.vocab_size),)
        weight = nn.Parameter(torch.zeros(round_up(self.vocab_size, multiple), columns, dtype=self.config.params_dtype))
        declare(weight, Placement((self.vocab_size, hidden_size), rows, columns, rank_in(self.group) * columns))
        return weight

    def _look_up(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, buffered(self.weight))
        x = tensor_parallel.gather_from_tensor_model_parallel_region(x, self.group)
        return tensor_parallel.scatter_to_sequence_parallel_region(x, self.group) if self.sequence_group else x

    def enter(self, hidden: Tensor) -> Tensor:
        if self.sequence_group:
            # The scatter below leaves the whole gradient on every rank, so this gather must not sum it.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.group)
        return tensor_parallel.scatter_to_tensor_model_parallel_region(hidden, self.group)


SPLITS = {"vocab": VocabParallelTable, "hidden": HiddenParallelTable, "replicated": EmbeddingTable}


def build_table(
    config: ModelParallelConfig, split: str, vocab_size: int, hidden_size: int, multiple: int
) -> EmbeddingTable:
    """Build the table that `split` names, with its rows padded to a multiple of `multiple`."""
    if split not in SPLITS:
        raise UserError(f"an embedding's split must be {' or '.join(SPLITS)}, not {split!r}")
    table_class = SPLITS[split] if tensor_group(config) else EmbeddingTable
    return table_class(config, vocab_size, hidden_size, multiple)
