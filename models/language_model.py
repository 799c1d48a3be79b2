"""One pipeline stage of the whole model: the embedding, the decoder's layers, the output layer and the loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

import torch
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.data.batch import IGNORED, Batch
from shardwright.errors import UserError
from shardwright.models.context import AttachLoss, ForwardContext
from shardwright.models.decoder import get_decoder_model, stage_of
from shardwright.models.embedding import build_embedding
from shardwright.models.mtp import MTP_LABELS, MTP_LOSS, MtpLayer, tokens_and_labels_ahead
from shardwright.models.output import OutputLayer, Prediction
from shardwright.models.scope import KeyValueCache
from shardwright.models.statistics import ActivationStatistics, StepStatistics
from shardwright.models.transformer import TransformerDecoder
from shardwright.parallel.groups import context_group, local_chunk, tensor_rank
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import placed_tensors, placement_of, redeclare
from shardwright.parallel.randomness import EMBEDDING, FIRST_MTP_LAYER, DropoutSeeds, fork_seeds
from shardwright.parallel.stage import Stage
from shardwright.parallel.tables import EmbeddingTable, build_table


def cross_entropy(prediction: Prediction, batch: Batch[Tensor]) -> Tensor:
    return prediction.cross_entropy()


@dataclass(frozen=True)
class PassOptions:
    """What a caller decides about the forward pass of one micro-batch."""

    result: Callable[[Prediction, Batch[Tensor]], Tensor] = cross_entropy
    """Computes what the last stage returns. In training, that is the summed loss."""
    loss_scale: float = 1.0
    """The factor by which the caller will multiply the loss, for the range of fp16 or of exact sums."""
    labels_per_token: Tensor | float = 1.0
    """The share of the step's real tokens that have a label."""
    dropout_seeds: DropoutSeeds = None
    companions: Mapping[str, Prediction] = field(default_factory=dict)
    """What the recipe's frozen models have predicted for this micro-batch."""
    statistics: StepStatistics | None = None
    activations: ActivationStatistics | None = None


class LanguageModel(Stage):
    """A stage of the model. The first has the embedding, and the last has the output layer and the MTP layers.

    `end_id` is the token that ends a document. `stages` has the layers of every stage, which are by default split
    evenly.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        model: ModelConfig,
        vp_stage: int = 0,
        end_id: int | None = None,
        stages: Sequence[range] | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(config, *stage_of(config, vp_stage))
        if model.vocab_size is None:
            raise UserError("a language model needs vocab_size")
        if model.position_embedding_type == "learned_absolute" and model.max_position_embeddings is None:
            raise UserError("learned positions need max_position_embeddings")
        self.model = model
        self.embedding_scale = model.embedding_scale
        if self.pre_process:
            self.embedding = build_embedding(config, model)

        self.decoder = get_decoder_model(
            config,
            pre_process=self.pre_process,
            post_process=self.post_process,
            vp_stage=vp_stage,
            layers=stages[self.index] if stages else None,
            **asdict(model),
        )
        self.spec = self.decoder.spec
        for parameter in self.decoder.positions.parameters():
            self.share_with_all_stages(parameter)
        needs_documents = model.reset_attention_mask or bool(self.spec.retrieval_layers)
        if needs_documents and end_id is None:
            raise UserError("a language model needs an end token if it tells documents apart")
        self.end_id = end_id if needs_documents else None

        word_table = self._word_table_of_both_ends()
        # It is kept in a list, because a submodule here would give its weight a second name.
        self._word_tables = [word_table] if word_table else []
        if word_table and self.pre_process != self.post_process:
            self.tie_across_stages(word_table.weight, "embedding.words.weight")
        if self.post_process:
            is_tied = model.share_embeddings_and_output_weights
            output_table = word_table if word_table and is_tied else self._new_table()
            self.output = OutputLayer(output_table, model.output_bias, z_loss, model.final_logit_softcapping)
            # If neither the embedding nor the output layer holds the table that MTP reads, this attribute does.
            self.mtp_words = None if self.pre_process or is_tied else word_table
        mtp_layers = self.spec.mtp_layers if self.post_process else ()
        self.mtp_layers = nn.ModuleList(MtpLayer(config, self.spec, layer) for layer in mtp_layers)

    def _new_table(self) -> EmbeddingTable:
        model = self.model
        assert model.vocab_size is not None
        multiple = model.make_vocab_size_divisible_by
        return build_table(self.config, model.embedding_split, model.vocab_size, model.hidden_size, multiple)

    def _word_table_of_both_ends(self) -> EmbeddingTable | None:
        """Return this stage's copy of the word embedding, if a tied output layer or MTP reads it on the last stage."""
        if not (self.model.share_embeddings_and_output_weights or self.model.mtp_num_layers):
            return None
        if self.pre_process:
            return self.embedding.words
        if not self.post_process:
            return None
        table = self._new_table()
        redeclare(table.weight.requires_grad_(not self.model.freeze_embedding), is_embedding=True)
        return table

    def forward(self, batch: Batch[Tensor], options: PassOptions = PassOptions()) -> Tensor:
        """Run one micro-batch. The last stage returns `options.result`, and the others return hidden states."""
        loss_weight: Tensor | float = 0.0
        if self.spec.has_auxiliary_loss:
            # A step's gradient is divided by its number of labels. With this weight, auxiliary losses become a mean.
            loss_weight = options.loss_scale * options.labels_per_token * batch.real_tokens
        x, context, memory = self._enter(batch.tokens, batch.documents, batch.extras, None, options, loss_weight)
        x, memory = self.decoder.run_layers(x, context, memory)
        output = self.decoder.stage_output(x, memory)
        if self.post_process:
            prediction = self.prediction(output, batch, options)
            output = options.result(prediction, batch)
            if tensor_rank(self.config) == 0:  # All tensor ranks have the same values.
                context.statistics.update(prediction.metrics)
            if self.mtp_layers and self.training:  # Like the auxiliary losses, it is no part of the logged loss.
                output = AttachLoss.apply(output, self._mtp_loss(prediction.hidden, batch, context, options.loss_scale))
        if options.statistics is not None:
            options.statistics.add(context.statistics)
        return output

    def hidden(
        self,
        tokens: Tensor,
        cache: KeyValueCache | None = None,
        *,
        extras: Mapping[str, Tensor] | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """Return the hidden states of those `[seq, batch]` tokens that `cache` does not have yet.

        `output` turns them into logits. `extras` and `documents` are as in a `Batch`.
        """
        x, context, memory = self._enter(tokens, documents, extras or {}, cache, PassOptions(), loss_weight=1.0)
        x, memory = self.decoder.run_layers(x, context, memory)
        return self.decoder.stage_output(x, memory)

    def prediction(self, hidden: Tensor, batch: Batch[Tensor], options: PassOptions) -> Prediction:
        """Wrap the last stage's final hidden states of a micro-batch."""
        group = context_group(self.config)
        labels = local_chunk(batch.labels, group)
        return Prediction(self.output, hidden, labels, group, options.loss_scale, options.companions, metrics={})

    def _enter(
        self,
        tokens: Tensor,
        packed_documents: Tensor | None,
        extras: Mapping[str, Tensor],
        cache: KeyValueCache | None,
        options: PassOptions,
        loss_weight: Tensor | float,
    ) -> tuple[Tensor, ForwardContext, object]:
        """Do all that comes before the first block. Return the residual stream, the context and the memory."""
        cached = cache.length if cache else 0
        new_tokens = tokens[cached:]
        embedding = self.embedding if self.pre_process else None
        x = self.received
        if embedding:
            x = embedding(new_tokens, cached, packed_documents, fork_seeds(options.dropout_seeds, EMBEDDING))

        documents = packed_documents
        if documents is None and self.end_id is not None:
            documents = document_numbers(tokens, self.end_id)
        are_kept_apart = packed_documents is not None or self.model.reset_attention_mask
        context = self.decoder.new_context(
            (len(new_tokens), tokens.shape[1]),
            tokens.device,
            documents=documents if are_kept_apart else None,
            routed=None if packed_documents is None else packed_documents >= 0,
            cache=cache,
            dropout_seeds=options.dropout_seeds,
            activations=options.activations,
            loss_weight=loss_weight,
        )
        x, memory = self.decoder.stage_input(x, context, extras, documents, embedding)
        return x, context, memory

    def _mtp_loss(self, hidden: Tensor, batch: Batch[Tensor], context: ForwardContext, loss_scale: float) -> Tensor:
        """Run the MTP layers one after another, and return their weighted loss, already times the loss scale."""
        group = context_group(self.config)
        (word_table,) = self._word_tables
        factor = loss_scale * self.model.mtp_loss_scaling_factor / len(self.mtp_layers)
        losses = []
        label_counts = []
        for depth, layer in enumerate(self.mtp_layers, 1):
            tokens, labels = tokens_and_labels_ahead(batch.tokens, batch.labels, context.documents, depth)
            embeddings = word_table(local_chunk(tokens, group)) * self.embedding_scale
            labels = local_chunk(labels, group)
            seeds = fork_seeds(context.dropout_seeds, FIRST_MTP_LAYER + 1 - depth)
            hidden = layer(hidden, embeddings, replace(context, dropout_seeds=seeds))
            losses.append(self.output.loss(hidden, labels, expected=factor))
            label_counts.append((labels != IGNORED).sum())
        loss_by_depth = torch.stack(losses)
        if tensor_rank(self.config) == 0:
            context.statistics[MTP_LOSS] = loss_by_depth.detach().sum(dtype=torch.float64)
            context.statistics[MTP_LABELS] = torch.stack(label_counts).sum(dtype=torch.float64)
        return factor * loss_by_depth.sum()

    def decoders(self) -> list[TransformerDecoder]:
        """Return the stage's decoder, followed by those of the MTP layers."""
        return [self.decoder, *(layer.decoder for layer in self.mtp_layers if isinstance(layer, MtpLayer))]

    def compiled_parts(self) -> list[nn.Module]:
        """Return the modules that are each compiled as one graph: every block, and the loss's arithmetic."""
        blocks: list[nn.Module] = [block for decoder in self.decoders() for block in decoder.blocks()]
        return [*blocks, self.output.entropy, self.output.distillation] if self.post_process else blocks

    def exchanged_length(self, batch: Batch[Tensor]) -> int:
        return len(batch.tokens) + self.decoder.memory_length(batch.extras)

    def segments(self) -> dict[nn.Module, list[Tensor]]:
        decoder = self.decoder
        modules: dict[nn.Module, list[nn.Module]] = {}
        modules[self] = [self.embedding, decoder.positions] if self.pre_process else [decoder.positions]
        for block in decoder.blocks():
            modules[block] = decoder.modules_run_by(block)
        if self.post_process:
            modules[decoder.final_norm] = [decoder.final_norm, self.output, *self._word_tables, self.mtp_layers]
        return {first: list(nn.ModuleList(readers).parameters()) for first, readers in modules.items()}


def document_numbers(tokens: Tensor, end_id: int) -> Tensor:
    """Number the documents of `[seq, batch]` tokens. An end token belongs to the document that it ends."""
    is_end = (tokens == end_id).int()
    return is_end.cumsum(0) - is_end


def meta_model(model: ModelConfig) -> LanguageModel:
    """Build the whole model on the meta device, where tensors have only shapes."""
    with torch.device("meta"):
        return LanguageModel(ModelParallelConfig(perform_initialization=False), model.plainly_computed(), end_id=0)


def tensor_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Return the shape of every tensor that a checkpoint of `model` holds, by name."""
    return {name: placement_of(tensor).shape for name, tensor in placed_tensors(meta_model(model))}
