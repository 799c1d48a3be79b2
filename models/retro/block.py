"""A decoder layer that attends to the retrieved neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.models.block import Block
from shardwright.models.retro.attention import ChunkedCrossAttention
from shardwright.models.retro.encoder import Encoder
from shardwright.models.scope import KeyValueCache
from shardwright.models.spec import LayerSpec
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import AFTER_CROSS_ATTENTION, CROSS_ATTENTION, DropoutSeeds, fork_seeds


class Neighbors(NamedTuple):
    """RETRO's memory: the neighbours on their way through the layers, and which tokens may read them."""

    states: Tensor
    """These are word embeddings up to the first retrieval layer, and the encoder's output from there on."""
    padding_mask: Tensor
    """The shape is `[2m, chunks, k, batch]`."""
    text_mask: Tensor
    """A `[m, chunks, batch]` mask of the tokens of its chunk that a neighbour attends to."""
    is_reading: Tensor
    """A `[seq, batch, 1]` mask of this rank's tokens that have neighbours to attend to."""
    cache: KeyValueCache | None
    encoder: Encoder | None
    """It is None once the states are encoded, and on the stages that do not encode them."""

    def encoded(self, text: Tensor, dropout_seeds: DropoutSeeds) -> "Neighbors":
        if self.encoder is None:
            return self
        states = self.encoder(self.states, self.padding_mask, text, self.text_mask, self.cache, dropout_seeds)
        # torch 2.11's compiler cannot trace `_replace`.
        return Neighbors(states, self.padding_mask, self.text_mask, self.is_reading, self.cache, encoder=None)


class RetrievalBlock(Block):
    """A block with chunked cross-attention. The model's first also runs the encoder, after its self-attention."""

    def __init__(self, config: ModelParallelConfig, spec: LayerSpec) -> None:
        super().__init__(config, spec, ChunkedCrossAttention)

    def attend_to_memory(
        self, x: Tensor, block_input: Tensor, memory: Neighbors, seeds: DropoutSeeds
    ) -> tuple[Tensor, Neighbors]:
        assert self.cross_attention is not None
        text = self.pre_norm(self.cross_attention_norm, x, block_input)
        memory = memory.encoded(text, seeds)
        if not memory.states.numel():
            return x, memory
        cached_length = 0 if memory.cache is None else memory.cache.length
        y = self.cross_attention(
            text, memory.states, memory.padding_mask, cached_length, fork_seeds(seeds, CROSS_ATTENTION)
        )
        updated = x + self.dropout(self.cross_attention_output_norm(y), fork_seeds(seeds, AFTER_CROSS_ATTENTION))
        # Where a token has nothing to read, the sublayer is the identity, without its bias or a norm after it.
        return torch.where(memory.is_reading, self.post_norm(self.cross_attention_norm, updated), x), memory
