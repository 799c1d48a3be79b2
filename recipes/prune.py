"""Pruning: a smaller model starts as the most important parts of `init_from`, and is then distilled from it."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from shardwright.conf.parse import Count
from shardwright.conf.schema import Config
from shardwright.prune.shapes import SHAPE_KEYS, shape_problems
from shardwright.recipes.distill import TEACHER, Distilling
from shardwright.registry import RECIPES

if TYPE_CHECKING:
    from shardwright.recipes.weights import Weights


@RECIPES.register("prune")
class Prune(Distilling):
    """The recipe of Minitron (arXiv:2407.14679). The keys that the user sets in `model` give the smaller shape."""

    needs_weights = True
    reshapes = SHAPE_KEYS

    calibration_samples: Count = 64
    """What to keep is measured on so many of the run's first samples."""

    def companions(self, config: Config) -> Mapping[str, str | None]:
        return {TEACHER: config.init_from}

    def problems(self, config: Config) -> Iterator[str]:
        yield from super().problems(config)
        if config.companions:
            yield from shape_problems(config.companions[0].model, config.model)
        else:
            yield "recipe=prune makes a smaller model of a trained one; give that as init_from"

    def first_weights(self, weights: "Weights") -> None:
        from shardwright.prune.fill import fill_pruned  # This imports torch.

        samples = self.training_samples(weights.start.blend)
        vocab_size = weights.start.dataset.tokenizer.vocab_size
        first_samples = (self.prepare(samples.sample(index, vocab_size)) for index in range(self.calibration_samples))
        fill_pruned(weights.world, weights.start, weights.pieces, first_samples)
