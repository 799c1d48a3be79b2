"""SmolLM3: a Llama in which every n-th layer has no RoPE (NoPE)."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA, LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.table import Family, Json, OptionKey, fixed, layer_period


def _rope_flags(num_layers: int, interval: int) -> list[int]:
    """Build the list `no_rope_layers`, which despite its name has 1 for a layer with RoPE and 0 for one without."""
    return [int((layer + 1) % interval > 0) for layer in range(num_layers)]


def _read_config(config: Json) -> Json:
    """Replace the list `no_rope_layers`, which takes precedence, with its interval.

    An irregular list stays in the config, where the family's table refuses it.
    """
    flags = config.get("no_rope_layers")
    interval = layer_period(flags, 0, config.get("no_rope_layer_interval", 4))
    is_regular = isinstance(flags, list) and flags == _rope_flags(len(flags), interval)
    return config | {"no_rope_layer_interval": interval, "no_rope_layers": None if is_regular else flags}


def _write_config(config: Json, model: ModelConfig) -> Json:
    return config | {"no_rope_layers": _rope_flags(model.num_layers, config["no_rope_layer_interval"])}


SMOLLM3 = Family(
    name="smollm3",
    architecture="SmolLM3ForCausalLM",
    prefix="model.",
    keys={
        **LLAMA.keys,
        "num_key_value_heads": OptionKey("num_query_groups", 4),
        "rope_theta": OptionKey("rotary_base", 2e6),
        "tie_word_embeddings": OptionKey("share_embeddings_and_output_weights", True),
        "use_sliding_window": fixed(False),
        "no_rope_layer_interval": OptionKey("global_layer_every"),
        "no_rope_layers": fixed(None),
    },
    links=LLAMA_LINKS,
    options=LLAMA_OPTIONS | {"no_rope_layers": "global"},
    reading=_read_config,
    writing=_write_config,
)
