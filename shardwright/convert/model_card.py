"""Writing the model card, which is the README.md of a release."""

import math
import re
from dataclasses import asdict
from typing import Any

import yaml

from shardwright.conf.parse import defaults
from shardwright.conf.schema import Config, as_list
from shardwright.convert.lineage import begun_stages, parent_of, public_name, run_folder_of, trained_sources
from shardwright.convert.source import StoredModel
from shardwright.progress import quantity
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.metrics import read_metrics

_MAX_LOSS_ROWS = 20


def model_card(
    stored: StoredModel, architecture: str, name: str, dtype: str, warnings: list[str], library: str = "transformers"
) -> str:
    """Return the Markdown of the card for a release whose folder is called `name`."""
    checkpoint = stored.checkpoint
    if name == "hf":  # A finished run suggests RUN/hf as the destination, which would be a poor title.
        run_folder = run_folder_of(checkpoint)
        name = run_folder.name if run_folder else architecture
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["shardwright"]}
    if stored.extras.base_model and checkpoint.counters.step:
        metadata["base_model"] = stored.extras.base_model
    parameters = quantity(sum(math.prod(lazy.shape) for lazy in stored.tensors.values()))
    paragraphs = [
        f"---\n{_as_yaml(metadata)}---",
        f"# {_escape_markdown(name)}",
        f"A `{architecture}` of {parameters} parameters in {dtype}, for up to {stored.context:,} tokens.",
        *warnings,
    ]
    if stored.extras.is_average:
        parents = checkpoint.extras.parents
        paragraphs.append(f"It is the mean of the weights of {len(parents)} models:")
        paragraphs.append(_code_block({"average_of": parents}))
    elif not checkpoint.counters.step:
        paragraphs.append("It was converted by shardwright, without training, from:")
        paragraphs.append(_code_block(_origins(checkpoint.config)))
    else:
        paragraphs += _training_paragraphs(checkpoint, stored.extras.base_model)
    return "\n\n".join(paragraphs) + "\n"


def _training_paragraphs(checkpoint: Checkpoint, base_model: str | None) -> list[str]:
    """Describe the training of a checkpoint: its length, losses, data, settings and lineage."""
    origin = checkpoint.config.init_from or base_model
    if origin:
        opening = f"It started from the weights of {_escape_markdown(public_name(origin))}, and was trained further"
    else:
        opening = "It was trained"
    paragraphs = [
        f"{opening} with shardwright for {checkpoint.counters.step:,} steps, on {checkpoint.counters.tokens:,} tokens.",
        "## Losses",
        _loss_table(checkpoint),
        "## Data",
        _code_block(_data_settings(checkpoint)),
        "## Recipe",
        "Settings that are not listed have their defaults.",
        _code_block(_origins(checkpoint.config) | _recipe_settings(checkpoint)),
    ]
    if parent := parent_of(checkpoint):
        paragraphs += ["## Lineage", _code_block({"started_from": parent})]
    return paragraphs


def _escape_markdown(text: str) -> str:
    return re.sub(r"[^\w ./-]|(?<!\w)_", lambda match: f"&#{ord(match[0])};", text)


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _code_block(values: dict[str, Any]) -> str:
    """Format values as a block of YAML. It is indented and not fenced, so that nothing in a user's text can end it."""
    return "\n".join(f"    {line}" for line in _as_yaml(values).splitlines())


def _origins(config: Config) -> dict[str, Any]:
    origins = {"init_from": config.init_from, "resume_from": config.resume_from}
    origins |= {companion.name: companion.source for companion in config.companions or ()}
    return {key: public_name(origin) for key, origin in origins.items() if origin}


def _data_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    data = checkpoint.config.data
    sources = trained_sources(checkpoint)
    settings: dict[str, Any] = {"training": sources}
    had_one_blend = not checkpoint.config.stages and len(sources) == len(data.weights or ())
    if had_one_blend:
        settings["weights"] = data.weights
    held_out = f"held out of those, up to about {data.val_fraction:.1%}" if data.val_fraction else "none"
    settings["validation"] = [public_name(path) for path in as_list(data.val_path)] or held_out
    settings["identity"] = checkpoint.data
    return settings


def _recipe_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings of the run. Those that a stage may change are listed under every stage instead."""
    config = checkpoint.config
    stages = begun_stages(checkpoint)
    values = asdict(config)
    default_values = defaults(Config)

    def without_defaults(section: str, section_values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section_values.items() if value != default_values[section][key]}

    settings: dict[str, Any] = {"recipe": config.recipe, "seed": config.seed}
    for section in ("model", "parallel", "train", "optim"):
        staged_keys = stages[0].get(section, {}) if stages else {}
        settings[section] = {key: value for key, value in values[section].items() if key not in staged_keys}
    for section in ("model", "parallel"):
        settings[section] = without_defaults(section, settings[section])
    if stages:
        settings["stages"] = [stage | {"model": without_defaults("model", stage["model"])} for stage in stages]
    return settings


def _loss_table(checkpoint: Checkpoint) -> str:
    """Tabulate the losses at the checkpoint's step and at evenly spaced evaluations before it."""
    step = checkpoint.counters.step
    run_folder = run_folder_of(checkpoint)
    rows = read_metrics(run_folder) if run_folder else []
    rows = [row for row in rows if row["step"] == step or (row["step"] < step and "val_loss" in row)]
    if not rows:
        return "They are not known: the checkpoint was exported apart from its run folder."
    stride = math.ceil(len(rows) / _MAX_LOSS_ROWS)
    shown = rows[(len(rows) - 1) % stride :: stride]  # This always includes the last row.
    baseline = rows[0]
    if baseline["step"] == 0 and shown[0] is not baseline:
        shown.insert(0, baseline)
    lines = ["In nats a token.", "", "| Step | Training batch | Validation |", "|---|---|---|"]
    for row in shown:
        losses = ("" if row.get(key) is None else f"{row[key]:.4f}" for key in ("loss", "val_loss"))
        lines.append(f"| {row['step']:,} | {' | '.join(losses)} |")
    return "\n".join(lines)
