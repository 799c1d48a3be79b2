"""Building a rank's trainer in the state that its run starts from."""

from shardwright.parallel.adapters import is_adapter
from shardwright.parallel.world import World
from shardwright.plugins import load_plugins
from shardwright.recipes.weights import Weights, load_weights
from shardwright.store.url_path import path_of
from shardwright.training import state
from shardwright.training.kernel_check import check_optional_kernels
from shardwright.training.start import Start
from shardwright.training.trainer import Trainer


def build_trainer(world: World, start: Start) -> Trainer:
    """Build the trainer, and fill it from the checkpoint that the run resumes or with the recipe's first weights."""
    config = start.config
    load_plugins(config.plugins)
    trainer = Trainer(world, config, start.dataset.tokenizer.end_id)
    world.on_all_ranks(lambda: check_optional_kernels(config, world.device))
    if start.continued:
        state.load(world, start.continued.path, trainer.state())
    else:
        trainer.recipe.first_weights(Weights(world, start, trainer.stages, trainer.state()["weight"]))
    if config.base:
        frozen = [piece for piece in trainer.optimizer.pieces("weight") if not is_adapter(piece.name)]
        load_weights(world, frozen, path_of(config.base.path))
    for companion in config.companions or ():
        assert companion.model.vocab_size
        pieces = trainer.companions[companion.name].pieces_as_stored(companion.model.vocab_size)
        load_weights(world, pieces, path_of(companion.path))
    if trainer.loss_scale and start.counters.loss_scale:
        trainer.loss_scale = start.counters.loss_scale
    trainer.optimizer.start(start.counters.updates)
    return trainer
