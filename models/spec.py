"""The description of a model, layer by layer. Nothing here imports torch.

A config describes a model with flat keys. This is the one place that works out from them what each layer is. The
builder, the FLOP count, the pipeline's stage cuts, the planner and the converters all read the result.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import shardwright.models.builtin  # noqa: F401
from shardwright.conf.model_keys import SpecTransform
from shardwright.conf.model_schema import ModelConfig
from shardwright.errors import UserError
from shardwright.models.architecture import Architecture
from shardwright.models.ffn.kinds import MixtureOfExperts
from shardwright.models.kinds import MixerKind, MlpKind
from shardwright.models.pattern import layer_keys, one_period
from shardwright.parallel.adapters import Adapters
from shardwright.registry import ARCHITECTURES, ATTENTIONS, MLPS, RECIPES

# What a layer's cross-attention reads: states that the caller passes, RETRO's encoded neighbours, or in RETRO's
# encoder the chunk of text for which a neighbour was retrieved.
CrossAttentionSource = Literal["context", "neighbors", "chunk"]


class NormPlacement(NamedTuple):
    """Where a block has its norms."""

    before_sublayer: bool = False
    after_residual_add: bool = False
    on_attention_output: bool = False
    on_feed_forward_output: bool = False
    is_parallel: bool = False
    """Whether all sublayers read the block's input, and not the output of the sublayer before."""


NORM_PLACEMENTS = {
    "pre_ln": NormPlacement(before_sublayer=True),
    "post_ln": NormPlacement(after_residual_add=True),
    "normformer": NormPlacement(before_sublayer=True, on_attention_output=True),  # Its MLP has one more inside.
    "parallel": NormPlacement(before_sublayer=True, is_parallel=True),
    "reordered_norm": NormPlacement(on_attention_output=True, on_feed_forward_output=True),
    "sandwich_norm": NormPlacement(before_sublayer=True, on_attention_output=True, on_feed_forward_output=True),
}


@dataclass(frozen=True)
class LayerSpec:
    """One layer of a model."""

    number: int
    """The layer's number from 0, which is part of its tensors' names."""
    model: ModelConfig
    """The flat keys as they are in this layer. Its parts are built from them."""
    mixer: MixerKind
    feed_forward: MlpKind
    cross_attention: CrossAttentionSource | None = None
    mtp_depth: int = 0
    """In a layer of multi-token prediction (MTP), the number of tokens that it looks further ahead."""
    mixer_adapters: Adapters | None = None
    feed_forward_adapters: Adapters | None = None

    @property
    def norms(self) -> NormPlacement:
        return NORM_PLACEMENTS[self.model.transformer_block_type]

    @property
    def mixer_name(self) -> str:
        """The name of the mixer in messages. One that a transform has put here need not be registered."""
        kind = type(self.mixer)
        return next((name for name, registered in ATTENTIONS.items() if registered is kind), kind.__name__)

    @property
    def logged_number(self) -> int:
        """The layer's number in metrics and in other formats, which count the MTP layers on after the model's."""
        return self.number + self.mtp_depth

    def mixes_like(self, other: "LayerSpec") -> bool:
        """Tell whether both layers have the same mixer and keys, and can therefore share an attention mask."""
        return self.mixer == other.mixer and self.model == other.model


@dataclass(frozen=True)
class ModelSpec:
    """A whole model. `model` has the keys for what lies outside the layers, such as the embedding."""

    model: ModelConfig
    architecture: Architecture
    layers: tuple[LayerSpec, ...]
    encoder_layers: tuple[LayerSpec, ...] = ()
    """The layers of RETRO's encoder, which runs inside the first retrieval layer."""

    @property
    def mtp_layers(self) -> tuple[LayerSpec, ...]:
        """The layers of multi-token prediction. Each is like the model's last layer, and has its number."""
        return tuple(replace(self.layers[-1], mtp_depth=depth) for depth in range(1, self.model.mtp_num_layers + 1))

    @property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        return self.layers + self.encoder_layers + self.mtp_layers

    @property
    def moe_layers(self) -> list[int]:
        """The numbers of the layers that have a mixture of experts."""
        return [layer.number for layer in self.layers if layer.feed_forward.is_moe]

    @property
    def retrieval_layers(self) -> list[int]:
        """The numbers of the layers that attend to retrieved text."""
        return [layer.number for layer in self.layers if layer.cross_attention == "neighbors"]

    @property
    def has_dense_mlp(self) -> bool:
        return any(not layer.feed_forward.is_moe for layer in self.all_layers)

    @property
    def has_adapters(self) -> bool:
        """Whether the model has LoRA's adapters, and is otherwise frozen."""
        return any(layer.mixer_adapters or layer.feed_forward_adapters for layer in self.layers)

    @property
    def has_dropout(self) -> bool:
        return any(
            keys.hidden_dropout or keys.attention_dropout or keys.ffn_dropout or keys.moe_dropout
            for keys in (self.model, *(layer.model for layer in self.all_layers))
        )

    @property
    def has_auxiliary_loss(self) -> bool:
        return any(layer.feed_forward.is_moe and layer.model.has_balancing_loss for layer in self.layers)

    def first_mixing_like(self, layer: LayerSpec) -> LayerSpec:
        """Return the first layer that has the mixer and the keys of `layer`."""
        return next(other for other in self.layers if other.mixes_like(layer))

    def distinct_mixers(self) -> list[LayerSpec]:
        """Return the first layer for each combination of a mixer and keys."""
        return [layer for layer in self.layers if self.first_mixing_like(layer) is layer]


def model_spec(model: ModelConfig) -> ModelSpec:
    """Describe the model that the flat keys stand for, as the recipes that trained it have transformed it."""
    architecture = ARCHITECTURES.of(model)
    retrieval_layers = architecture.retrieval_layers(model)
    spec = ModelSpec(
        model,
        architecture,
        layers=_decoder_layers(model, retrieval_layers),
        encoder_layers=_encoder_layers(model) if retrieval_layers else (),
    )
    for transform in model.transforms or ():
        spec = _transformed(spec, transform)
    return spec


def _transformed(spec: ModelSpec, transform: SpecTransform) -> ModelSpec:
    recipe = f"recipe={transform.recipe}"
    result: ModelSpec = RECIPES.build(transform.recipe, transform.options or {}).transform_spec(spec)
    if result.model != spec.model or [layer.number for layer in result.layers] != list(range(len(spec.layers))):
        raise UserError(f"{recipe} may change what each layer is, but not `spec.model` or the layers' numbers")
    for old, new in zip(spec.layers, result.layers, strict=True):
        if new.model.attention != old.model.attention and new.mixer == old.mixer:
            raise UserError(f"{recipe} sets the key `attention` of layer {new.number}, and must set its `mixer` too")
    return result


def _decoder_layers(model: ModelConfig, retrieval_layers: list[int]) -> tuple[LayerSpec, ...]:
    entries = one_period(model)
    distinct_entries = [entry for number, entry in enumerate(entries) if entries.index(entry) == number]
    keys_by_entry = [layer_keys(model, entry) for entry in distinct_entries]
    mixers = [ATTENTIONS.of(keys) for keys in keys_by_entry]
    dense_mlp = MLPS.of(model)
    first_moe_layer = model.moe_frequency - 1 if model.moe_dense_layers is None else model.moe_dense_layers
    moe_layers = range(first_moe_layer, model.num_layers, model.moe_frequency) if model.has_experts else ()

    layers = []
    for number, layer_type in enumerate(model.layer_types):
        kind = distinct_entries.index(entries[number % len(entries)])
        cross_attention: CrossAttentionSource | None = None
        if number in retrieval_layers:
            cross_attention = "neighbors"
        elif layer_type == "decoder":
            cross_attention = "context"
        feed_forward = MixtureOfExperts() if number in moe_layers else dense_mlp
        layers.append(LayerSpec(number, keys_by_entry[kind], mixers[kind], feed_forward, cross_attention))
    return tuple(layers)


def _encoder_layers(model: ModelConfig) -> tuple[LayerSpec, ...]:
    """Describe RETRO's encoder, which has dense MLPs whatever the decoder has."""
    attending_to_text = model.enc_cross_attention or [0]
    return tuple(
        LayerSpec(number, model, ATTENTIONS.of(model), MLPS.of(model), "chunk" if number in attending_to_text else None)
        for number in range(model.enc_num_layers)
    )
