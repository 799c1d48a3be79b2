"""SmolLM3: a Llama in which every few layers one has no RoPE (NoPE)."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA, LLAMA_LINKS, LLAMA_STYLE
from shardwright.convert.families.table import Family, Json, Key, only, period


def _has_rope(layers: int, interval: int) -> list[int]:
    return [int((number + 1) % interval > 0) for number in range(layers)]


def _reading(config: Json) -> Json:
    """The list counts where there is one. One that has no interval stays, and is refused."""
    listed = config.get("no_rope_layers")
    interval = period(listed, 0, config.get("no_rope_layer_interval", 4))
    has_interval = isinstance(listed, list) and listed == _has_rope(len(listed), interval)
    return config | {"no_rope_layer_interval": interval, "no_rope_layers": None if has_interval else listed}


def _writing(config: Json, model: ModelConfig) -> Json:
    return config | {"no_rope_layers": _has_rope(model.num_layers, config["no_rope_layer_interval"])}


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    "model.",
    {
        **LLAMA.keys,
        "num_key_value_heads": Key("num_query_groups", 4),
        "rope_theta": Key("rotary_base", 2e6),
        "tie_word_embeddings": Key("share_embeddings_and_output_weights", True),
        "use_sliding_window": only(False),
        "no_rope_layer_interval": Key("global_layer_every"),
        "no_rope_layers": only(None),
    },
    LLAMA_LINKS,
    LLAMA_STYLE | {"no_rope_layers": "global"},
    reading=_reading,
    writing=_writing,
)
