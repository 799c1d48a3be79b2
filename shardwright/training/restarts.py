"""Going on with a new trainer and loop in the same process, for the next stage or after a rollback.

The new loop begins from a checkpoint, just as a restarted run would, so the two cannot differ. All ranks call these
functions together.
"""

import gc

import torch

from shardwright.stored.checkpoint import DESCRIPTION, open_checkpoint, step_path
from shardwright.training.loop import Loop
from shardwright.training.rollbacks import next_rollback
from shardwright.training.run_folder import announce
from shardwright.training.start import Start


def prepare_restart(loop: Loop) -> Start:
    """Return where the run goes on after `loop`, and set the run folder to that point."""
    if loop.divergence.has_sustained_spike:
        start = _plan_rollback(loop)
    else:
        start = loop.start.next_stage(loop.saver.checkpoint)
    loop.trainer.world.on_all_ranks(lambda: loop.folder.restart_from(start) if loop.folder else None)
    return start


def free_previous_model() -> None:
    """Free the memory and the compiled graphs of a loop to which no reference is left."""
    gc.collect()  # The old model's hooks are reference cycles, and the new model needs its memory.
    torch.compiler.reset()  # Otherwise the graphs of all stages would count against one recompile limit.


def _plan_rollback(loop: Loop) -> Start:
    """Return the start from the last good checkpoint that skips the spike, or fail the run if there is none."""
    start = loop.start
    last_good_step = loop.counters.proven
    spike = f"the loss has been far above its running mean since step {loop.counters.spike_start}"
    target = start.rollback_step(last_good_step)
    path = step_path(start.folder, target)
    if not all(loop.trainer.world.gather((path / DESCRIPTION).exists())):
        where = " in this stage" if start.stage else ""
        raise loop.give_up(f"{spike}, and no checkpoint has been good yet{where}")
    rollback = next_rollback(start.config, loop.counters, target, start.rollbacks)
    if rollback is None:
        tries = start.config.train.max_rollbacks
        raise loop.give_up(f"{spike}, and train.max_rollbacks={tries} tries have not got past it")
    announce(
        loop.folder, f"step {loop.counters.step}: {spike}. Back to step {target}, to skip steps {rollback.skip_steps}"
    )
    checkpoint = loop.trainer.world.on_all_ranks(lambda: open_checkpoint(path))
    return start.rolled_back(checkpoint, rollback, last_good_step)
