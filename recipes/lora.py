"""LoRA (arXiv:2106.09685): the model of `init_from` stays frozen, and low-rank adapters of its matrices are trained."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from shardwright.conf.parse import Count, Positive
from shardwright.conf.schema import Config, as_list
from shardwright.models.spec import LayerSpec, ModelSpec, model_spec
from shardwright.parallel.adapters import Adapters, Role, is_adapter
from shardwright.recipes.text_or_chat import TextOrChat
from shardwright.registry import RECIPES

if TYPE_CHECKING:
    from torch import nn

    from shardwright.models.language_model import LanguageModel
    from shardwright.recipes.weights import Weights

# These map the names of a layer's matrices to their roles. In MLA and linear attention, `attention.qkv` stands for all
# column-parallel projections into the heads.
_MIXER: Mapping[str, Role] = {"attention.qkv": "column", "attention.proj": "row"}
_DENSE_MLP: Mapping[str, Role] = {"mlp.fc1": "column", "mlp.fc2": "row"}
_ROUTED_EXPERTS: Mapping[str, Role] = {"mlp.experts.fc1": "expert column", "mlp.experts.fc2": "expert row"}
_SHARED_EXPERTS: Mapping[str, Role] = {"mlp.shared.fc1": "column", "mlp.shared.fc2": "row"}


@RECIPES.register("lora")
class Lora(TextOrChat):
    """The recipe that trains adapters. The run loads their base at every start, and never saves it."""

    needs_weights = True

    rank: Count = 16
    """The rank of an adapter. Each expert has its own."""
    alpha: Positive = 32.0
    """An adapter's output is multiplied by this over the rank."""
    targets: str | list[str] = "*"
    """One or more globs for the matrices that get an adapter. A glob matches the end of a name such as
    `decoder.layers.3.attention.qkv`, after a dot. See docs/lora.md."""

    def problems(self, config: Config) -> Iterator[str]:
        yield from super().problems(config)
        layers = model_spec(config.model).layers
        for pattern in as_list(self.targets):
            if not any(_matches(pattern, layer, name) for layer in layers for name in _all_roles(layer)):
                names = dict.fromkeys(name for layer in layers for name in _all_roles(layer))
                yield (
                    f"{pattern} in recipe_options.targets matches no matrix; their names are decoder.layers.N. with N "
                    f"from 0 to {len(layers) - 1}, followed by {', '.join(names)}"
                )
        if not self.targets:
            yield "recipe_options.targets is empty, so there is nothing to train; leave it out to adapt every matrix"
        if config.model.qk_clip:
            yield "model.qk_clip would change the weights that recipe=lora freezes; set it to null"

    def transform_spec(self, spec: ModelSpec) -> ModelSpec:
        layers = [
            replace(
                layer,
                mixer_adapters=self._adapters(layer, _MIXER),
                feed_forward_adapters=self._adapters(layer, _feed_forward_roles(layer)),
            )
            for layer in spec.layers
        ]
        return replace(spec, layers=tuple(layers))

    def _adapters(self, layer: LayerSpec, roles: Mapping[str, Role]) -> Adapters | None:
        patterns = as_list(self.targets)
        chosen = [role for name, role in roles.items() if any(_matches(pattern, layer, name) for pattern in patterns)]
        return Adapters(self.rank, self.alpha / self.rank, tuple(chosen)) if chosen else None

    def trainable(self, model: "LanguageModel") -> list["nn.Parameter"]:
        return [parameter for name, parameter in model.named_parameters() if is_adapter(name)]

    def first_weights(self, weights: "Weights") -> None:
        weights.draw(weights.pieces)  # They are only the adapters, since that is what a checkpoint holds.


def _feed_forward_roles(layer: LayerSpec) -> Mapping[str, Role]:
    if not layer.feed_forward.is_moe:
        return _DENSE_MLP
    return {**_ROUTED_EXPERTS, **_SHARED_EXPERTS} if layer.model.moe_shared_experts else _ROUTED_EXPERTS


def _all_roles(layer: LayerSpec) -> Mapping[str, Role]:
    return {**_MIXER, **_feed_forward_roles(layer)}


def _matches(pattern: str, layer: LayerSpec, name: str) -> bool:
    return fnmatchcase(f".decoder.layers.{layer.number}.{name}", f"*.{pattern}")
