"""Which runs can be compared, and in what order they come."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.progress import quantity
from shardwright.report.runs import Run


class Group(NamedTuple):
    """Runs of one length that are validated on the same text."""

    title: str  # empty if there is no other group
    runs: list[Run]  # best first
    is_reweighted: bool  # their validation loss is the plain mean of their sources'


def ranked(runs: Iterable[Run]) -> list[Group]:
    """The longest runs come first. Runs that were given one number of tokens count as equally long."""
    runs = list(runs)
    budgets = {run.tokens: run.budget for run in runs if run.budget}
    alike = defaultdict[tuple[int, int, str], list[Run]](list)
    for run in runs:
        alike[run.budget or budgets.get(run.tokens, run.tokens), run.seq_length, run.validation].append(run)
    keys = sorted(alike, key=lambda key: (-key[0], -key[1], min(run.folder for run in alike[key])))
    texts = list(dict.fromkeys(text for tokens, _, text in keys if tokens))
    groups = []
    for tokens, seq_length, text in keys:
        title = "Runs without a record"
        if tokens:
            title = f"Runs of {quantity(tokens)} tokens in sequences of {seq_length:,}"
            title += f", on validation text {texts.index(text) + 1} of {len(texts)}" * (len(texts) > 1)
        groups.append(_group(title * (len(keys) > 1), alike[tokens, seq_length, text]))
    return groups


def plain_mean(losses: Sequence[float | None]) -> float | None:
    finite = [loss for loss in losses if loss is not None]
    return statistics.fmean(finite) if finite and len(finite) == len(losses) else None


def _group(title: str, runs: list[Run]) -> Group:
    """Finished runs first, and then by the last validation loss, or without one by the training loss."""
    is_reweighted = len({run.weights for run in runs if run.source_losses}) > 1
    if is_reweighted:
        runs = [replace(run, val_loss=plain_mean(run.source_losses)) for run in runs]

    def place(run: Run) -> tuple[object, ...]:
        losses = (math.inf if loss is None else loss for loss in (run.val_loss, run.loss))
        return run.state != "finished", *losses, run.folder

    return Group(title, sorted(runs, key=place), is_reweighted)
