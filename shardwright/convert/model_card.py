"""The README.md of a release."""

import math
import re
from dataclasses import asdict
from typing import Any

import yaml

from shardwright.conf.parse import defaults
from shardwright.conf.schema import Config, as_list
from shardwright.convert.lineage import begun_stages, parent_of, public_name, trained_sources
from shardwright.convert.source import StoredModel
from shardwright.progress import quantity
from shardwright.stored.checkpoint import FOLDER, Checkpoint
from shardwright.stored.metrics import read_metrics

_MOST_ROWS = 20


def model_card(
    stored: StoredModel, architecture: str, name: str, dtype: str, warnings: list[str], library: str = "transformers"
) -> str:
    checkpoint, counters = stored.checkpoint, stored.checkpoint.counters
    parameters = quantity(sum(math.prod(lazy.shape) for lazy in stored.tensors.values()))
    if name == "hf":  # RUN/hf, as a finished run suggests
        name = checkpoint.path.parents[1].name if checkpoint.path.parent.name == FOLDER else architecture
    head = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["shardwright"]}
    base = stored.extras.base_model
    head |= {"base_model": base} if base and counters.step else {}
    parts = [
        f"---\n{yaml.safe_dump(head, sort_keys=False, allow_unicode=True)}---",
        f"# {_as_text(name)}",
        f"A `{architecture}` of {parameters} parameters in {dtype}, for up to {stored.context:,} tokens.",
        *warnings,
    ]
    if stored.extras.is_average:
        parents = checkpoint.extras.parents
        parts += [f"It is the mean of the weights of {len(parents)} models:", _block({"average_of": parents})]
    elif not counters.step:
        parts += ["It was converted by shardwright, without training, from:", _block(_origins(checkpoint.config))]
    else:
        origin = checkpoint.config.init_from
        what = "It was trained"
        if origin or base:
            what = (
                f"It started from the weights of {_as_text(public_name(str(origin or base)))}, and was trained further"
            )
        parts += [
            f"{what} with shardwright for {counters.step:,} steps, on {counters.tokens:,} tokens.",
            "## Losses",
            _losses(checkpoint),
            "## Data",
            _block(_data(checkpoint)),
            "## Recipe",
            "Settings that are not listed have their defaults.",
            _block(_origins(checkpoint.config) | _recipe(checkpoint)),
        ]
        if parent := parent_of(checkpoint):
            parts += ["## Lineage", _block({"started_from": parent})]
    return "\n\n".join(parts) + "\n"


def _as_text(name: str) -> str:
    return re.sub(r"[^\w ./-]|(?<!\w)_", lambda match: f"&#{ord(match[0])};", name)


def _block(values: dict[str, Any]) -> str:
    """Indented, so that nothing in a user's text can end it."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    return "\n".join(f"    {line}" for line in text.splitlines())


def _origins(config: Config) -> dict[str, Any]:
    return {key: public_name(value) for key in ("init_from", "resume_from") if (value := getattr(config, key))}


def _data(checkpoint: Checkpoint) -> dict[str, Any]:
    data = checkpoint.config.data
    sources = trained_sources(checkpoint)
    has_one_blend = not checkpoint.config.stages and len(sources) == len(data.weights or ())
    held_out = f"held out of those, up to about {data.val_fraction:.1%}" if data.val_fraction else "none"
    return {
        "training": sources,
        **({"weights": data.weights} if has_one_blend else {}),
        "validation": [public_name(path) for path in as_list(data.val_path)] or held_out,
        "identity": checkpoint.data,
    }


def _recipe(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a stage may change is listed under each stage, and not for the run."""
    config, stages = checkpoint.config, begun_stages(checkpoint)
    values, usual = asdict(config), defaults(Config)
    recipe: dict[str, Any] = {"recipe": config.recipe, "seed": config.seed}
    for section in ("model", "parallel", "train", "optim"):
        staged = stages[0].get(section, {}) if stages else {}
        recipe[section] = {
            key: value
            for key, value in values[section].items()
            if key not in staged and (section in ("train", "optim") or value != usual[section][key])
        }
    for stage in stages:
        stage["model"] = {key: value for key, value in stage["model"].items() if value != usual["model"][key]}
    return recipe | ({"stages": stages} if stages else {})


def _losses(checkpoint: Checkpoint) -> str:
    step = checkpoint.counters.step
    rows = read_metrics(checkpoint.path.parents[1]) if checkpoint.path.parent.name == FOLDER else []
    rows = [row for row in rows if row["step"] == step or (row["step"] < step and "val_loss" in row)]
    if not rows:
        return "They are not known: the checkpoint was exported apart from its run folder."
    lines = ["In nats a token.", "", "| Step | Training batch | Validation |", "|---|---|---|"]
    shown = rows[:: -math.ceil(len(rows) / _MOST_ROWS)][::-1]
    for row in rows[:1] * (rows[0]["step"] == 0 and shown[0] is not rows[0]) + shown:  # with the baseline
        losses = ("" if row.get(key) is None else f"{row[key]:.4f}" for key in ("loss", "val_loss"))
        lines.append(f"| {row['step']:,} | {' | '.join(losses)} |")
    return "\n".join(lines)
