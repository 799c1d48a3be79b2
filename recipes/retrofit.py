"""Retrofitting: retrieval is added to the model of `init_from`, whose own weights stay frozen."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardwright.conf.model_schema import RETRO_OPTIONS
from shardwright.conf.schema import Config
from shardwright.models.spec import model_spec
from shardwright.recipes.pretrain import Addition, Recipe
from shardwright.registry import ARCHITECTURES, RECIPES

if TYPE_CHECKING:
    from shardwright.recipes.weights import Weights


@RECIPES.register("retrofit")
class Retrofit(Recipe):
    needs_weights = True
    adds = Addition(
        result="a retrieval model",
        options=("arch", *RETRO_OPTIONS),
        is_in=lambda model: bool(ARCHITECTURES.of(model).retrieval_layers(model)),
        implied={"arch": "retro"},
    )

    def problems(self, config: Config) -> Iterator[str]:
        if not model_spec(config.model).retrieval_layers:
            yield "recipe=retrofit adds retrieval to a trained model; give it as init_from"
        if config.model.transformer_block_type == "post_ln":
            yield "recipe=retrofit cannot start from a post_ln model: each new sublayer's norm would change it"

    def first_weights(self, weights: "Weights") -> None:
        decoders: list[Any] = [stage.decoder for stage in weights.stages]
        new_modules = [module for decoder in decoders for module in decoder.retrieval_modules()]
        weights.load(weights.apart_from(new_modules))
        weights.draw(weights.of(new_modules))
        # With zero output projections, the model starts as its base, also with retrieval on.
        for piece in weights.of(module for decoder in decoders for module in decoder.retrieval_outputs()):
            piece.values.zero_()

    def trainable(self, model: Any) -> list[Any]:
        return [parameter for module in model.decoder.retrieval_modules() for parameter in module.parameters()]
