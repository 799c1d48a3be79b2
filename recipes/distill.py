"""Distillation: a student learns the next-token distribution of a frozen teacher."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from shardwright.conf.parse import Positive, Share
from shardwright.conf.schema import Config
from shardwright.convert.extras import chat_templates
from shardwright.convert.find import checkpoint_extras, find_weights
from shardwright.data.batch import Batch
from shardwright.data.tokenizer import Tokenizer
from shardwright.recipes.text_or_chat import TextOrChat
from shardwright.registry import RECIPES
from shardwright.stored.extras import Extras

if TYPE_CHECKING:
    from torch import Tensor

    from shardwright.models.output import Prediction

TEACHER = "teacher"  # This is the companion's name.


class Distilling(TextOrChat):
    """The loss of the recipes that learn from a teacher."""

    metrics = ("cross_entropy", "kl")

    temperature: Positive = 1.0
    """Both models' logits are divided by this before the KL divergence compares them."""
    kl_weight: Share = 0.9
    """With this as w, the loss is (1 - w) × the cross-entropy + w × temperature² × the KL divergence."""

    def problems(self, config: Config) -> Iterator[str]:
        yield from super().problems(config)
        if not self.kl_weight and self.temperature != 1:
            yield "recipe_options.temperature has no effect on the weights with recipe_options.kl_weight=0"

    def loss(self, prediction: "Prediction", batch: Batch["Tensor"]) -> "Tensor":
        losses = prediction.distillation(prediction.companions[TEACHER], self.temperature, self.kl_weight)
        prediction.log("cross_entropy", losses.cross_entropy)
        prediction.log("kl", losses.kl)
        return losses.loss


@RECIPES.register("distill")
class Distill(Distilling):
    """The recipe that trains a student, from `init_from` or from random weights, on a teacher's predictions."""

    teacher: str
    """The teacher, as anything that `init_from` takes. It may have any shape, and must have the student's tokenizer."""

    def companions(self, config: Config) -> Mapping[str, str | None]:
        return {TEACHER: self.teacher}

    def extras(self, inherited: Extras, config: Config, tokenizer: Tokenizer | None) -> Extras:
        """For conversations, give a student without a chat template the teacher's, with its special tokens."""
        if self.conversations and config.companions and not chat_templates(inherited):
            teacher = checkpoint_extras(find_weights(config.companions[0].path))
            inherited = replace(
                inherited, templates=teacher.templates, tokenizer=inherited.tokenizer | teacher.tokenizer
            )
        return super().extras(inherited, config, tokenizer)
