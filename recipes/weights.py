"""What a recipe fills a run's initial weights with. A rank draws or reads only its own share of them."""

from collections.abc import Iterable, Sequence

from torch import nn

from shardwright.convert.find import is_foreign
from shardwright.convert.new_tokens import with_new_tokens
from shardwright.convert.source import fill, read_tensors
from shardwright.models.init import Initializer, width_multiplier
from shardwright.models.language_model import LanguageModel
from shardwright.parallel.placement import Piece, placed_tensors, placement_of
from shardwright.parallel.world import World
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import open_checkpoint
from shardwright.training import state
from shardwright.training.start import Start


class Weights:
    """The `pieces` that this rank owns of its `stages`, for `Recipe.first_weights`. `origin` is from `init_from`."""

    def __init__(self, world: World, start: Start, stages: Sequence[LanguageModel], pieces: list[Piece]) -> None:
        config = start.config
        self.world = world
        self.start = start
        self.stages = stages
        self.pieces = pieces
        self.origin = start.checkpoint
        self._initializer = Initializer(config.model, config.seed, width_multiplier=width_multiplier(config))

    def of(self, modules: Iterable[nn.Module]) -> list[Piece]:
        """Select the pieces that belong to `modules`."""
        placements = {id(placement_of(tensor)) for module in modules for _, tensor in placed_tensors(module)}
        return [piece for piece in self.pieces if piece.declared and id(piece.declared.placement) in placements]

    def apart_from(self, modules: Iterable[nn.Module]) -> list[Piece]:
        """Select the pieces that do not belong to `modules`."""
        excluded = {id(piece) for piece in self.of(modules)}
        return [piece for piece in self.pieces if id(piece) not in excluded]

    def draw(self, pieces: Iterable[Piece]) -> None:
        """Fill `pieces` with the random or constant values that their parameters declare."""
        self._initializer.fill(pieces)

    def load(self, pieces: list[Piece]) -> None:
        """Fill `pieces` from the tensors of the same names in `init_from`. All ranks call this together."""
        assert self.origin
        path = self.origin.path
        new_ids = self.start.new_ids
        if new_ids:
            model = self.start.config.model
            self.world.on_all_ranks(lambda: fill(pieces, with_new_tokens(read_tensors(path), model, new_ids)))
        else:
            load_weights(self.world, pieces, path)


def load_weights(world: World, pieces: list[Piece], path: AnyPath) -> None:
    """Fill `pieces` from a checkpoint of ours, of Megatron-LM or of Hugging Face. All ranks call this together."""
    if is_foreign(path) or open_checkpoint(path).config.base:  # LoRA's adapters are merged as they are read.
        world.on_all_ranks(lambda: fill(pieces, read_tensors(path)))
    else:
        advice = "Copy it again. If your recipe adds that tensor to the model, draw it in its `first_weights`."
        state.load(world, path, {"weight": pieces}, advice)
