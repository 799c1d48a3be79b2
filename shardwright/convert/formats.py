"""Which formats can express a model, so that a user knows before training it. No torch here."""

from collections.abc import Collection
from dataclasses import replace

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, with_sizes
from shardwright.convert.families import FAMILIES
from shardwright.convert.families.gguf import GGUF_FAMILIES, without_idle_window
from shardwright.convert.families.qwen import QWEN
from shardwright.convert.families.table import Family
from shardwright.convert.hf_config import nearest_family, obstacles
from shardwright.convert.megatron.family import MEGATRON


def describe_formats(config: Config, context: int = 0) -> str:
    """A line of a run's summary, about the model that its last stage ends with. `context` is its base model's."""
    model, length = with_sizes(config, 1).model, config.train.seq_length
    for stage in config.stages or ():  # as the user gave them, or spelled out
        model = replace(model, **stage.get("model", {}))
        length = max(length, stage.get("train", {}).get("seq_length", 0))
    if model.arch == "retro":
        return "Formats hf, which only shardwright runs; `convert --base` gives the transformer without retrieval"
    # An export leaves out the layers of multi-token prediction where its format has none.
    model = replace(model, mtp_num_layers=0, mtp_loss_scaling_factor=ModelConfig.mtp_loss_scaling_factor)
    candidates: dict[str, tuple[ModelConfig, Collection[Family]]] = {
        "hf": (model, FAMILIES.values()),
        "gguf": (without_idle_window(model, max(context, length)), GGUF_FAMILIES),
        "megatron": (model, [MEGATRON]),
        "mindspore": (model, [QWEN]),
    }
    nearest = {name: nearest_family(*candidate) for name, candidate in candidates.items()}
    in_the_way = {name: obstacles(candidates[name][0], family) for name, family in nearest.items()}
    possible = [f"hf ({nearest[name].name})" if name == "hf" else name for name in nearest if not in_the_way[name]]
    line = f"Formats exports to {', '.join(possible) or 'no other format'}"
    if not in_the_way["hf"]:
        return line
    return f"{line}. In the way of hf's nearest architecture, {nearest['hf'].name}: {', '.join(in_the_way['hf'])}"
