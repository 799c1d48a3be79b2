"""Reading how long a run is planned to be and what it is validated on, which decide what it can be compared with.

Both come from the run folder's record of stretches. A stretch is a range of steps with the same data and settings.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

from shardwright.conf.stages import describe_stage
from shardwright.data.tokenizer import load_tokenizer
from shardwright.errors import UserError
from shardwright.store.url_path import AnyPath
from shardwright.stored.migrations.configs import stored_train_config
from shardwright.stored.stretches import DATA, read_stretches

Json = dict[str, Any]


@dataclass(frozen=True)
class RunPlan:
    """A run as its latest start has planned it. The defaults stand for a run without a record."""

    tokens: int = 0
    token_budget: int | None = None
    """The number of tokens that was asked for, which `tokens` rounds up to whole steps."""
    seq_length: int = 0
    validation_digest: str = ""
    """A digest that is equal for runs which are validated on the same tokens, or else trained on the same."""
    is_validated: bool = True
    validation_weights: tuple[Fraction, ...] = ()
    """The weights of the sources in `val_loss`."""
    stage_starts: tuple[tuple[int, str], ...] = ()
    """For each stage but the first, the step after which it begins, and its description."""


def read_plan(folder: AnyPath, settings: dict[str, str]) -> RunPlan:
    """Read the plan of the run in `folder`, whose config has these `settings`."""
    try:
        stretches = read_stretches(folder)
        return _plan_from_stretches(stretches, folder, settings) if stretches else RunPlan()
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{folder / DATA} is damaged ({error}). Restore it from a copy.") from None


def _plan_from_stretches(stretches: list[Json], folder: AnyPath, settings: dict[str, str]) -> RunPlan:
    train = stretches[-1]["train"]
    stages = stretches[-1].get("config", {}).get("stages") or []
    sources = sorted(_validated_sources(stretches, stages), key=lambda source: source["identity"])
    validation: list[object]
    has_val_path = settings.get("data.val_path", "null") != "null"
    if not has_val_path:
        # The ranges that are trained on determine what is held out.
        validation = [(source["identity"], source["ranges"]) for source in sources]
        total_weight = sum(source["weight"] for source in sources)
        weights = tuple(Fraction(source["weight"], total_weight) for source in sources)
    else:
        data_settings = [settings.get(f"data.{key}") for key in ("val_path", "val_tokens", "text_field")]
        validation = [data_settings, load_tokenizer(str(folder.absolute())).digest]
        weights = ()
    tokens = _planned_tokens(stretches)
    return RunPlan(
        tokens=tokens,
        token_budget=_token_budget(stages or [{"tokens": train.get("tokens"), "train": train}], tokens),
        seq_length=train["seq_length"],
        validation_digest=hashlib.sha256(json.dumps(validation).encode()).hexdigest(),
        is_validated=has_val_path or float(settings.get("data.val_fraction", 1)) > 0,
        validation_weights=weights,
        stage_starts=tuple(
            (sum(earlier["steps"] for earlier in stages[:number]), describe_stage(stages[number], number))
            for number in range(1, len(stages))
        ),
    )


def _validated_sources(stretches: list[Json], stages: list[Json]) -> list[Json]:
    """Return the sources of the first stage with their weights in `val_loss`, and the later ones with the weight 0."""
    first_stage_end = stages[0]["steps"] if stages else math.inf
    num_in_first_stage = max(sum(stretch["first_step"] <= first_stage_end for stretch in stretches), 1)
    sources = list(stretches[num_in_first_stage - 1]["sources"])
    for stretch in stretches[num_in_first_stage:]:
        for source in stretch["sources"]:
            if all(source["identity"] != earlier["identity"] for earlier in sources):
                sources.append(source | {"weight": 0})
    return sources


def _planned_tokens(stretches: list[Json]) -> int:
    """Count the tokens of the whole run, up to the step at which its latest stretch is to end."""
    # A fork's origin is taken to have had the fork's first sequence length.
    tokens = stretches[0]["first_sample"] * stretches[0]["train"]["seq_length"]
    for stretch, following in pairwise(stretches):
        tokens += (following["first_sample"] - stretch["first_sample"]) * stretch["train"]["seq_length"]
    latest = stretches[-1]
    train = stored_train_config(latest["train"])
    samples = train.samples_through(latest["train"]["steps"]) - train.samples_through(latest["first_step"] - 1)
    return tokens + samples * latest["train"]["seq_length"]


def _token_budget(stages: list[Json], tokens: int) -> int | None:
    """Return the sum of the stages' lengths in tokens, if all have one and the run's `tokens` only round it up."""
    if not all(stage.get("tokens") for stage in stages):
        return None
    budget: int = sum(stage["tokens"] for stage in stages)
    rounding = sum(stage["train"]["global_batch_size"] * stage["train"]["seq_length"] for stage in stages)
    return budget if 0 <= tokens - budget < rounding else None
