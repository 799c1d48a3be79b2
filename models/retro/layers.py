"""RETRO's two additions to a layer stack: the neighbour encoder, and chunked cross-attention.

m is the chunk size and k the neighbours of a chunk. Neighbours are `[2m, chunks, k, batch, hidden]`, so that sequence
parallelism splits their first dimension as it does the text's.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of
from shardwright.models.attention import CrossAttention
from shardwright.models.attention_mask import AttentionMask, cross_attention_mask
from shardwright.models.block import AFTER_CROSS, CROSS, FIRST_ENCODER_LAYER, Block
from shardwright.models.norms import build_norm
from shardwright.models.positions import Rope, rope, rotary_frequencies
from shardwright.models.scope import KeyValueCache
from shardwright.parallel.groups import changed
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import Keys, forked

_ROTARY_BASE = 10000


class Retrieved(NamedTuple):
    """The neighbours on their way through the layers, and who may read them."""

    states: Tensor  # word vectors up to the first retrieval layer, and encoded from there
    padding_mask: Tensor  # `[2m, chunks, k, batch]`
    visible_text: Tensor  # `[m, chunks, batch]`: the rows of its chunk that a neighbour attends to
    first: int  # the position of the first token in this pass
    reads: Tensor  # `[seq, batch, 1]`, of this rank's tokens
    cache: KeyValueCache | None
    encoder: "Encoder | None"  # until the states are encoded

    def encoded(self, text: Tensor, keys: Keys) -> "Retrieved":
        if self.encoder is None:
            return self
        # Not `_replace`, which torch 2.11's compiler cannot trace.
        return Retrieved(self.encoder(self, text, keys), *self[1:-1], None)


def _rope(model: ModelConfig, first: int, count: int, device: torch.device) -> Rope | None:
    if model.turn_off_rop:
        return None
    frequencies = rotary_frequencies(model.retrieval_rotary_size, _ROTARY_BASE, device)
    return rope(torch.arange(first, first + count, device=device), frequencies)


class _RetrievalAttention(CrossAttention):
    splits_context = True

    def apply_rope(self, heads: Tensor, first: int = 0) -> Tensor:
        """Give `[length, ..., heads, size]` the positions from `first`."""
        rope = _rope(self.model, first, len(heads), heads.device)
        if rope is None:
            return heads
        return rope.apply(heads.reshape(len(heads), -1, 1, *heads.shape[-2:]), is_key=False).view(heads.shape)


class ChunkReading(_RetrievalAttention):
    """In the encoder, each neighbour attends to the m rows of its own chunk."""

    def forward(self, x: Tensor, context: Tensor, attention_mask: AttentionMask) -> Tensor:
        """`[2m, chunks × k × batch, hidden]` and the text's `[seq, batch, hidden]` to the shape of the first."""
        query, key, value = self.heads(x, context)
        m, batch = self.model.chunk_size, context.shape[1]
        chunks = len(key) // m
        key, value = (
            part[: chunks * m].unflatten(0, (chunks, m)).transpose(0, 1).flatten(1, 2) for part in (key, value)
        )
        # A chunk's k neighbours share their keys, so they go through the kernel as one long query.
        query = self.apply_rope(query).unflatten(1, (chunks, -1, batch)).transpose(1, 2)
        mixed = self.attend(query.flatten(2, 3).flatten(0, 1), self.apply_rope(key), value, attention_mask)
        return self.output(mixed.reshape(query.shape).transpose(1, 2).flatten(1, 3))


class ChunkedCrossAttention(_RetrievalAttention):
    """Position t reads the neighbours of chunk ⌊(t + 1)/m⌋ - 1, the last whole one, from slot (t + 1) mod m."""

    def forward(self, x: Tensor, context: Retrieved, keys: Keys = None) -> Tensor:  # type: ignore[override]
        m, batch, dtype = self.model.chunk_size, x.shape[1], x.dtype
        passed = max((context.first + 1) // m - 1, 0)  # sets that only cached tokens read
        padding_mask = context.padding_mask[:, passed:]
        query, key, value = self.heads(x, context.states[:, passed:].flatten(1, 3).to(dtype))
        key = self.apply_rope(key, first=0 if self.model.version == 1 else 1 - m)
        # One softmax runs over all k neighbours: [2m × k, sets × batch, ...].
        key, value, padding_mask = (
            part.unflatten(1, padding_mask.shape[1:]).transpose(1, 2).flatten(2, 3).flatten(0, 1)
            for part in (key, value, padding_mask.flatten(1))
        )
        # Padding shifts the queries into their slots. A negative amount cuts off those that read nothing.
        sets, before = key.shape[1] // batch, context.first + 1 - m * (passed + 1)
        after = sets * m - before - len(query)
        slots = F.pad(query, (0, 0, 0, 0, 0, 0, before, after)).unflatten(0, (sets, m)).transpose(0, 1).flatten(1, 2)
        attention_mask = cross_attention_mask(self.config, self.model, key, self.training, padding_mask)
        mixed = self.attend(self.apply_rope(slots), key, value, attention_mask.with_keys(keys))
        mixed = mixed.unflatten(1, (sets, batch)).transpose(0, 1).flatten(0, 1)
        return self.output(F.pad(mixed, (0, 0, 0, 0, 0, 0, -before, -after)))


class Encoder(nn.Module):
    """Each neighbour is a sequence of its own, with bidirectional attention and dense MLPs."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, self.model = config, model
        dense, crossing = replace(model, num_moe_experts=1), model.encoder_cross_layers
        config = changed(
            config, kernels=kernel_options_of(config)._replace(compile=False)
        )  # it runs in a block's graph
        self.layers = nn.ModuleList(
            Block(config, dense, number, ChunkReading if number in crossing else None)
            for number in range(model.enc_num_layers)
        )
        self.final_norm = build_norm(config, model, model.hidden_size)

    def forward(self, retrieved: Retrieved, text: Tensor, keys: Keys) -> Tensor:
        """The encoded neighbours. `text` is the normalised residual stream of the first retrieval layer."""
        cache, m = retrieved.cache, self.model.chunk_size
        if cache is None:
            return self._encode(retrieved, text, 0, keys)
        done, (text,) = retrieved.first // m, cache.extend(self, text)
        new = self._encode(retrieved, text[done * m :], done, keys)
        return cache.extend(self.final_norm, new.transpose(0, 1))[0].transpose(0, 1)

    def _encode(self, retrieved: Retrieved, text: Tensor, done: int, keys: Keys) -> Tensor:
        """The chunks after the first `done`, which are those of `text`."""
        states, padding_mask, visible = (
            part[:, done:] for part in (retrieved.states, retrieved.padding_mask, retrieved.visible_text)
        )
        if not states.numel():
            return states
        x, mask_of_keys = (
            states.flatten(1, 3),
            partial(cross_attention_mask, self.config, self.model, next(self.parameters()), self.training),
        )
        attention_mask = mask_of_keys(padding_mask.flatten(1), _rope(self.model, 0, len(padding_mask), x.device))
        context = text, mask_of_keys(visible.flatten(1))
        for number, block in enumerate(self.layers, FIRST_ENCODER_LAYER):
            x, *_ = block(x, attention_mask.with_keys(forked(keys, number)), context)
        return self.final_norm(x).view(states.shape)


class RetrievalBlock(Block):
    """The first of them in the model also runs the encoder, between its self-attention and its reading."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, number: int) -> None:
        super().__init__(config, model, number, ChunkedCrossAttention)

    def cross(self, start: Tensor, x: Tensor, context: Retrieved, keys: Keys) -> tuple[Tensor, Retrieved]:
        assert self.cross_attention is not None
        text = self.read(self.cross_attention_norm, start, x)
        context = context.encoded(text, keys)
        if not context.states.numel():
            return x, context
        y = self.cross_attention_output_norm(self.cross_attention(text, context, forked(keys, CROSS)))
        y = self.add(self.cross_attention_norm, x, y, forked(keys, AFTER_CROSS))
        # Where nothing is read the sublayer is the identity, without its bias or a norm after it.
        return torch.where(context.reads, y, x), context
