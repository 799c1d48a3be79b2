"""A pipeline stage of the retrieval decoder."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.data.retrieval.samples import NEIGHBORS
from shardwright.errors import UserError
from shardwright.models.block import Block
from shardwright.models.embedding import Embedding
from shardwright.models.gauge import Gauge
from shardwright.models.retro.layers import ChunkedCrossAttention, Encoder, RetrievalBlock, Retrieved
from shardwright.models.scope import KeyValueCache
from shardwright.models.transformer import TransformerDecoder, check_mask
from shardwright.parallel.groups import own_part, sequence_group
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import NEIGHBOR_WORDS, Keys, forked


class RetroDecoder(TransformerDecoder):
    """Between stages, the neighbours travel joined to the end of the hidden states."""

    needs_documents = True

    def __init__(
        self, config: ModelParallelConfig, model: ModelConfig, layers: range, pre_process: bool, post_process: bool
    ) -> None:
        super().__init__(config, model, layers, pre_process, post_process)
        self.encoder = Encoder(config, model) if model.retrieval_layers[0] in layers else None

    def build_block(self, number: int) -> Block:
        return (RetrievalBlock if number in self.model.retrieval_layers else Block)(self.config, self.model, number)

    def modules_run_by(self, block: nn.Module) -> list[nn.Module]:
        first = next((each for each in self.layers if isinstance(each, RetrievalBlock)), None)
        return [block, self.encoder] if self.encoder and block is first else [block]

    def retrieval_modules(self) -> list[nn.Module]:
        """All that the transformer of the same options lacks."""
        modules: list[nn.Module] = [self.encoder] if self.encoder else []
        for block in self.layers:
            if isinstance(block, RetrievalBlock) and block.cross_attention:
                modules += [block.cross_attention_norm, block.cross_attention, block.cross_attention_output_norm]
        return modules

    def retrieval_outputs(self) -> list[nn.Module]:
        """The projections through which retrieval reaches the residual stream."""
        return [module.proj for module in self.retrieval_modules() if isinstance(module, ChunkedCrossAttention)]

    def inputs_from(self, extras: Mapping[str, Tensor], embedding: Embedding | None, keys: Keys) -> dict[str, Tensor]:
        """The neighbours are `[whole chunks, k, 2m, batch]` ids, negative at padding. None turns retrieval off."""
        if NEIGHBORS not in extras:
            return {}
        ids = extras[NEIGHBORS].permute(2, 0, 1, 3)
        keys = forked(keys, NEIGHBOR_WORDS)
        vectors = {"neighbors": embedding.dropout(embedding.words(ids.clamp(min=0)), keys)} if embedding else {}
        return {"neighbor_mask": ids >= 0} | vectors

    def carried_length(self, extras: Mapping[str, Tensor]) -> int:
        return extras[NEIGHBORS].shape[:3].numel() if NEIGHBORS in extras else 0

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
        keys: Keys = None,
        gauge: Gauge | None = None,
    ) -> Tensor:
        """As the transformer's, with the word vectors `[2m, whole chunks, k, batch, hidden]` of the neighbours.

        `neighbor_mask` has the first four of those dimensions, and is whole on every rank and stage. Without both,
        retrieval is off. With a `cache`, they cover its chunks too.
        """
        x, kept_apart = self.input(hidden), documents if self.model.reset_attention_mask else None
        if neighbor_mask is None and neighbors is None:
            return self.run_layers(
                x, self.attention_mask(x, mask, kept_apart, cache, None, gauge), None, loss_weight, keys
            )[0]
        if neighbor_mask is None or (neighbors is None) == self.pre_process:
            raise UserError("retrieval needs `neighbor_mask` on every stage, and `neighbors` on the first alone")
        shape = own_part(neighbor_mask, sequence_group(self.config)).shape
        if neighbors is None:
            x, neighbors = x.tensor_split([len(x) - shape[:3].numel()])
            neighbors = neighbors.unflatten(0, shape[:3])
        attention_mask = self.attention_mask(x, mask, kept_apart, cache, None, gauge)
        retrieved = self._retrieved(x, neighbors.to(x.dtype), neighbor_mask, mask, documents, cache)
        x, retrieved = self.run_layers(x, attention_mask, retrieved, loss_weight, keys)
        return x if self.post_process else torch.cat([x, retrieved.states.flatten(0, 2)])

    def _retrieved(
        self,
        x: Tensor,
        states: Tensor,
        padding_mask: Tensor,
        mask: Tensor | None,
        documents: Tensor | None,
        cache: KeyValueCache | None,
    ) -> Retrieved:
        m, batch, first = self.model.chunk_size, x.shape[1], cache.length if cache else 0
        length = first + len(x) * self.sequence_parts
        chunks = length // m
        check_mask(padding_mask, (2 * m, chunks, *states.shape[2:3], batch))
        if states.shape != (2 * m // self.sequence_parts, *padding_mask.shape[1:], x.shape[2]):
            raise UserError(f"neighbours of {list(states.shape)} do not fit their mask of {list(padding_mask.shape)}")
        padding_mask = padding_mask.bool()
        check_mask(documents, (length, batch))
        if documents is None:
            documents = x.new_zeros(length, batch, dtype=torch.int)

        # A set belongs to the document of its chunk's last token, and only tokens of that document read it.
        owners = documents[m - 1 : chunks * m : m]
        has_text = padding_mask.any(0).any(1)
        sets = torch.arange(first + 1, length + 1, device=x.device) // m  # from 1; 0 is for positions that have none
        reads = F.pad(has_text, (0, 0, 1, 0))[sets] & (F.pad(owners, (0, 0, 1, 0))[sets] == documents[first:])
        visible = torch.ones_like(documents, dtype=torch.bool) if mask is None else mask.bool()
        visible = visible[: chunks * m].unflatten(0, (chunks, m)).transpose(0, 1)
        if self.model.reset_attention_mask:
            visible = visible & (documents[: chunks * m].unflatten(0, (chunks, m)).transpose(0, 1) == owners)
        reads = own_part(reads, sequence_group(self.config))[..., None]
        return Retrieved(states, padding_mask, visible, first, reads, cache, self.encoder)
