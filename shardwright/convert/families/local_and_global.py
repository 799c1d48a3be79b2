"""The config.json of families whose local layers have a window and RoPE settings of their own."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.table import FULL, SLIDING, Json, layer_period, layer_types

# This key is not in config.json. `read_local_and_global` adds it, and error messages quote it.
LOCAL_SCALING = f"rope_parameters.{SLIDING}.rope_type"


def read_local_and_global(config: Json, usual_period: int) -> Json:
    """Derive the pattern of windows from `layer_types`, and flatten RoPE settings that transformers 5 nests by type."""
    config = config | {"sliding_window_pattern": layer_period(config.get("layer_types"), FULL, usual_period)}
    by_type = config.get("rope_parameters")
    if not isinstance(by_type, dict) or not all(isinstance(by_type.get(kind), dict) for kind in (FULL, SLIDING)):
        return config
    local_rope = by_type[SLIDING]
    scaling = config.get("rope_scaling") or {}
    global_rope = by_type[FULL] | (scaling if isinstance(scaling, dict) else {"rope_type": scaling})
    if "rope_theta" in local_rope:
        config["rope_local_base_freq"] = local_rope["rope_theta"]
    return config | {
        "rope_scaling": None,
        "rope_parameters": global_rope,
        LOCAL_SCALING: local_rope.get("rope_type", "default"),
    }


def write_local_and_global(config: Json, model: ModelConfig) -> Json:
    """Add `layer_types`, and drop the key that only `read_local_and_global` makes."""
    return {key: value for key, value in config.items() if key != LOCAL_SCALING} | {"layer_types": layer_types(model)}
