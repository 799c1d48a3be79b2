"""One pipeline stage of the retrieval decoder."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.data.retrieval.samples import NEIGHBORS
from shardwright.errors import UserError
from shardwright.models.block import Block
from shardwright.models.context import ForwardContext
from shardwright.models.embedding import Embedding
from shardwright.models.retro.attention import ChunkedCrossAttention
from shardwright.models.retro.block import Neighbors, RetrievalBlock
from shardwright.models.retro.encoder import Encoder
from shardwright.models.scope import KeyValueCache
from shardwright.models.spec import LayerSpec, ModelSpec
from shardwright.models.transformer import TransformerDecoder, check_mask
from shardwright.parallel.groups import local_chunk, sequence_group
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import NEIGHBOR_EMBEDDING, fork_seeds


class RetroDecoder(TransformerDecoder):
    """A decoder whose memory is the neighbours. Between stages, they travel appended to the hidden states."""

    def __init__(
        self,
        config: ModelParallelConfig,
        spec: ModelSpec,
        layers: Sequence[LayerSpec],
        pre_process: bool,
        post_process: bool,
    ) -> None:
        super().__init__(config, spec, layers, pre_process, post_process)
        has_encoder = any(layer.number == spec.retrieval_layers[0] for layer in layers)
        self.encoder = Encoder(config, spec.model, spec.encoder_layers) if has_encoder else None

    def build_block(self, layer: LayerSpec) -> Block:
        return RetrievalBlock(self.config, layer) if layer.cross_attention else Block(self.config, layer)

    def modules_run_by(self, block: Block) -> list[nn.Module]:
        if self.encoder and block.spec.number == self.spec.retrieval_layers[0]:
            return [block, self.encoder]
        return [block]

    def retrieval_modules(self) -> list[nn.Module]:
        """Return the modules that a transformer with the same keys does not have."""
        modules: list[nn.Module] = [self.encoder] if self.encoder else []
        for block in self.blocks():
            if block.cross_attention:
                modules += [block.cross_attention_norm, block.cross_attention, block.cross_attention_output_norm]
        return modules

    def retrieval_outputs(self) -> list[nn.Module]:
        """Return the projections through which retrieval reaches the residual stream."""
        return [module.proj for module in self.retrieval_modules() if isinstance(module, ChunkedCrossAttention)]

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor | None = None,
        mask: Tensor | None = None,
        neighbors: Tensor | None = None,
        neighbor_mask: Tensor | None = None,
        *,
        documents: Tensor | None = None,
        cache: KeyValueCache | None = None,
        loss_weight: Tensor | float = 1.0,
    ) -> Tensor:
        """Run as a transformer does, with the neighbours' word embeddings `[2m, whole chunks, k, batch, hidden]`.

        `neighbor_mask` has the first four of those dimensions, and is whole on every rank and stage. Without both,
        retrieval is off. With a `cache`, they cover its chunks too.
        """
        x = self.residual_stream(hidden if self.pre_process else self.received)
        if neighbor_mask is not None or neighbors is not None:
            if neighbor_mask is None or (neighbors is None) == self.pre_process:
                raise UserError("retrieval needs `neighbor_mask` on every stage, and `neighbors` on the first alone")
            if neighbors is None:
                x, neighbors = self._split_received(x, neighbor_mask)
        shape = len(x) * self.sequence_slices, x.shape[1]
        kept_apart = documents if self.model.reset_attention_mask else None
        context = self.new_context(shape, x.device, mask, kept_apart, cache=cache, loss_weight=loss_weight)
        if neighbors is None or neighbor_mask is None:
            return self.run_alone(x, context, memory=None)
        return self.run_alone(x, context, self._memory(x, context, neighbors, neighbor_mask, documents))

    def stage_input(
        self,
        x: Tensor | None,
        context: ForwardContext,
        extras: Mapping[str, Tensor],
        documents: Tensor | None,
        embedding: Embedding | None,
    ) -> tuple[Tensor, Neighbors | None]:
        """The extras have the neighbours' ids `[whole chunks, k, 2m, batch]`, which are negative at padding.

        Without them, retrieval is off.
        """
        x = self.residual_stream(x)
        if NEIGHBORS not in extras:
            return x, None
        ids = extras[NEIGHBORS].permute(2, 0, 1, 3)
        padding_mask = ids >= 0
        if embedding:
            seeds = fork_seeds(context.dropout_seeds, NEIGHBOR_EMBEDDING)
            states = embedding.dropout(embedding.words(ids.clamp(min=0)), seeds)
        else:
            x, states = self._split_received(x, padding_mask)
        return x, self._memory(x, context, states, padding_mask, documents)

    def memory_length(self, extras: Mapping[str, Tensor]) -> int:
        return extras[NEIGHBORS].shape[:3].numel() if NEIGHBORS in extras else 0

    def stage_output(self, x: Tensor, memory: Neighbors | None) -> Tensor:
        if memory is None or self.post_process:
            return super().stage_output(x, memory)
        return torch.cat([x, memory.states.flatten(0, 2)])

    def _split_received(self, received: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Undo the previous stage's `stage_output`, and return the residual stream and the neighbours' states."""
        shape = local_chunk(padding_mask, sequence_group(self.config)).shape[:3]
        x, states = received.tensor_split([len(received) - shape.numel()])
        return x, states.unflatten(0, shape)

    def _memory(
        self, x: Tensor, context: ForwardContext, states: Tensor, padding_mask: Tensor, documents: Tensor | None
    ) -> Neighbors:
        """Check the neighbours' shapes, and work out which tokens read them and are read by them."""
        m = self.model.chunk_size
        _, batch_size, hidden_size = x.shape
        cached = context.cache.length if context.cache else 0
        length = cached + len(context.positions)
        chunks = length // m
        check_mask(padding_mask, (2 * m, chunks, *states.shape[2:3], batch_size))
        if states.shape != (2 * m // self.sequence_slices, *padding_mask.shape[1:], hidden_size):
            raise UserError(f"neighbours of {list(states.shape)} do not fit their mask of {list(padding_mask.shape)}")
        padding_mask = padding_mask.bool()
        check_mask(documents, (length, batch_size))
        if documents is None:
            documents = x.new_zeros(length, batch_size, dtype=torch.int)

        def by_chunk(values: Tensor) -> Tensor:
            """Reshape `[seq, batch]` to `[m, chunks, batch]`."""
            return values[: chunks * m].unflatten(0, (chunks, m)).transpose(0, 1)

        def for_each_token(chunk_values: Tensor) -> Tensor:
            """Give each token the value of the last complete chunk, or zero if there is none yet."""
            return F.pad(chunk_values, (0, 0, 1, 0))[complete_chunks]

        # A chunk's neighbours belong to the document of its last token, and only tokens of that document read them.
        complete_chunks = (context.positions + 1) // m
        chunk_documents = documents[m - 1 : chunks * m : m]
        has_neighbors = padding_mask.any(0).any(1)
        is_reading = for_each_token(has_neighbors) & (for_each_token(chunk_documents) == documents[cached:])
        is_reading = local_chunk(is_reading, sequence_group(self.config))[..., None]

        is_real = context.padding_mask
        text_mask = by_chunk(torch.ones_like(documents, dtype=torch.bool) if is_real is None else is_real.bool())
        if self.model.reset_attention_mask:
            text_mask = text_mask & (by_chunk(documents) == chunk_documents)
        return Neighbors(states.to(x.dtype), padding_mask, text_mask, is_reading, context.cache, self.encoder)
