"""Writing a checkpoint while training goes on. All ranks call these together."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import torch

from shardwright.data.tokenizer import Tokenizer
from shardwright.stored.checkpoint import Checkpoint
from shardwright.training import state
from shardwright.training.host_memory import empty_on_host
from shardwright.training.tensor_store import State


class BackgroundSave:
    """One at a time. All is set up at the start, so that too little memory shows before step 1."""

    def __init__(self, pieces: State) -> None:
        self._own = {kind: [piece for piece in each if not piece.is_copy] for kind, each in pieces.items()}
        room = iter(empty_on_host([piece.values for own in self._own.values() for piece in own]))
        self._copy = {kind: [replace(piece, values=next(room)) for piece in own] for kind, own in self._own.items()}
        self._pending: Future[Path] | None = None

    def start(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        assert self._pending is None
        for kind, originals in self._own.items():
            for copy, original in zip(self._copy[kind], originals, strict=True):
                copy.values.copy_(original.values, non_blocking=True)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._pending = Future()
        # A daemon, so that a rank whose peer has died can still exit.
        threading.Thread(target=self._write, args=(self._pending, checkpoint, tokenizer), daemon=True).start()

    def _write(self, result: Future[Path], checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        try:
            state.save(self._copy, checkpoint, tokenizer)
            result.set_result(checkpoint.path)
        except BaseException as error:
            result.set_exception(error)

    @property
    def has_ended(self) -> bool:
        """Once this holds on one rank, `finish` returns or fails at once on all."""
        return self._pending is not None and self._pending.done()

    def finish(self) -> Path | None:
        """Wait for the checkpoint under way, if there is one, and return its path."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else None
