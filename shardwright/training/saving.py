"""Saving a run's checkpoints, and deciding which old ones may be removed. All ranks call these methods together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from shardwright.errors import SharedError, UserError, shared_error
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import Checkpoint, Counters, clear_diverged, diverged_path, step_path
from shardwright.training import state
from shardwright.training.background import BackgroundSave
from shardwright.training.replicas import compare_replicas
from shardwright.training.run_folder import RunFolder, announce
from shardwright.training.start import Start, data_identity
from shardwright.training.trainer import Trainer


class Saver:
    """Saves checkpoints, blocking or in the background. `folder` is None on all ranks but the leader.

    A new checkpoint holds weights that no forward pass has tested yet. So the last good checkpoint, whose step is
    `Counters.proven`, is kept until a newer one is seen to work, even beyond `checkpoint.keep`.
    """

    def __init__(self, trainer: Trainer, start: Start, counters: Counters, folder: RunFolder | None) -> None:
        self._trainer = trainer
        self._start = start
        self._counters = counters
        self._folder = folder
        self._background = (
            BackgroundSave(trainer.world, trainer.state(), self._announce_retry)
            if start.config.checkpoint.background
            else None
        )
        self._is_writing = False
        self._pruning: threading.Thread | None = None
        self._newest_step = counters.step if start.is_resumed else 0
        self._published_step = counters.step
        self._spared_step = counters.proven  # The latest pruning kept this checkpoint as the last good one.

    @property
    def checkpoint(self) -> Checkpoint:
        """The description of the current step's checkpoint, as `save` writes it."""
        start = self._start
        return Checkpoint(
            step_path(start.folder, self._counters.step),
            start.config,
            replace(self._counters),
            data_identity(start.dataset),
            blend=start.blend,
            validation=start.dataset.validation,
            extras=start.extras,
        )

    @property
    def background_save_has_ended(self) -> bool:
        """Tell whether a background save has ended. Once it has on one rank, `finish` does not block on any."""
        return self._background is not None and self._background.has_ended

    @property
    def background_save_is_failing(self) -> bool:
        return self._background is not None and self._background.is_failing

    def mark_newest_as_good(self) -> None:
        """Make the newest checkpoint the last good one, because a later step has had a healthy loss."""
        self._counters.proven = self._newest_step
        self._prune_superseded()

    def save(self, blocking: bool, is_good: bool = False) -> None:
        """Save the current step. Unless the save is `blocking`, training goes on while a copy is written.

        `is_good` says that these weights have already been seen to work.
        """
        self.close()
        counters = self._counters
        try:
            compare_replicas(self._trainer)
        except SharedError as error:
            raise SharedError(
                f"step {counters.step} was not saved, since {error}. Either a device is faulty, or a layer is "
                "wrong on this layout, which `shardwright verify` would show. Earlier checkpoints are kept, "
                "and the same command goes on from the last."
            ) from None
        self._newest_step = counters.step
        if is_good:
            counters.proven = counters.step
        self._spared_step = counters.proven

        checkpoint = self.checkpoint
        if blocking or not self._background:
            self._save_now(checkpoint)
            self._record_saved(checkpoint.path)
        else:
            self._background.start(checkpoint, self._start.dataset.tokenizer)
            self._is_writing = True

    def save_diverged(self) -> AnyPath:
        """Save weights that are judged bad, in place of those of an earlier failure. No run resumes from them."""
        self.close()
        self._trainer.world.on_all_ranks(self._clear_diverged)
        checkpoint = replace(self.checkpoint, path=diverged_path(self._start.folder, self._counters.step))
        self._save_now(checkpoint)
        return checkpoint.path

    def _clear_diverged(self) -> None:
        if self._folder:
            self._folder.confirm_claim()
            clear_diverged(self._folder.path, self._folder.confirm_claim)

    def _save_now(self, checkpoint: Checkpoint) -> None:
        trainer = self._trainer
        tokenizer = self._start.dataset.tokenizer
        with self._naming_the_loss():
            state.save_with_retries(trainer.world, trainer.state(), checkpoint, tokenizer, self._announce_retry)

    def _announce_retry(self, error: UserError) -> None:
        limit = self._start.config.checkpoint.retry_seconds
        announce(
            self._folder,
            f"Warning: {error}. It is tried again for up to {limit:,} s in all. At risk: {self._unsaved_steps()}.",
        )

    @contextmanager
    def _naming_the_loss(self) -> Iterator[None]:
        """Add to the error of a save what the run loses by ending now."""
        try:
            yield
        except SharedError as error:
            raise shared_error(
                f"{error}. This job's {self._unsaved_steps()} are not saved. Earlier checkpoints are untouched; once "
                "that is mended, the same command goes on from the last.",
                error,
            ) from None

    def _unsaved_steps(self) -> str:
        return f"steps {self._published_step + 1:,} to {self._counters.step:,}"

    def finish(self) -> None:
        """Wait for the background save, if one is under way."""
        with self._naming_the_loss():
            path = self._background.finish() if self._background else None
        if path:
            self._is_writing = False
            self._prune_superseded()
            self._record_saved(path)

    def close(self) -> None:
        """Wait for the background save, and for the removal of old checkpoints."""
        self.finish()
        if self._pruning:
            self._pruning.join()

    def _prune_superseded(self) -> None:
        """Prune again if there is a newer last good checkpoint. Pruning would delete a save that is under way.

        A thread does it, since removing a checkpoint from a bucket takes many requests.
        """
        if self._folder and not self._is_writing and self._spared_step != self._counters.proven:
            self._spared_step = self._counters.proven
            if self._pruning:
                self._pruning.join()
            arguments = self._start.config.checkpoint.keep, self._spared_step
            self._pruning = threading.Thread(target=self._folder.prune, args=arguments, daemon=True)
            self._pruning.start()

    def _record_saved(self, path: AnyPath) -> None:
        self._published_step = self._newest_step
        if self._folder:
            self._folder.log(f"saved {path}")
            self._folder.set_status("running", self._counters.step, newest=path)
