"""Doing a run's steps again, and comparing each with its record. All ranks call these functions together."""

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
from shardwright.verify.replay_plan import MetricsRow, ReplaySection

# These relative tolerances hold where the bits may differ.
_FP32_TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-3}
_LOW_PRECISION_TOLERANCES = {"loss": 1e-2, "grad_norm": 1e-1}


def replay(world: World, sections: Sequence[ReplaySection]) -> str | None:
    """Replay the sections in order. Return a description of the first step that differs, or None if all match."""
    for section in sections:
        difference = _replay_section(world, section)
        if difference:
            return difference
        gc.collect()  # The next section's model needs the memory.
        torch.compiler.reset()
    return None


def _replay_section(world: World, section: ReplaySection) -> str | None:
    def tell(message: str) -> None:
        if world.is_leader:
            say(message)

    start = section.start
    environment = computed_with(world.device)
    steps = f"Steps {section.rows[0]['step']} to {section.rows[-1]['step']}"
    origin = start.checkpoint.path if start.checkpoint else "the initial weights"
    tell(f"{steps}, from {origin}, on {describe_layout(world.layout, environment['device'])}")
    reasons = [*section.inexact_reasons, *_environment_changes(section.environments, environment)]
    is_exact = not reasons
    if not is_exact:
        why = "; ".join(reasons)
        tell(f"This replay cannot be exact, since {why}. It compares loss and gradient norm to rounding.")

    trainer = build_trainer(world, start)
    fingerprints = Fingerprints(trainer)
    rows = [row for row in section.rows if row.get("skipped") != "skip_steps"]
    with closing(Feed(trainer, start).batches(row["step"] for row in rows)) as batches:
        for row, batch in zip(rows, batches, strict=True):
            result = trainer.step(row["step"], batch, row["lr"], [fingerprints.observe] if is_exact else [])
            heartbeat.set()
            was_finite = "skipped" not in row
            if was_finite and not result.is_finite:
                difference = "it was finite in the run, and is not now"
            elif result.is_finite and not was_finite:
                difference = "it was not finite in the run, and is now"
            elif is_exact:
                difference = _bitwise_difference(result, row, fingerprints)
            else:
                difference = _difference_beyond_rounding(result, row, section.is_low_precision)
            if difference:
                return f"step {row['step']} is the first that differs: {difference}."
    tell(f"{steps} match the run {'bit for bit' if is_exact else 'to rounding'}.")
    return None


def _environment_changes(recorded: Sequence[dict[str, str]], current: dict[str, str]) -> list[str]:
    """Describe once each way in which the device or a library differs from those that the run has recorded."""
    changes = [
        f"{key} was {value} and is now {current[key]}"
        for environment in recorded
        for key, value in environment.items()
        if value != current[key]
    ]
    return list(dict.fromkeys(changes))


def _bitwise_difference(result: StepResult, row: MetricsRow, fingerprints: Fingerprints) -> str:
    """Name the tensors whose fingerprints differ from the recorded ones. The text is empty if none does."""
    if all(result.metrics.get(key) == row.get(key) for key in ("fingerprint", "tensor_fingerprints")):
        return ""
    gradients, weights = fingerprints.differing(result.metrics["tensor_fingerprints"], row["tensor_fingerprints"])
    differences = []
    if gradients:
        differences.append(f"the gradient of {listed(gradients)}")
    if weights:
        differences.append(f"the updated weights of {listed(weights)}")
    return "; ".join(differences) or "the fingerprint of the weights"


def _difference_beyond_rounding(result: StepResult, row: MetricsRow, is_low_precision: bool) -> str:
    """Say where the loss or the gradient norm is too far from the recorded one. The text is empty if neither is."""
    if not result.is_finite:
        return ""
    tolerances = _LOW_PRECISION_TOLERANCES if is_low_precision else _FP32_TOLERANCES
    differences = []
    for key, allowed in tolerances.items():
        value = getattr(result, key)
        if not math.isclose(value, row[key], rel_tol=allowed):
            differences.append(
                f"{key} was {row[key]:.6g} and is now {value:.6g}, over the {allowed:.0e} allowed for rounding"
            )
    return "; ".join(differences)
