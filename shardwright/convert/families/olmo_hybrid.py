"""OLMo Hybrid: OLMo 2's attention layers, between pre-norm layers of Gated DeltaNet with negative eigenvalues."""

from itertools import pairwise

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.hybrid import GATED_DELTA_NET_KEYS, LINEAR, convolution_links, every_nth_full
from shardwright.convert.families.olmo2 import OLMO2
from shardwright.convert.families.table import (
    FULL,
    SILU_ONLY,
    ChoiceKey,
    Family,
    Json,
    OptionKey,
    Tensors,
    fixed,
    layer_links,
)
from shardwright.models.mixers.linear_attention import DeltaNetKind
from shardwright.models.spec import model_spec

_LINEAR_ATTENTION = "model.layers.{n}.linear_attn."
# This key is not in config.json. `_read_config` adds it.
_HAS_ROPE = "rope_theta is set"
# Files may also have these names for a layer's norms, which transformers renames when it loads them.
_NORM_SYNONYMS = {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"}


def _read_config(config: Json) -> Json:
    """Fill in the sizes that transformers derives, and take a null RoPE base to mean no positions."""
    derived: Json = {}
    if types := every_nth_full(config.get("num_hidden_layers"), 4):
        derived["layer_types"] = types if FULL in types else [*[LINEAR] * (len(types) - 1), FULL]
    hidden_size = config.get("hidden_size")
    key_heads = config.get("linear_num_key_heads") or config.get("num_attention_heads")
    if type(hidden_size) is int and type(key_heads) is int and key_heads > 0:
        derived["linear_key_head_dim"] = int(0.75 * hidden_size / key_heads)
    derived |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), config.get("num_attention_heads"))
    config = config | {key: value for key, value in derived.items() if config.get(key) is None}
    if config.get("linear_value_head_dim") is None and type(config.get("linear_key_head_dim")) is int:
        config["linear_value_head_dim"] = 2 * config["linear_key_head_dim"]

    rope = config.get("rope_scaling") or config.get("rope_parameters")
    base = (config | rope if isinstance(rope, dict) else config).get("rope_theta", ModelConfig.rotary_base)
    if base is not None:
        return config | {_HAS_ROPE: True}
    return {key: value for key, value in config.items() if not key.startswith("rope_")} | {_HAS_ROPE: False}


def _write_config(config: Json, model: ModelConfig) -> Json:
    written = {key: value for key, value in config.items() if key != _HAS_ROPE}
    return written if config[_HAS_ROPE] else written | {"rope_theta": None}


def _respell(tensors: Tensors, model: ModelConfig) -> Tensors:
    """Rename the norms, and cut the convolutions at their true sizes. transformers saves them in equal thirds."""
    from shardwright.convert.tensors import concat_rows

    tensors = {
        ".".join(_NORM_SYNONYMS.get(word, word) for word in name.split(".")): tensor for name, tensor in tensors.items()
    }
    for layer in model_spec(model).layers:
        names = [f"{_LINEAR_ATTENTION.format(n=layer.number)}{part}_conv1d.weight" for part in "qkv"]
        if isinstance(layer.mixer, DeltaNetKind) and all(name in tensors for name in names):
            shape = layer.mixer.shape(layer.model)
            whole = concat_rows([tensors[name] for name in names])
            cuts = [0, shape.key_width, 2 * shape.key_width, 2 * shape.key_width + shape.value_width]
            if whole.shape[0] == cuts[-1]:
                tensors |= {name: whole.row_slice(*rows) for name, rows in zip(names, pairwise(cuts), strict=True)}
    return tensors


OLMO_HYBRID = Family(
    name="olmo_hybrid",
    architecture="OlmoHybridForCausalLM",
    prefix="model.",
    keys={
        **OLMO2.keys,
        **GATED_DELTA_NET_KEYS,
        "hidden_act": SILU_ONLY,  # It is the convolution's activation too.
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-6),
        "linear_use_gate": fixed(True),
        "linear_allow_neg_eigval": OptionKey("linear.allow_negative_eigenvalues", True),
        _HAS_ROPE: ChoiceKey(
            {True: {"position_embedding_type": "rope"}, False: {"position_embedding_type": "none"}}, True
        ),
    },
    links=(
        *OLMO2.links,
        *convolution_links(_LINEAR_ATTENTION, "q_conv1d k_conv1d v_conv1d"),
        *layer_links(
            _LINEAR_ATTENTION,
            {
                "attention.qkvz": "q_proj k_proj v_proj g_proj",
                "attention.beta_and_decay": "b_proj a_proj",
                "attention.log_decay_rate": "A_log",
                "attention.decay_bias": "dt_bias",
                "attention.norm": "o_norm",
                "attention.out_proj": "o_proj",
            },
        ),
    ),
    options=OLMO2.options,
    linear_layer={
        "attention": "gated_delta_net",
        "transformer_block_type": "pre_ln",
        "options": {"norm_epsilon": 1e-5},
    },
    requires=("layer_pattern",),
    reading=_read_config,
    writing=_write_config,
    respelling=_respell,
)
