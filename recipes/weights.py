"""A trainer in the state that its run starts from. A rank draws or reads only its share of the weights."""

from collections.abc import Iterable

from torch import nn

from shardwright.convert.find import is_foreign
from shardwright.convert.source import fill, read_tensors
from shardwright.models.init import Initializer, widening
from shardwright.parallel.placement import Piece, placed_tensors, placement_of
from shardwright.parallel.world import World, on_all_ranks
from shardwright.registry import load_plugins
from shardwright.training import state
from shardwright.training.kernel_check import check_optional_kernels
from shardwright.training.start import Start
from shardwright.training.trainer import Trainer


class Weights:
    """What `Recipe.first_weights` fills: the `pieces` that this rank owns of its `stages`."""

    def __init__(self, trainer: Trainer, start: Start) -> None:
        self.stages, self.pieces, self.origin = trainer.stages, trainer.optimizer.pieces("weight"), start.checkpoint
        self.draw = Initializer(start.config.model, start.config.seed, widening=widening(start.config)).fill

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


def build_trainer(world: World, start: Start) -> Trainer:
    load_plugins(start.config.plugins)  # this may be a new process, and the check asks the recipe
    on_all_ranks(lambda: check_optional_kernels(start.config, world.device))
    trainer = Trainer(world, start.config, start.dataset.tokenizer.end_id)
    if start.continued:
        state.load(start.continued.path, trainer.optimizer.state())
    else:
        trainer.recipe.first_weights(Weights(trainer, start))
    trainer.loss_scale = trainer.loss_scale and (start.counters.loss_scale or trainer.loss_scale)
    trainer.optimizer.start(start.counters.updates)
    return trainer
