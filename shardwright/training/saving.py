"""When a rank's checkpoints are written, and which of them may go. All ranks call these together."""

from dataclasses import replace
from pathlib import Path

from shardwright.errors import SharedError
from shardwright.parallel.world import on_all_ranks
from shardwright.stored.checkpoint import Checkpoint, Counters, clear_diverged, diverged_path, prune, step_path
from shardwright.training import state
from shardwright.training.background import BackgroundSave
from shardwright.training.fingerprints import compare_replicas
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import Start, data_identity
from shardwright.training.trainer import Trainer


class Saver:
    """A checkpoint holds weights that nothing has run yet. So the one before stays until these are seen to work."""

    def __init__(self, trainer: Trainer, start: Start, counters: Counters, folder: RunFolder | None) -> None:
        self._trainer, self._start, self._counters, self._folder = trainer, start, counters, folder
        self._background = BackgroundSave(trainer.optimizer.state()) if start.config.checkpoint.background else None
        self._newest, self._spared = counters.step if start.is_resumed else 0, counters.proven
        self._is_writing = False

    @property
    def checkpoint(self) -> Checkpoint:
        """Of the present step, as `save` describes it."""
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
    def has_written(self) -> bool:
        """Once this holds on one rank, `finish` returns or fails at once on all."""
        return bool(self._background and self._background.has_ended)

    def prove(self) -> None:
        """The weights have just worked, so the newest checkpoint is a good one."""
        self._counters.proven = self._newest
        self._remove_spare()

    def save(self, now: bool, is_proven: bool = False) -> None:
        """Unless it must be done `now`, training goes on while a copy of the state is written."""
        self.finish()
        counters, tokenizer = self._counters, self._start.dataset.tokenizer
        try:
            compare_replicas(self._trainer)
        except SharedError as error:
            raise SharedError(
                f"step {counters.step} was not saved, since {error}. Either a device is faulty, or a layer is "
                "wrong on this layout, which tools/verify.py would show. Earlier checkpoints are kept, "
                "and the same command goes on from the last."
            ) from None
        self._newest = counters.step
        self._spared = counters.proven = counters.step if is_proven else counters.proven
        checkpoint = self.checkpoint
        if now or not self._background:
            state.save(self._trainer.optimizer.state(), checkpoint, tokenizer)
            self._note_saved(checkpoint.path)
        else:
            self._background.start(checkpoint, tokenizer)
            self._is_writing = True

    def save_diverged(self) -> Path:
        """Keep weights that are judged bad, in place of those of an earlier failure. No run resumes from them."""
        self.finish()
        on_all_ranks(lambda: clear_diverged(self._folder.path) if self._folder else None)
        checkpoint = replace(self.checkpoint, path=diverged_path(self._start.folder, self._counters.step))
        state.save(self._trainer.optimizer.state(), checkpoint, self._start.dataset.tokenizer)
        return checkpoint.path

    def finish(self) -> None:
        """Wait for the checkpoint under way, if there is one."""
        if self._background and (path := self._background.finish()):
            self._is_writing = False
            self._remove_spare()
            self._note_saved(path)

    def _remove_spare(self) -> None:
        if self._folder and not self._is_writing and self._spared != self._counters.proven:
            self._spared = self._counters.proven
            prune(self._folder.path, self._start.config.checkpoint.keep, self._spared)

    def _note_saved(self, path: Path) -> None:
        if self._folder:
            self._folder.log(f"saved {path}")
            self._folder.set_status("running", self._counters.step)
