"""A trainer in the state that its run starts from. A rank draws or reads only its share of the weights."""

from collections.abc import Iterable, Sequence

from torch import nn

from shardwright.conf.schema import Config
from shardwright.convert.find import is_foreign
from shardwright.convert.source import fill, read_tensors
from shardwright.models.init import Initializer, widening
from shardwright.models.language_model import LanguageModel
from shardwright.parallel.placement import Piece, placed_tensors, placement_of
from shardwright.parallel.world import on_all_ranks
from shardwright.stored.checkpoint import Checkpoint
from shardwright.training import state


class Weights:
    """What `Recipe.first_weights` fills: the `pieces` that this rank owns of its `stages`."""

    def __init__(
        self, config: Config, stages: Sequence[LanguageModel], pieces: list[Piece], origin: Checkpoint | None
    ) -> None:
        self.stages, self.pieces, self.origin = stages, pieces, origin
        self.draw = Initializer(config.model, config.seed, widening=widening(config)).fill

    def of(self, modules: Iterable[nn.Module]) -> list[Piece]:
        placements = {id(placement_of(tensor)) for module in modules for _, tensor in placed_tensors(module)}
        return [piece for piece in self.pieces if piece.declared and id(piece.declared.placement) in placements]

    def apart_from(self, modules: Iterable[nn.Module]) -> list[Piece]:
        theirs = set(map(id, self.of(modules)))
        return [piece for piece in self.pieces if id(piece) not in theirs]

    def load(self, pieces: list[Piece]) -> None:
        """From the tensors of their names in `init_from`. All ranks call this together."""
        assert self.origin
        if is_foreign(path := self.origin.path):
            on_all_ranks(lambda: fill(pieces, read_tensors(path)))
        else:
            state.load(path, {"weight": pieces})
