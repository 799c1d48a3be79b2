"""A run from its start to its end: one loop, or a new one for each stage and after each rollback.

A new loop begins from a checkpoint, just as a restarted run would, so the two cannot differ.
"""

import gc
import time
from collections.abc import Callable, Iterable

import torch

from shardwright.parallel.world import World, gather, on_all_ranks
from shardwright.stored.checkpoint import open_checkpoint, step_path
from shardwright.training.loop import Loop
from shardwright.training.spikes import next_rollback
from shardwright.training.start import Start
from shardwright.training.stopping import Stop
from shardwright.training.trainer import Trainer


def run_campaign(
    world: World, start: Start, build: Callable[[World, Start], Trainer], next_steps: Iterable[str]
) -> Stop | None:
    began = time.monotonic()
    while True:
        loop = Loop(build(world, start), start)
        row = loop.train()
        if loop.has_spiked:
            start = _rolled_back(loop)
        elif loop.stop or loop.counters.step == start.final_step:
            loop.conclude(row, time.monotonic() - began, next_steps)
            return loop.stop
        else:
            start = start.next_stage(loop.saver.checkpoint)
        on_all_ranks(lambda folder=loop.folder, start=start: folder and folder.go_on(start))  # type: ignore[misc]
        del loop
        gc.collect()  # the old model's hooks are cycles, and the new one needs its memory
        torch.compiler.reset()  # or the graphs of all stages would count against one limit


def _rolled_back(loop: Loop) -> Start:
    start, counters = loop.start, loop.counters
    spike = f"the loss has been far above its running mean since step {counters.spike_start}"
    target = start.rollback_step(counters.proven)
    path = step_path(start.folder, target)
    has_checkpoint = all(gather(path.exists()))
    rollback = next_rollback(start.config, counters, target, start.rollbacks)
    if not has_checkpoint or rollback is None:
        why = "no checkpoint has been good yet" + " in this stage" * bool(start.stage)
        if has_checkpoint:
            why = f"train.max_rollbacks={start.config.train.max_rollbacks} tries have not got past it"
        raise loop.give_up(f"{spike}, and {why}")
    loop.say(f"step {counters.step}: {spike}. Back to step {target}, to skip steps {rollback.skip_steps}")
    return start.rolled_back(on_all_ranks(lambda: open_checkpoint(path)), rollback, counters.proven)
