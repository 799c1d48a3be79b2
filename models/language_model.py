"""A pipeline stage of the whole model: embedding, decoder, output layer and loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.data.batch import IGNORED, Batch
from shardwright.errors import UserError
from shardwright.models.decoder import get_decoder_model, stage_of
from shardwright.models.embedding import Embedding
from shardwright.models.gauge import Gauge
from shardwright.models.mtp import MtpLayer, ahead
from shardwright.models.output import OutputLayer, Prediction
from shardwright.models.scope import KeyValueCache
from shardwright.models.transformer import WithLoss
from shardwright.parallel.groups import context_group, own_part, tensor_rank
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import placed_tensors, placement_of, redeclare
from shardwright.parallel.randomness import EMBEDDING, FIRST_MTP, Keys, forked
from shardwright.parallel.stage import Stage
from shardwright.parallel.tables import EmbeddingTable, build_table
from shardwright.registry import ARCHITECTURES

Loss = Callable[[Prediction, Batch[Tensor]], Tensor]


class LanguageModel(Stage):
    """`end_id` is the token that ends a document. Training minimises `loss`, which is by default the cross-entropy.

    `stages` has the layers of each stage, which are by default split evenly.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        model: ModelConfig,
        vp_stage: int = 0,
        end_id: int | None = None,
        loss: Loss | None = None,
        stages: Sequence[range] | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(config, *stage_of(config, vp_stage))
        first, last, tied = self.pre_process, self.post_process, model.share_embeddings_and_output_weights
        knows_documents = model.reset_attention_mask or ARCHITECTURES.of(model).decoder().needs_documents
        if model.vocab_size is None or (knows_documents and end_id is None):
            raise UserError("a language model needs vocab_size, and an end token if it tells documents apart")
        if model.position_embedding_type == "learned_absolute" and model.max_position_embeddings is None:
            raise UserError("learned positions need max_position_embeddings")
        self.end_id, self.loss = end_id if knows_documents else None, loss
        shape, multiple = (model.vocab_size, model.hidden_size), model.make_vocab_size_divisible_by
        self.word_scale = model.hidden_size**0.5 if model.scale_embedding else 1.0
        if first:
            self.embedding = Embedding(
                config,
                *shape,
                split=model.embedding_split,
                max_position_embeddings=model.max_position_embeddings,
                dropout=model.hidden_dropout,
                freeze=model.freeze_embedding,
                init_method_std=model.init_method_std,
                make_vocab_size_divisible_by=multiple,
                scale=self.word_scale,
            )
        layers = stages[self.index] if stages else None
        self.decoder = get_decoder_model(
            config, pre_process=first, post_process=last, vp_stage=vp_stage, layers=layers, **asdict(model)
        )
        for parameter in self.decoder.positions.parameters():
            self.share_with_all_stages(parameter)

        def copy_of_words() -> EmbeddingTable:
            table = build_table(config, model.embedding_split, *shape, multiple)
            redeclare(table.weight.requires_grad_(not model.freeze_embedding), is_embedding=True)
            return table

        ends_with_words = tied or model.mtp_num_layers > 0
        words = self.embedding.words if first else copy_of_words() if last and ends_with_words else None
        self._words = [words] if words and ends_with_words else []  # in a list, since a submodule may have its weight
        if last:
            table = words if words and tied else build_table(config, model.embedding_split, *shape, multiple)
            self.output = OutputLayer(table, model.output_bias, z_loss)
            self.mtp_words = None if first or tied else words
        self.mtp_layers = nn.ModuleList(MtpLayer(config, model) for _ in range(model.mtp_num_layers * last))
        self.mtp_totals = torch.zeros(2, dtype=torch.float64)  # this rank's share of its losses, and of their labels
        if self._words and first != last:
            self.tie_across_stages(self._words[0].weight, "embedding.words.weight")

    def decoders(self) -> list[Any]:
        """Its own, and then those of MTP."""
        return [self.decoder, *(layer.decoder for layer in self.mtp_layers)]

    def compiled_parts(self) -> list[nn.Module]:
        """Each block on its own, so that all layers share one graph, and the loss's arithmetic."""
        blocks = [block for decoder in self.decoders() for block in decoder.layers]
        return [*blocks, *([self.output.entropy] if self.post_process else [])]

    def exchanged_length(self, batch: Batch[Tensor]) -> int:
        return len(batch.tokens) + self.decoder.carried_length(batch.extras)

    def segments(self) -> dict[nn.Module, list[Tensor]]:
        decoder, first = self.decoder, [self.embedding] if self.pre_process else []
        modules: dict[nn.Module, list[nn.Module]] = {self: [*first, decoder.positions]}
        modules |= {block: decoder.modules_run_by(block) for block in decoder.layers}
        if self.post_process:
            modules[decoder.final_norm] = [decoder.final_norm, self.output, *self._words, self.mtp_layers]
        return {start: list(nn.ModuleList(each).parameters()) for start, each in modules.items()}

    def forward(
        self,
        batch: Batch[Tensor],
        scale: float = 1.0,
        counted_share: Tensor | float = 1.0,
        keys: Keys = None,
        read: Callable[[Prediction], Tensor] | None = None,
        gauge: Gauge | None = None,
    ) -> Tensor:
        """From a micro-batch to the summed loss, or to what `read` makes of it. Earlier stages give hidden states."""
        self.decoder.set_input_tensor(self.received)
        # The step's gradient is divided by its counted labels. So weighted, the balancing losses become a mean.
        weight = scale * counted_share * batch.real_tokens if self.decoder.model.moe_layers else 0.0
        inputs: dict[str, Any] = {"extras": batch.extras, "documents": batch.documents, "keys": keys, "gauge": gauge}
        hidden = self.hidden(batch.tokens, loss_weight=weight, **inputs)
        if not self.post_process:
            return hidden
        group = context_group(self.config)
        prediction = Prediction(self.output, hidden, own_part(batch.labels, group), group, scale)
        if read:
            return read(prediction)
        loss = self.loss(prediction, batch) if self.loss and self.training else prediction.cross_entropy()
        if self.mtp_layers and self.training:  # like the balancing losses, it is no part of the loss that is logged
            loss = WithLoss.apply(loss, self._mtp_loss(hidden, batch, scale, weight, keys))
        return loss

    def _mtp_loss(
        self, hidden: Tensor, batch: Batch[Tensor], scale: float, loss_weight: Tensor | float, keys: Keys
    ) -> Tensor:
        group, inputs, losses = context_group(self.config), self._document_inputs(batch.tokens, batch.documents), []
        factor = scale * self.decoder.model.mtp_loss_scaling_factor / len(self.mtp_layers)
        for depth, layer in enumerate(self.mtp_layers, 1):
            tokens, labels = ahead(batch.tokens, batch.labels, inputs.get("documents"), depth)
            words, labels = self._words[0](own_part(tokens, group)) * self.word_scale, own_part(labels, group)
            hidden = layer(hidden, words, loss_weight=loss_weight, keys=forked(keys, FIRST_MTP + 1 - depth), **inputs)
            losses.append(self.output.loss(hidden, labels, expected=factor))
            if tensor_rank(self.config) == 0:
                self.mtp_totals += torch.stack([losses[-1].detach().double(), (labels != IGNORED).sum()])
        return factor * torch.stack(losses).sum()

    def hidden(
        self,
        tokens: Tensor,
        cache: KeyValueCache | None = None,
        *,
        extras: Mapping[str, Tensor] | None = None,
        documents: Tensor | None = None,
        loss_weight: Tensor | float = 1.0,
        keys: Keys = None,
        gauge: Gauge | None = None,
    ) -> Tensor:
        """This stage's states of those `tokens` that `cache` does not have. `output` turns the last into logits.

        `extras` and `documents` are those of a `Batch`.
        """
        first, embedding = cache.length if cache else 0, self.embedding if self.pre_process else None
        x = embedding(tokens[first:], first, documents, forked(keys, EMBEDDING)) if embedding else None
        inputs = self.decoder.inputs_from(extras or {}, embedding, keys) | self._document_inputs(tokens, documents)
        return self.decoder(x, cache=cache, loss_weight=loss_weight, keys=keys, gauge=gauge, **inputs)

    def _document_inputs(self, tokens: Tensor, documents: Tensor | None) -> dict[str, Tensor]:
        if documents is not None:
            return {"documents": documents, "routed": documents >= 0}
        if self.end_id is None:
            return {}
        ends = (tokens == self.end_id).int()
        return {"documents": ends.cumsum(0) - ends}  # an end token belongs to the document that it ends


def without_memory(model: ModelConfig) -> LanguageModel:
    """The whole model, with tensors that have only shapes."""
    with torch.device("meta"):
        return LanguageModel(ModelParallelConfig(perform_initialization=False), model.plainly_computed(), end_id=0)


def tensor_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Of all that a checkpoint of `model` holds, by name."""
    return {name: placement_of(tensor).shape for name, tensor in placed_tensors(without_memory(model))}
