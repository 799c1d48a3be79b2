"""A plugin with a new loss: a share of each label's probability is spread evenly over the vocabulary.

shardwright train +exp=tiny plugins=[label_smoothing] recipe=label_smoothing +recipe_options.smoothing=0.05
"""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.data.batch import IGNORED, Batch
from shardwright.models.output import Prediction
from shardwright.recipes.pretrain import Recipe
from shardwright.registry import RECIPES


@RECIPES.register("label_smoothing")
class LabelSmoothing(Recipe):
    smoothing: float = 0.1  # A field is an option.

    def problems(self, config: Config) -> Iterator[str]:
        if not 0 <= self.smoothing < 1:
            yield f"recipe_options.smoothing={self.smoothing} must be at least 0 and below 1"

    def loss(self, prediction: Prediction, batch: Batch[Tensor]) -> Tensor:
        logits, labels = prediction.logits().flatten(0, 1), prediction.labels.flatten()
        # A sum, and not a mean: the trainer divides by the counted labels of all ranks and micro-batches.
        return F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum", label_smoothing=self.smoothing)
