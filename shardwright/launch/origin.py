"""Finding the checkpoint that a run starts from, and the stage that has its next step."""

from dataclasses import dataclass, replace

from shardwright.conf.schema import Config
from shardwright.conf.stages import expand_stages, stage_changes, stage_of
from shardwright.convert.find import find_weights, is_foreign
from shardwright.errors import UserError, refuse
from shardwright.registry import RECIPES
from shardwright.store.url_path import path_of
from shardwright.stored.checkpoint import Checkpoint, newest_checkpoint, open_checkpoint
from shardwright.training.rollbacks import Rollback, read_rollbacks, with_rollbacks
from shardwright.training.start import run_folder


@dataclass(frozen=True)
class StartingPoint:
    """Where a run stands, as far as its config and its checkpoint tell without the data."""

    stage_configs: list[Config]  # Each stage has a config, which skips the steps of `rollbacks`.
    checkpoint: Checkpoint | None
    is_resumed: bool  # This is true if the checkpoint is the run's own.
    step: int  # This many steps are done.
    rollbacks: list[Rollback]

    @property
    def stage(self) -> int:
        """The number of the stage that has the next step."""
        return stage_of(self.stage_configs[0], self.step + 1)

    @property
    def config(self) -> Config:
        return self.stage_configs[self.stage]

    @property
    def ended_stage(self) -> Config | None:
        """The previous stage's config, if the checkpoint is the last of that stage."""
        if self.stage > stage_of(self.stage_configs[0], self.step):
            return self.stage_configs[self.stage - 1]
        return None


def find_starting_point(config: Config) -> StartingPoint:
    """Find the run's checkpoint and its step, and refuse a config that changes a stage which the run has finished."""
    folder = run_folder(config)
    checkpoint = starting_checkpoint(config)
    is_resumed = bool(newest_checkpoint(folder))
    rollbacks = read_rollbacks(folder) if is_resumed else []
    stage_configs = expand_stages(with_rollbacks(config, rollbacks))
    step = checkpoint.counters.step if checkpoint and (is_resumed or config.resume_from) else 0
    if checkpoint and is_resumed:
        checkpoint = replace(checkpoint, config=with_rollbacks(checkpoint.config, rollbacks))
        changes = stage_changes(checkpoint.config, stage_configs[0], count=stage_of(checkpoint.config, step))
        refuse(f"{folder} has finished these stages. Keep them, or start another run with run.name=NAME", changes)
    return StartingPoint(stage_configs, checkpoint, is_resumed, step, rollbacks)


def starting_checkpoint(config: Config) -> Checkpoint | None:
    """Return the run's own newest checkpoint, or else the one that it forks or takes its weights from."""
    folder = run_folder(config)
    if newest_checkpoint(folder):
        return _open_with_optimizer_state(str(folder))
    if config.resume_from is not None:
        return _open_with_optimizer_state(config.resume_from)
    if config.init_from:
        return find_weights(config.init_from, folder)
    return None


def _open_with_optimizer_state(path: str) -> Checkpoint:
    checkpoint = None if is_foreign(path_of(path)) else open_checkpoint(path_of(path))
    if checkpoint is None or not checkpoint.has_optimizer:
        raise UserError(
            f"{path} holds only weights, and no optimizer state to go on with. Start a new run from it with init_from=."
        )
    return checkpoint


def check_origin(config: Config, checkpoint: Checkpoint | None) -> None:
    """Refuse a recipe that lacks the weights it needs, and bad imported weights, before the run has a folder."""
    recipe = RECIPES.of(config)
    if checkpoint is None and recipe.needs_weights:
        raise UserError(f"recipe={config.recipe} starts from a trained model. Name its checkpoint with init_from=.")
    if checkpoint and not checkpoint.has_optimizer:
        from shardwright.convert.source import read_tensors  # This imports torch.

        read_tensors(checkpoint.path)


def with_saved_origin(config: Config, saved: Config) -> Config:
    """Give a resumed run the `init_from` and `resume_from` that it began with, and refuse any others."""
    # Pinned weights may move, since their digest is compared.
    pinned_sources = [weights.source for weights in config.pinned_weights]
    for key in ("init_from", "resume_from"):
        if getattr(config, key) not in (None, getattr(saved, key), *pinned_sources):
            raise UserError(
                f"{run_folder(config)} did not start from {key}={getattr(config, key)}, and has checkpoints of its "
                f"own. Leave {key} out to go on from those, or start from it in a new folder with run.name=NAME."
            )
    return replace(config, init_from=saved.init_from, resume_from=saved.resume_from)
