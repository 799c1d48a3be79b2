"""Saving a trainer's state as a checkpoint, and loading it again. All ranks call these together."""

import time
from collections.abc import Callable
from contextlib import suppress

from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import SharedTransientError, UserError, shared_error
from shardwright.parallel.world import World, gather, on_all_ranks
from shardwright.progress import heartbeat
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import DESCRIPTION, Checkpoint, begin, clear_unpublished, publish, unpublished
from shardwright.training import tensor_store
from shardwright.training.run_folder import RunFolder

_ADVICE = "Copy it again, or move it away to go on from the one before."
_LONGEST_PAUSE_SECONDS = 30


def save_with_retries(
    world: World,
    state: tensor_store.State,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    on_failure: Callable[[UserError], None],
) -> None:
    """Call `save` until it succeeds, or has failed for `checkpoint.retry_seconds`.

    `on_failure` is told of each failure that is followed by another attempt. One that would last, such as a full disk
    or a lost lease, is raised at once.
    """
    deadline = None
    pause = 1
    while True:
        try:
            # An attempt that has seemed to fail may have been published, and only its answer lost.
            if deadline is None or not _is_published(world, checkpoint.path):
                save(world, state, checkpoint, tokenizer)
            return
        except SharedTransientError as error:
            deadline = deadline or time.monotonic() + checkpoint.config.checkpoint.retry_seconds
            if any(gather(time.monotonic() >= deadline, world.host_groups.saving)):
                raise
            on_failure(error)
        for _ in range(pause):
            heartbeat.set()  # A rank that waits for this save does not hang.
            time.sleep(1)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _is_published(world: World, path: AnyPath) -> bool:
    group = world.host_groups.saving
    return any(gather(on_all_ranks(lambda: world.is_leader and (path / DESCRIPTION).exists(), group), group))


def save(world: World, state: tensor_store.State, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """Write `checkpoint` into its run folder, and only then remove the oldest checkpoints."""
    folder = RunFolder(checkpoint.path.parent.parent)
    group = world.host_groups.saving

    def as_leader(action: Callable[[], object]) -> None:
        on_all_ranks(lambda: action() if world.is_leader else None, group)

    def make_room() -> None:
        folder.confirm_claim()
        clear_unpublished(folder.path, folder.confirm_claim)
        begin(checkpoint.path)

    def conclude() -> None:
        folder.make_durable()  # No checkpoint may appear without its rows of metrics.
        publish(checkpoint, tokenizer, folder.confirm_claim)

    try:
        as_leader(make_room)
        tensor_store.save(unpublished(checkpoint.path), state, group, folder.confirm_claim)
        as_leader(conclude)
    except UserError as error:
        if world.is_leader:
            with suppress(OSError, UserError):
                folder.confirm_claim(patience=0)
                clear_unpublished(folder.path, folder.confirm_claim)
        raise shared_error(f"could not save {checkpoint.path}: {str(error).rstrip('.')}", error) from None
    as_leader(lambda: folder.prune(checkpoint.config.checkpoint.keep, checkpoint.counters.proven))


def load(world: World, path: AnyPath, state: tensor_store.State, advice: str = _ADVICE) -> None:
    """Fill `state` in place from the checkpoint at `path`, which may have been saved on any layout."""
    try:
        world.on_all_ranks(lambda: tensor_store.load(path, state))
    except UserError as error:
        raise shared_error(f"could not load {path}: {error}. {advice}", error) from None
