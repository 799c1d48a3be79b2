"""Upcycling: an MoE model starts as the dense model of `init_from`, with each expert a copy of its MLP."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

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
    adds = Addition(result="an MoE model", options=MOE_OPTIONS, is_in=lambda model: model.has_experts)

    def problems(self, config: Config) -> Iterator[str]:
        """Copies of one MLP compute what it does only if a token's weights sum to 1, and no token is dropped."""
        model = config.model
        if not model.has_experts:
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
        blocks = [block for stage in weights.stages for decoder in stage.decoders() for block in decoder.blocks()]
        moes: list[Any] = [block.mlp for block in blocks if block.spec.feed_forward.is_moe]
        shared_experts = [moe.shared for moe in moes if moe.shared]
        experts = weights.stages[0].model.num_moe_experts

        expert_pieces = weights.of(moe.experts for moe in moes)
        copies = [copy for piece in expert_pieces for copy in _as_pieces_of_the_dense_mlp(piece, experts)]
        weights.load(weights.apart_from(moes) + copies)
        shared_gates = [moe.shared_gate for moe in moes if moe.shared_gate]
        weights.draw(weights.of([*(moe.router for moe in moes), *shared_experts, *shared_gates]))
        for piece in weights.of(mlp.fc2 for mlp in shared_experts):
            piece.values.zero_()  # The shared experts then add nothing at first.


def _as_pieces_of_the_dense_mlp(piece: "Piece", experts: int) -> Iterator["Piece"]:
    """Cut a piece of the experts' rows where an expert ends, and give each part its place in the dense MLP."""
    name = piece.name.replace(".experts.", ".")
    rows_per_expert = piece.shape[0] // experts
    shape = rows_per_expert, *piece.shape[1:]
    done = 0
    while done < len(piece.values):
        first_row = (piece.offsets[0] + done) % rows_per_expert
        values = piece.values[done : done + rows_per_expert - first_row]
        yield replace(piece, name=name, shape=shape, offsets=(first_row, *piece.offsets[1:]), values=values)
        done += len(values)
