"""RETRO's encoder of the retrieved neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of
from shardwright.models.attention_mask import cross_attention_mask
from shardwright.models.block import Block
from shardwright.models.context import AuxiliaryOutputs, LayerContext
from shardwright.models.cross_attention import Memory
from shardwright.models.norms import build_norm
from shardwright.models.retro.attention import AttentionToChunk, retrieval_rope
from shardwright.models.scope import KeyValueCache
from shardwright.models.spec import LayerSpec
from shardwright.parallel.config import changed
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import FIRST_ENCODER_LAYER, DropoutSeeds, fork_seeds


class Encoder(nn.Module):
    """A small bidirectional transformer. Each neighbour is a sequence of its own, and attends to its chunk of text."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, layers: Sequence[LayerSpec]) -> None:
        super().__init__()
        self.config = config
        self.model = model
        # The encoder runs inside the graph of a decoder block, so its blocks are not compiled on their own.
        config = changed(config, kernels=kernel_options_of(config)._replace(compile=False))
        self.layers = nn.ModuleList(Block(config, layer, AttentionToChunk) for layer in layers)
        self.final_norm = build_norm(config, model, model.hidden_size)

    def forward(
        self,
        neighbors: Tensor,
        padding_mask: Tensor,
        text: Tensor,
        text_mask: Tensor,
        cache: KeyValueCache | None,
        dropout_seeds: DropoutSeeds,
    ) -> Tensor:
        """Encode the neighbours' embeddings, which are `[2m, chunks, k, batch, hidden]`.

        `text` is the normalised residual stream of the first retrieval layer. `text_mask` is `[m, chunks, batch]`, and
        marks the tokens of its chunk that a neighbour attends to. With a `cache`, only the new chunks are encoded.
        """
        if cache is None:
            return self._encode(neighbors, padding_mask, text, text_mask, dropout_seeds)
        done = cache.length // self.model.chunk_size
        (text,) = cache.of(self).extend(text)
        new_text = text[done * self.model.chunk_size :]
        new = self._encode(neighbors[:, done:], padding_mask[:, done:], new_text, text_mask[:, done:], dropout_seeds)
        (by_chunk,) = cache.of(self.final_norm).extend(new.transpose(0, 1))
        return by_chunk.transpose(0, 1)

    def _encode(
        self, neighbors: Tensor, padding_mask: Tensor, text: Tensor, text_mask: Tensor, dropout_seeds: DropoutSeeds
    ) -> Tensor:
        if not neighbors.numel():
            return neighbors
        x = neighbors.flatten(1, 3)
        length = len(padding_mask)
        weight = next(self.parameters())
        positions = torch.arange(length, device=x.device)
        rope = retrieval_rope(self.model, 0, length, x.device)
        # Bidirectional self-attention hides only padding, as cross-attention does.
        mask = cross_attention_mask(self.config, self.model, weight, self.training, padding_mask.flatten(1))
        memory = Memory(
            text, cross_attention_mask(self.config, self.model, weight, self.training, text_mask.flatten(1))
        )
        for number, block in enumerate(self.layers, FIRST_ENCODER_LAYER):
            seeds = fork_seeds(dropout_seeds, number)
            context = LayerContext(positions, AuxiliaryOutputs([], {}), mask, rope, dropout_seeds=seeds)
            x, _ = block(x, context, None if block.cross_attention is None else memory)
        return self.final_norm(x).view(neighbors.shape)
