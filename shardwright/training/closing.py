"""What a run records and prints when it ends."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.conf.schema import TrainConfig
from shardwright.progress import duration
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import Counters, step_path
from shardwright.stored.metrics import METRICS
from shardwright.training.profiling import TRACES
from shardwright.training.run_folder import RunFolder, announce
from shardwright.training.stopping import BY_FILE, STOP_FILE, Stop


def close_run(
    folder: RunFolder,
    train: TrainConfig,
    counters: Counters,
    stop: Stop | None,
    last_row: Mapping[str, Any],
    seconds: float,
    next_steps: Iterable[str],
) -> None:
    """Record that the run has finished or stopped, and say where its results are. Only the leader calls this.

    A finished run ends with the lines `next_steps`.
    """
    is_finished = counters.step == train.steps
    folder.set_status("finished" if is_finished else "stopped", counters.step, stop.cause if stop else "")
    if stop in (BY_FILE, None):  # After any other stop, the file must still stop the job when it is requeued.
        (folder.path / STOP_FILE).unlink(missing_ok=True)

    outcome = f"{'Finished' if is_finished else 'Stopped'} at step {counters.step:,} after {duration(seconds)}"
    if "val_loss" in last_row:
        outcome += f"; validation loss {last_row['val_loss']:.4f}"
    if counters.nonfinite:
        outcome += f"; {counters.nonfinite} non-finite step(s) skipped"
    announce(folder, outcome)
    announce(folder, f"Checkpoint  {step_path(folder.path, counters.step)}")
    announce(folder, f"Metrics     {folder.path / METRICS}")
    if train.profile and (folder.path / TRACES).exists():
        announce(folder, f"Traces      {folder.path / TRACES}")

    if is_finished:
        for line in next_steps:
            announce(folder, line)
    elif stop:
        announce(folder, "The same command goes on.")
    else:
        announce(folder, "The same command without train.stop_at goes on.")


def advice_after_divergence(run: AnyPath, last_good_step: int) -> str:
    """Say how to go on after a run has diverged. `last_good_step` is 0 if no checkpoint was seen to work."""
    if not last_good_step:
        return "Start it anew with a lower optim.lr, or pass over the bad batches with train.skip_steps."
    return (
        f"Fork its last good checkpoint with resume_from={step_path(run, last_good_step)}, and lower optim.lr "
        "or pass over the bad batches with train.skip_steps."
    )
