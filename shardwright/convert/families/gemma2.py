"""Gemma 2: norms around each sublayer, a window in every other layer, and soft-capped logits."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.gemma3 import GEMMA3
from shardwright.convert.families.table import (
    FULL,
    Family,
    Json,
    OptionKey,
    layer_period,
    layer_types,
    rope_scaling_keys,
)

# This key is not in config.json. `_read_config` adds it, and error messages quote it.
_PERIOD = "the period of layer_types"


def _read_config(config: Json) -> Json:
    return config | {_PERIOD: layer_period(config.get("layer_types"), FULL, 2)}


def _write_config(config: Json, model: ModelConfig) -> Json:
    return {key: value for key, value in config.items() if key != _PERIOD} | {"layer_types": layer_types(model)}


GEMMA2 = Family(
    name="gemma2",
    architecture="Gemma2ForCausalLM",
    prefix="model.",
    keys={
        **{key: rule for key, rule in GEMMA3.keys.items() if not key.startswith(("rope_", "sliding_window_pattern"))},
        **rope_scaling_keys(),
        "vocab_size": OptionKey("vocab_size", 256000),
        "rope_theta": OptionKey("rotary_base", 10000.0),
        _PERIOD: OptionKey("global_layer_every"),
        "attn_logit_softcapping": OptionKey("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": OptionKey("final_logit_softcapping", 30.0),
    },
    links=GEMMA3.links,
    options={**GEMMA3.options, "qk_layernorm": False},
    requires=("sliding_window", "global_layer_every"),
    heads_divide_hidden=True,
    reading=_read_config,
    writing=_write_config,
)
