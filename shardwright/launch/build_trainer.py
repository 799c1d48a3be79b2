"""Building a rank's trainer in the state that its run starts from."""

from pathlib import Path

from shardwright.parallel.world import World
from shardwright.plugins import load_plugins
from shardwright.recipes.weights import Weights, load_weights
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
        state.load(world, start.continued.path, trainer.optimizer.state())
    else:
        weights = Weights(world, config, trainer.stages, trainer.optimizer.pieces("weight"), start.checkpoint)
        trainer.recipe.first_weights(weights)
    for companion in config.companions or ():
        load_weights(world, trainer.companions[companion.name].pieces(), Path(companion.path))
    if trainer.loss_scale and start.counters.loss_scale:
        trainer.loss_scale = start.counters.loss_scale
    trainer.optimizer.start(start.counters.updates)
    return trainer
