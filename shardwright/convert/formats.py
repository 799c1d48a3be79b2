"""Telling a user, before training, which formats can express the model. This module does not import torch."""

from dataclasses import replace

from shardwright.conf.schema import Config, with_sizes
from shardwright.convert.families import FAMILIES
from shardwright.convert.families.qwen import QWEN
from shardwright.convert.gguf_limits import fits_gguf
from shardwright.convert.hf_config import can_express, nearest_family, obstacles, without_mtp_layers
from shardwright.convert.megatron.family import MEGATRON
from shardwright.models.spec import model_spec


def describe_formats(config: Config, context: int = 0) -> str:
    """Return the line of a run's summary that says which formats can express the model that the run ends with.

    `context` is the context length of the model that the run starts from.
    """
    model = with_sizes(config.merged(), 1).model
    context = max(context, config.train.seq_length)
    for stage in config.stages or ():  # They may be as the user gave them, or have all their keys filled in.
        model = replace(model, **stage.get("model", {}))
        context = max(context, stage.get("train", {}).get("seq_length", 0))
    if model_spec(model).retrieval_layers:
        return "Formats hf, which only shardwright runs; `convert --base` gives the transformer without retrieval"
    # An export leaves out the layers of multi-token prediction where its format has none.
    model = without_mtp_layers(model)

    hf_family = nearest_family(model, FAMILIES.values())
    hf_obstacles = obstacles(model, hf_family)
    is_possible = {
        f"hf ({hf_family.name})": not hf_obstacles,
        "gguf": fits_gguf(model, context),
        "megatron": can_express(model, [MEGATRON]),
        "mindspore": can_express(model, [QWEN]),
    }
    is_possible["peft"] = config.base is not None and not hf_obstacles
    formats = ", ".join(name for name, possible in is_possible.items() if possible)
    line = f"Formats exports to {formats or 'no other format'}"
    if hf_obstacles:
        line += f". In the way of hf's nearest architecture, {hf_family.name}: {', '.join(hf_obstacles)}"
    return line
