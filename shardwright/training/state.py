"""Saving a trainer's state as a checkpoint, and loading it again. All ranks call these together."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError, shared_error
from shardwright.parallel.world import World, on_all_ranks
from shardwright.stored.checkpoint import Checkpoint, clear_unpublished, prune, publish, unpublished
from shardwright.training import tensor_store
from shardwright.training.run_folder import RunFolder

_ADVICE = "Copy it again, or move it away to go on from the one before."


def save(world: World, state: tensor_store.State, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """Write `checkpoint` into its run folder, and only then remove the oldest checkpoints."""
    run = checkpoint.path.parents[1]
    group = world.host_groups.saving

    def as_leader(action: Callable[[], object]) -> None:
        on_all_ranks(lambda: action() if world.is_leader else None, group)

    try:
        as_leader(lambda: clear_unpublished(run))
        tensor_store.save(unpublished(checkpoint.path), state, group)
        as_leader(RunFolder(run).sync_metrics)  # No checkpoint may appear without its rows of metrics.
        as_leader(lambda: publish(checkpoint, tokenizer))
    except UserError as error:
        if world.is_leader:
            with suppress(OSError):
                clear_unpublished(run)
        raise shared_error(
            f"could not save {checkpoint.path}: {error}. Earlier checkpoints are untouched; once that is "
            "mended, the same command goes on from the last.",
            error,
        ) from None
    as_leader(lambda: prune(run, checkpoint.config.checkpoint.keep, checkpoint.counters.proven))


def load(world: World, path: Path, state: tensor_store.State, advice: str = _ADVICE) -> None:
    """Fill `state` in place from the checkpoint at `path`, which may have been saved on any layout."""
    try:
        world.on_all_ranks(lambda: tensor_store.load(path, state))
    except UserError as error:
        raise shared_error(f"could not load {path}: {error}. {advice}", error) from None
