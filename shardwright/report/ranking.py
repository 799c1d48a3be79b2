"""Grouping the runs that can be compared, and ranking them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.progress import quantity
from shardwright.report.runs import RunSummary


class RunGroup(NamedTuple):
    """Runs of the same length that are validated on the same text."""

    title: str  # This is empty if there is only one group.
    runs: list[RunSummary]  # The best run comes first.
    # This is true if each run's validation loss has been replaced with the plain mean over its sources.
    is_reweighted: bool


class _GroupKey(NamedTuple):
    """What runs must have in common to be compared."""

    tokens: int
    seq_length: int
    validation_digest: str
    is_validated: bool


def rank_runs(runs: Iterable[RunSummary]) -> list[RunGroup]:
    """Group and rank runs, the longest first. Runs that were given the same number of tokens count as equally long."""
    runs = list(runs)
    budget_by_tokens = {run.plan.tokens: run.plan.token_budget for run in runs if run.plan.token_budget}
    comparable: dict[_GroupKey, list[RunSummary]] = defaultdict(list)
    for run in runs:
        tokens = run.plan.token_budget or budget_by_tokens.get(run.plan.tokens, run.plan.tokens)
        comparable[_GroupKey(tokens, run.plan.seq_length, run.plan.validation_digest, run.plan.is_validated)].append(
            run
        )
    keys = sorted(
        comparable, key=lambda key: (-key.tokens, -key.seq_length, min(str(run.folder) for run in comparable[key]))
    )
    return [_ranked_group(_title(key, keys) if len(keys) > 1 else "", comparable[key]) for key in keys]


def _title(key: _GroupKey, all_keys: list[_GroupKey]) -> str:
    if not key.tokens:
        return "Runs without a record"
    title = f"Runs of {quantity(key.tokens)} tokens in sequences of {key.seq_length:,}"
    if not key.is_validated:
        title += ", without validation"
    alike = [other for other in all_keys if other.tokens and other.is_validated == key.is_validated]
    digests = list(dict.fromkeys(other.validation_digest for other in alike))
    if len(digests) > 1:
        role = "validation" if key.is_validated else "training"
        title += f", on {role} text {digests.index(key.validation_digest) + 1} of {len(digests)}"
    return title


def plain_mean(losses: Sequence[float | None]) -> float | None:
    """Return the unweighted mean of the losses, or None if there are none or one of them is missing."""
    finite = [loss for loss in losses if loss is not None]
    return statistics.fmean(finite) if finite and len(finite) == len(losses) else None


def _ranked_group(title: str, runs: list[RunSummary]) -> RunGroup:
    """Sort finished runs first, then by the last validation loss, and without one by the training loss."""
    is_reweighted = len({run.plan.validation_weights for run in runs if run.source_losses}) > 1
    if is_reweighted:
        runs = [replace(run, val_loss=plain_mean(run.source_losses)) for run in runs]

    def sort_key(run: RunSummary) -> tuple[object, ...]:
        losses = (math.inf if loss is None else loss for loss in (run.val_loss, run.loss))
        return run.state != "finished", *losses, run.folder

    return RunGroup(title, sorted(runs, key=sort_key), is_reweighted)
