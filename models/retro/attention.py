"""RETRO's two kinds of cross-attention: from the neighbours to the text, and from the text to the neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.attention_mask import cross_attention_mask
from shardwright.models.cross_attention import CrossAttention, Memory
from shardwright.models.rope import Rope, rope_at, rotary_frequencies
from shardwright.parallel.randomness import DropoutSeeds

_ROTARY_BASE = 10000


def retrieval_rope(model: ModelConfig, first_position: int, length: int, device: torch.device) -> Rope | None:
    """Return the RoPE of the encoder and of chunked cross-attention, which is independent of the decoder's."""
    if model.turn_off_rop:
        return None
    frequencies = rotary_frequencies(model.retrieval_rotary_size, _ROTARY_BASE, device)
    return rope_at(torch.arange(first_position, first_position + length, device=device), frequencies)


class _RetrievalAttention(CrossAttention):
    memory_is_sequence_parallel = True

    def apply_rope(self, x: Tensor, first_position: int = 0) -> Tensor:
        """Rotate `[length, ..., heads, size]` to the positions from `first_position` on."""
        rope = retrieval_rope(self.model, first_position, len(x), x.device)
        if rope is None:
            return x
        return rope.apply(x.reshape(len(x), -1, 1, *x.shape[-2:]), is_key=False).view(x.shape)


class AttentionToChunk(_RetrievalAttention):
    """The encoder's cross-attention, in which a neighbour attends to the m tokens of the chunk that retrieved it."""

    def forward(self, x: Tensor, memory: Memory, dropout_seeds: DropoutSeeds) -> Tensor:
        """Map `[2m, chunks × k × batch, hidden]` to the same shape. The memory is the text's `[seq, batch, hidden]`."""
        query, key, value = self.project(x, memory.states)
        m = self.model.chunk_size
        chunks = len(key) // m
        batch_size = memory.states.shape[1]

        def by_chunk(text: Tensor) -> Tensor:
            """Reshape `[seq, batch, ...]` to `[m, chunks × batch, ...]`."""
            return text[: chunks * m].unflatten(0, (chunks, m)).transpose(0, 1).flatten(1, 2)

        key = by_chunk(key)
        value = by_chunk(value)
        # A chunk's k neighbours share their keys, so they go through the kernel as one query of the length 2m × k.
        query = self.apply_rope(query).unflatten(1, (chunks, -1, batch_size)).transpose(1, 2)
        long_query = query.flatten(2, 3).flatten(0, 1)
        attended = self.core_attention(long_query, self.apply_rope(key), value, memory.mask, dropout_seeds)
        return self.output(attended.reshape(query.shape).transpose(1, 2).flatten(1, 3))


class ChunkedCrossAttention(_RetrievalAttention):
    """The decoder's cross-attention, in which a token attends to the neighbours of the last chunk that is complete.

    For position t, that is chunk ⌊(t + 1)/m⌋ - 1. The token is query (t + 1) mod m of the m that read that chunk.
    """

    def forward(  # type: ignore[override]
        self, x: Tensor, neighbors: Tensor, padding_mask: Tensor, cached_length: int, dropout_seeds: DropoutSeeds
    ) -> Tensor:
        """Map `[seq, batch, hidden]` to the same shape. `padding_mask` is `[2m, chunks, k, batch]`."""
        m = self.model.chunk_size
        batch_size = x.shape[1]
        finished_chunks = max((cached_length + 1) // m - 1, 0)  # Only cached tokens read their neighbours.
        padding_mask = padding_mask[:, finished_chunks:]
        chunks_k_and_batch = padding_mask.shape[1:]
        chunks = chunks_k_and_batch[0]

        def joined(values: Tensor) -> Tensor:
            """Reshape to `[2m × k, chunks × batch, ...]`, so that one softmax runs over all k neighbours."""
            return values.unflatten(1, chunks_k_and_batch).transpose(1, 2).flatten(2, 3).flatten(0, 1)

        query, key, value = self.project(x, neighbors[:, finished_chunks:].flatten(1, 3).to(x.dtype))
        key = joined(self.apply_rope(key, first_position=0 if self.model.version == 1 else 1 - m))
        value = joined(value)
        mask = cross_attention_mask(self.config, self.model, key, self.training, joined(padding_mask.flatten(1)))

        # Padding shifts the queries to their places. A negative amount cuts off those that have nothing to read.
        pad_before = cached_length + 1 - m * (finished_chunks + 1)
        pad_after = chunks * m - pad_before - len(query)
        query = F.pad(query, (0, 0, 0, 0, 0, 0, pad_before, pad_after))
        query = query.unflatten(0, (chunks, m)).transpose(0, 1).flatten(1, 2)
        attended = self.core_attention(self.apply_rope(query), key, value, mask, dropout_seeds)
        attended = attended.unflatten(1, (chunks, batch_size)).transpose(0, 1).flatten(0, 1)
        return self.output(F.pad(attended, (0, 0, 0, 0, 0, 0, -pad_before, -pad_after)))
