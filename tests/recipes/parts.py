"""A plugin, which tests/recipes/test_plugins.py copies into a user's folder."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import nn

from shardwright.convert.families.llama import LLAMA
from shardwright.data.batch import IGNORED
from shardwright.models.activations import ActivationKind
from shardwright.models.kinds import AttentionKind, MlpKind, NormKind
from shardwright.parallel.layers import ColumnLinear, RowLinear, replicated
from shardwright.recipes.pretrain import Recipe
from shardwright.registry import ACTIVATIONS, ATTENTIONS, FAMILIES, MLPS, NORMS, RECIPES

FAMILIES.add("alpaca", replace(LLAMA, name="alpaca"))


@ACTIVATIONS.register("mish")
class Mish(ActivationKind):
    def build(self, model):
        return F.mish


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@MLPS.register("narrow")
class Narrow(MlpKind):
    width: int = 8

    def flops(self, model):
        return 4 * model.hidden_size * self.width

    def build(self, config, model):
        return nn.Sequential(
            ColumnLinear(config, model.hidden_size, self.width, False),
            Apply(ACTIVATIONS.of(model).build(model)),
            RowLinear(config, self.width, model.hidden_size, False),
        )


class DynamicTanh(nn.Module):
    def __init__(self, config, size, new):
        super().__init__()
        self.slope, self.gain = new(config, 1, init=4), new(config, size, init=1)

    def forward(self, x):
        return self.gain * (self.slope * x).tanh()


@NORMS.register("dyt")
class Dyt(NormKind):
    def build(self, config, model, size, new):
        return DynamicTanh(config, size, new)


@RECIPES.register("only_mlps")
class OnlyMlps(Recipe):
    layers: list[int] = [0, 3]  # noqa: RUF012

    def trainable(self, model):
        modules = [model.output, *(model.decoder.layers[number].mlp for number in self.layers)]
        return [parameter for module in modules for parameter in module.parameters()]


@RECIPES.register("even_labels")
class EvenLabels(Recipe):
    def prepare(self, sample):
        labels = np.where(sample.labels % 2, IGNORED, sample.labels)
        return replace(sample, labels=labels, extras={"weights": np.full(len(labels), 3, np.float32)})

    def loss(self, prediction, batch):
        logits = prediction.logits().permute(0, 2, 1)
        losses = F.cross_entropy(logits, prediction.labels, ignore_index=IGNORED, reduction="none")
        return (losses * prediction.own(batch.extras["weights"])).sum()


class Bare(nn.Module):
    def __init__(self, config, hidden):
        super().__init__()
        self.scale = replicated(config, hidden, init=1)

    def forward(self, x, attention_mask):
        x = (x * self.scale).transpose(0, 1)[:, None]
        return F.scaled_dot_product_attention(x, x, value=x, is_causal=True)[:, 0].transpose(0, 1)


@ATTENTIONS.register("bare")
class BareKind(AttentionKind):
    def build(self, config, model, number):
        return Bare(config, model.hidden_size)

    def flops(self, model, keys):
        return 4 * model.hidden_size * keys
