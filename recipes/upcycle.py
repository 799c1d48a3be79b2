"""Upcycling: an MoE model that starts as the dense model of `init_from`, with each expert a copy of its MLP."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from shardwright.conf.model_schema import MOE_OPTIONS
from shardwright.conf.schema import Config
from shardwright.recipes.pretrain import Addition, Recipe
from shardwright.registry import RECIPES

if TYPE_CHECKING:
    from shardwright.parallel.placement import Piece
    from shardwright.recipes.weights import Weights


@RECIPES.register("upcycle")
class Upcycle(Recipe):
    needs_weights = True
    adds = Addition("an MoE model", MOE_OPTIONS, lambda model: model.moe_layers)

    def problems(self, config: Config) -> Iterator[str]:
        """Copies of one MLP compute what it does only if a token's weights sum to 1 and none is dropped."""
        if (model := config.model).num_moe_experts == 1:
            yield "recipe=upcycle needs an MoE config; add moe=mixtral"
            return
        if not model.moe_renormalize:
            yield "recipe=upcycle needs routing weights that sum to 1; use moe=mixtral or deepseek (moe_renormalize)"
        if model.moe_scaling_factor != 1:
            yield "recipe=upcycle needs routing weights that sum to 1; set model.moe_scaling_factor=1"
        if model.expert_width != model.ffn_hidden_size:
            yield "recipe=upcycle copies the dense MLP into each expert; set model.moe_ffn_hidden_size=null"
        if model.moe_capacity_factor is not None:
            yield "recipe=upcycle must start without dropping tokens; set model.moe_capacity_factor=null"
        if model.mlp != "dense":
            yield f"recipe=upcycle makes experts of model.mlp=dense, and not of {model.mlp}"

    def first_weights(self, weights: "Weights") -> None:
        moes = [moe for stage in weights.stages for each in stage.decoders() for moe in each.moe_layers().values()]
        shared, count = [moe.shared for moe in moes if moe.shared], weights.stages[0].decoder.model.num_moe_experts
        copies = [part for piece in weights.of(moe.experts for moe in moes) for part in _in_the_dense_mlp(piece, count)]
        weights.load(weights.apart_from(moes) + copies)
        weights.draw(weights.of([*(moe.router for moe in moes), *shared]))
        for piece in weights.of(mlp.fc2 for mlp in shared):
            piece.values.zero_()  # so that shared experts add nothing at first


def _in_the_dense_mlp(piece: "Piece", experts: int) -> Iterator["Piece"]:
    """Cut a piece of the experts' joined rows where an expert ends, and give each part its place in one MLP."""
    name, rows = piece.name.replace(".experts.", "."), piece.shape[0] // experts
    done = 0
    while done < len(piece.values):
        first = (piece.offsets[0] + done) % rows
        values = piece.values[done : done + rows - first]
        yield replace(
            piece, name=name, shape=(rows, *piece.shape[1:]), offsets=(first, *piece.offsets[1:]), values=values
        )
        done += len(values)
