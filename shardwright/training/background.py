"""Writing a checkpoint while training goes on. All ranks call these together."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import torch

from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.parallel.placement import Piece
from shardwright.parallel.world import World
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import Checkpoint
from shardwright.training import state
from shardwright.training.host_memory import empty_on_host
from shardwright.training.tensor_store import State


class BackgroundSave:
    """Copies this rank's state to host memory, and writes that copy in a thread, one checkpoint at a time.

    The host memory is allocated up front, so that too little of it shows before step 1.
    """

    def __init__(self, world: World, trainer_state: State, on_failure: Callable[[UserError], None]) -> None:
        self._world = world
        self._on_failure = on_failure
        self.is_failing = False  # This is true from a failed attempt until the save has been finished.
        self._originals = {
            kind: [piece for piece in pieces if not piece.is_copy] for kind, pieces in trainer_state.items()
        }
        buffers = iter(empty_on_host([piece.values for pieces in self._originals.values() for piece in pieces]))
        self._host_copies: dict[str, list[Piece]] = {}
        for kind, pieces in self._originals.items():
            self._host_copies[kind] = [replace(piece, values=next(buffers)) for piece in pieces]
        self._pending: Future[AnyPath] | None = None

    def start(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        """Copy the state, and return while the copy is being written. The previous save must be finished."""
        assert self._pending is None
        for kind, originals in self._originals.items():
            for copy, original in zip(self._host_copies[kind], originals, strict=True):
                copy.values.copy_(original.values, non_blocking=True)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._pending = Future()
        # The thread is a daemon, so that a rank whose peer has died can still exit.
        threading.Thread(target=self._write, args=(self._pending, checkpoint, tokenizer), daemon=True).start()

    def _write(self, result: Future[AnyPath], checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        try:
            state.save_with_retries(self._world, self._host_copies, checkpoint, tokenizer, self._note_failure)
            result.set_result(checkpoint.path)
        except BaseException as error:
            result.set_exception(error)

    def _note_failure(self, error: UserError) -> None:
        self.is_failing = True
        self._on_failure(error)

    @property
    def has_ended(self) -> bool:
        """Tell whether the writer has ended. Once it has on one rank, `finish` returns or fails at once on all."""
        return self._pending is not None and self._pending.done()

    def finish(self) -> AnyPath | None:
        """Wait for the checkpoint under way, if there is one, and return its path."""
        pending = self._pending
        self._pending = None
        path = pending.result() if pending else None
        self.is_failing = False
        return path
