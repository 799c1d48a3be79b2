"""OLMo 3: OLMo 2 with a window in three layers of four. RoPE scaling acts only in the other layers."""

from dataclasses import replace

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.local_and_global import LOCAL_SCALING, read_local_and_global, write_local_and_global
from shardwright.convert.families.olmo2 import OLMO2
from shardwright.convert.families.table import FULL, SLIDING, Json, OptionKey, fixed

_ROPE_BASE = 500000.0


def _write_config(config: Json, model: ModelConfig) -> Json:
    """Give the RoPE settings by type of layer too. transformers 5 ignores the flat base in the local layers."""
    config = write_local_and_global(config, model)
    del config["sliding_window_pattern"]
    config["rope_parameters"] = {
        FULL: {"rope_type": "default", "rope_theta": config["rope_theta"], **(config["rope_scaling"] or {})},
        SLIDING: {"rope_type": "default", "rope_theta": config.pop("rope_local_base_freq")},
    }
    return config


OLMO3 = replace(
    OLMO2,
    name="olmo3",
    architecture="Olmo3ForCausalLM",
    keys={
        **OLMO2.keys,
        "sliding_window": OptionKey("sliding_window", 4096),
        "sliding_window_pattern": OptionKey("global_layer_every"),
        "rope_theta": OptionKey("rotary_base", _ROPE_BASE),
        "rope_local_base_freq": OptionKey("local_rotary_base", _ROPE_BASE),
        LOCAL_SCALING: fixed("default"),
    },
    requires=("sliding_window", "global_layer_every", "local_rotary_base"),
    reading=lambda config: read_local_and_global(config, usual_period=4),
    writing=_write_config,
)
