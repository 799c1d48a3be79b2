"""The frozen models that a recipe brings beside the trained one, such as a teacher.

A companion has the run's layout, and a pipeline of its own. In each step it first runs over all micro-batches, and its
last stage keeps their final hidden states. The recipe's loss turns those into logits as it needs them.
"""

from dataclasses import replace

from torch import Tensor, nn

from shardwright.conf.schema import Config
from shardwright.data.batch import Batch
from shardwright.models.language_model import LanguageModel, PassOptions
from shardwright.models.output import Prediction
from shardwright.parallel.pipeline import Pipeline
from shardwright.parallel.placement import Piece, cut, declaration_of
from shardwright.parallel.world import World
from shardwright.training.building import build_stages

_BY_TOKEN = ("embedding.words.weight", "output.weight", "output.bias")  # These tensors have a row for each token.


class CompanionStage(LanguageModel):
    """A stage whose output layer FSDP does not shard, because the trained model's loss reads it after this has run."""

    def segments(self) -> dict[nn.Module, list[Tensor]]:
        whole = set(self.output.parameters()) if self.post_process else set()
        return {
            first: [weight for weight in weights if weight not in whole]
            for first, weights in super().segments().items()
        }


class CompanionModel:
    """This rank's part of one companion. Fill its `pieces` before the first step."""

    def __init__(self, world: World, config: Config, end_id: int | None) -> None:
        """`config` is one of `Config.companion_configs()`."""
        self.config = config
        self.stages = build_stages(world, config, end_id, CompanionStage)
        for stage in self.stages:
            stage.requires_grad_(False)
        self.pipeline = Pipeline(world, self.stages)

    def pieces(self) -> list[Piece]:
        """Return this rank's share of the weights, as live views."""
        return [
            piece
            for name, part in self.pipeline.named_slices()
            for piece in cut(name, declaration_of(part.parameter), part.weight, part.elements(part.replica).start)
        ]

    def pieces_as_stored(self, stored_vocab_size: int) -> list[Piece]:
        """Return `pieces` as parts of the stored tensors, whose vocabulary may have more padding than the run keeps."""
        return [
            replace(piece, shape=(stored_vocab_size, *piece.shape[1:])) if piece.name in _BY_TOKEN else piece
            for piece in self.pieces()
        ]

    def predict(self, batch: Batch[Tensor]) -> list[Prediction]:
        """Return a prediction for each micro-batch on the last stage, and none on the others."""
        options = PassOptions(result=lambda prediction, _: prediction.hidden)
        outputs = self.pipeline.run(batch, [options] * len(batch.tokens))
        return [self.stages[-1].prediction(hidden, batch[number], options) for number, hidden in enumerate(outputs)]
