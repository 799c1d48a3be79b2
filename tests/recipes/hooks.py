"""A plugin whose recipes transform the spec, bring a frozen model, and have a denominator and metrics of their own."""

from dataclasses import replace

import torch.nn.functional as F

from shardwright.data.batch import IGNORED
from shardwright.models.attention import SelfAttention
from shardwright.models.kinds import Gqa
from shardwright.parallel.layers import split_rows
from shardwright.recipes.finetune import Finetune
from shardwright.recipes.pretrain import Recipe
from shardwright.registry import RECIPES


def weights_of(labels):
    return (labels != IGNORED) * (0.25 + labels % 3)


@RECIPES.register("taught")
class Taught(Recipe):
    teacher: str = "teacher"
    metrics = ("kl",)

    def companions(self, config):
        return {"teacher": self.teacher}

    def denominator(self, batch):
        return weights_of(batch.labels).sum()

    def loss(self, prediction, batch):
        ours, theirs = (model.logits().log_softmax(-1) for model in (prediction, prediction.companions["teacher"]))
        kl = (F.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1) * weights_of(prediction.labels)).sum()
        prediction.log("kl", kl)
        return kl + prediction.cross_entropy()


@RECIPES.register("doubled")
class Doubled(Recipe):
    """Both the loss and its denominator are twice the usual ones."""

    def denominator(self, batch):
        return 2 * super().denominator(batch)

    def loss(self, prediction, batch):
        return 2 * prediction.cross_entropy()


@RECIPES.register("undeclared")
class Undeclared(Recipe):
    def loss(self, prediction, batch):
        prediction.log("kl", loss := prediction.cross_entropy())
        return loss


class ScaledAttention(SelfAttention):
    def __init__(self, config, model, number):
        super().__init__(config, model, number)
        self.adapter = split_rows(config, model.num_attention_heads, model.head_size, init=1, matrices=None)

    def forward(self, x, context):
        return self.output(self.mix(x, context) * self.adapter)


class Scaled(Gqa):
    def build(self, config, model, number):
        return ScaledAttention(config, model, number)


@RECIPES.register("adapt")
class Adapt(Recipe):
    """It gives one layer a new parameter and a window, and trains only that parameter."""

    layer: int = 1
    window: int | None = None

    def transform_spec(self, spec):
        layers = list(spec.layers)
        keys = replace(layers[self.layer].model, sliding_window=self.window)
        layers[self.layer] = replace(layers[self.layer], mixer=Scaled(), model=keys)
        return replace(spec, layers=tuple(layers))

    def first_weights(self, weights):
        weights.draw([piece for piece in weights.pieces if piece.name.endswith("adapter")])
        weights.load([piece for piece in weights.pieces if not piece.name.endswith("adapter")])

    def trainable(self, model):
        return [model.decoder.layers[self.layer].attention.adapter]


@RECIPES.register("shorten")
class Shorten(Recipe):
    def transform_spec(self, spec):
        return replace(spec, layers=spec.layers[:1])


@RECIPES.register("window")
class Window(Recipe):
    layer: int = 0
    weight: float = 1.0

    def transform_spec(self, spec):
        layers = list(spec.layers)
        layers[self.layer] = replace(layers[self.layer], model=replace(layers[self.layer].model, sliding_window=3))
        return replace(spec, layers=tuple(layers))

    def loss(self, prediction, batch):
        return self.weight * prediction.cross_entropy()


class Leaky(Gqa):
    keys = tuple(key for key in Gqa.keys if key != "reset_attention_mask")


@RECIPES.register("leaky")
class WithLeakyMixer(Recipe):
    def transform_spec(self, spec):
        return replace(spec, layers=(replace(spec.layers[0], mixer=Leaky()), *spec.layers[1:]))


@RECIPES.register("taught_chat")
class TaughtChat(Finetune):
    def companions(self, config):
        return {"teacher": "teacher"}
