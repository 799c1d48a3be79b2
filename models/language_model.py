"""A pipeline stage of the whole model: embedding, decoder, output layer and loss."""

from dataclasses import asdict

from torch import Tensor

from shardwright.conf.schema import ModelConfig
from shardwright.models.decoder import get_decoder_model, stage_of
from shardwright.models.embedding import Embedding, build_vocab_table
from shardwright.models.loss import ChunkCrossEntropy, output_loss
from shardwright.parallel.layers import VocabTable, enter_split_region, tensor_group
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.pipeline import Stage


class LanguageModel(Stage):
    def __init__(self, config: ModelParallelConfig, model: ModelConfig, vp_stage: int = 0) -> None:
        super().__init__(config, *stage_of(config, vp_stage))
        first, last, tied = self.pre_process, self.post_process, model.share_embeddings_and_output_weights
        if first:
            self.embedding = Embedding(config, model)
        self.decoder = get_decoder_model(
            config, pre_process=first, post_process=last, vp_stage=vp_stage, **asdict(model)
        )
        if last:
            self.output = None if tied and first else build_vocab_table(config, model)
            self.entropy = ChunkCrossEntropy(self.table.first_token, self.table.real_rows, tensor_group(config))
        if tied and first != last:
            self.tie_across_stages(self.table.weight, "embedding.words.weight")

    @property
    def table(self) -> VocabTable:
        """The vocabulary table that this stage ends with, or else the one it starts with."""
        return self.output if self.post_process and self.output is not None else self.embedding.words

    def compile_blocks(self) -> None:
        """Compile each block on its own, so that all layers share one graph, and the loss's arithmetic."""
        for block in self.decoder.layers:
            block.compile(dynamic=False)
        if self.post_process:
            self.entropy.compile(dynamic=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """From `[seq, batch]` ids to the summed loss, or to `[seq, batch, hidden]` before the last stage."""
        self.decoder.set_input_tensor(self.received)
        hidden = self.decoder(self.embedding(tokens) if self.pre_process else None)
        if not self.post_process:
            return hidden
        return output_loss(enter_split_region(self.config, hidden), self.table.weight, labels, self.entropy)
