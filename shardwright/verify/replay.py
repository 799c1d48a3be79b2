"""Doing a run's steps again, and comparing each with its record. All ranks call these together."""

import gc
import math
from collections.abc import Sequence
from contextlib import closing

import torch

from shardwright.launch.build_trainer import build_trainer
from shardwright.parallel.world import World
from shardwright.progress import heartbeat, say
from shardwright.training.feed import Feed
from shardwright.training.fingerprints import Fingerprints, computed_with, listed
from shardwright.training.summary import describe_layout
from shardwright.training.trainer import StepResult
from shardwright.verify.replay_plan import Leg, Row

# Relative, where the bits may differ: in fp32, and in fewer bits.
_TOLERANCES = {"loss": (1e-4, 1e-2), "grad_norm": (1e-3, 1e-1)}


def replay(world: World, legs: Sequence[Leg]) -> str | None:
    """Returns how the first step that differs does."""
    for leg in legs:
        if difference := _replay_leg(world, leg):
            return difference
        gc.collect()  # the next leg's model needs the memory
        torch.compiler.reset()
    return None


def _replay_leg(world: World, leg: Leg) -> str | None:
    start, now, tell = leg.start, computed_with(world.device), say if world.is_leader else lambda _: None
    steps = f"Steps {leg.rows[0]['step']} to {leg.rows[-1]['step']}"
    others = (
        f"{key} was {x} and is now {now[key]}" for then in leg.computed_with for key, x in then.items() if x != now[key]
    )
    reasons = [*leg.reasons, *dict.fromkeys(others)]
    origin = start.checkpoint.path if start.checkpoint else "the initial weights"
    tell(f"{steps}, from {origin}, on {describe_layout(world.layout, now['device'])}")
    if reasons:
        tell(
            f"This replay cannot be exact, since {'; '.join(reasons)}. It compares loss and gradient norm to rounding."
        )

    trainer = build_trainer(world, start)
    prints, rows = Fingerprints(trainer), [row for row in leg.rows if row.get("skipped") != "skip_steps"]
    with closing(Feed(trainer, start).batches(row["step"] for row in rows)) as batches:
        for row, batch in zip(rows, batches, strict=True):
            result = trainer.step(row["step"], batch, row["lr"], [] if reasons else [prints.observe])
            heartbeat.set()
            if result.is_finite == ("skipped" in row):
                found = (
                    f"it was {'not ' * result.is_finite}finite in the run, and is {'not ' * (not result.is_finite)}now"
                )
            elif reasons:
                found = _beyond_rounding(result, row, leg.is_coarse)
            else:
                found = _other_bits(result, row, prints)
            if found:
                return f"step {row['step']} is the first that differs: {found}."
    tell(f"{steps} match the run {'to rounding' if reasons else 'bit for bit'}.")
    return None


def _other_bits(result: StepResult, row: Row, prints: Fingerprints) -> str:
    if all(result.metrics.get(key) == row.get(key) for key in ("fingerprint", "tensor_fingerprints")):
        return ""
    gradients, weights = prints.differing(result.metrics["tensor_fingerprints"], row["tensor_fingerprints"])
    found = [f"the gradient of {listed(gradients)}"] * bool(gradients)
    found += [f"the updated weights of {listed(weights)}"] * bool(weights)
    return "; ".join(found) or "the fingerprint of the weights"


def _beyond_rounding(result: StepResult, row: Row, is_coarse: bool) -> str:
    return "; ".join(
        f"{key} was {row[key]:.6g} and is now {now:.6g}, over the {allowed[is_coarse]:.0e} allowed for rounding"
        for key, allowed in _TOLERANCES.items()
        if result.is_finite and not math.isclose(now := getattr(result, key), row[key], rel_tol=allowed[is_coarse])
    )
