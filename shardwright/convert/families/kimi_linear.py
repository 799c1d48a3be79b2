"""Kimi Linear: KDA, with MLA without positions in about every fourth layer, and DeepSeek-V3's routing."""

import re

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.deepseek_v3 import DEEPSEEK_V3, MLA_LINKS
from shardwright.convert.families.hybrid import LAYER_TYPES, LINEAR, convolution_links
from shardwright.convert.families.llama import LLAMA_LINKS
from shardwright.convert.families.table import (
    COMMON_KEYS,
    FULL,
    SILU_ONLY,
    Family,
    Json,
    OptionKey,
    fixed,
    layer_links,
    layer_period,
)

_ATTENTION = "model.layers.{n}.self_attn."
_NESTED = "linear_attn_config"
_DENSE_MLP = re.compile(r"\.block_sparse_moe\.(\w+_proj\.)")
# The published config.json has the names on the left, and transformers prefers them to its own on the right.
_PUBLISHED_NAMES = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
_NESTED_NAMES = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def _mlp_layer_types(num_layers: int, dense_layers: int) -> list[str]:
    return ["dense" if layer < dense_layers else "sparse" for layer in range(num_layers)]


def _read_config(config: Json) -> Json:
    """Respell the published keys as transformers' own. An irregular `mlp_layer_types` stays, and is refused."""
    nested = config[_NESTED] if isinstance(config.get(_NESTED), dict) else {}
    config = config | {own: config[name] for name, own in _PUBLISHED_NAMES.items() if name in config}
    config |= {key: nested[key] for key in ("gate_lower_bound", "use_full_rank_gate") if key in nested}
    config |= {own: nested[name] for name, own in _NESTED_NAMES.items() if name in nested}
    if config.get("num_key_value_heads", 32) is None:
        config["num_key_value_heads"] = config.get("num_attention_heads")

    num_layers = config.get("num_hidden_layers")
    if config.get("layer_types") is None and type(num_layers) is int:
        full_layers = nested.get("full_attn_layers")  # These count from 1.
        if not isinstance(full_layers, list):
            full_layers = list(range(5, num_layers + 1, 4))
        config["layer_types"] = [FULL if layer + 1 in full_layers else LINEAR for layer in range(num_layers)]
    if isinstance(types := config.get("mlp_layer_types"), list):
        dense_layers = layer_period(types, "sparse", 0) - 1
        is_regular = types == _mlp_layer_types(len(types), dense_layers)
        config |= {"first_k_dense_replace": dense_layers, "mlp_layer_types": None if is_regular else types}
    return config


def _write_config(config: Json, model: ModelConfig) -> Json:
    """Add the published spelling, which other readers than transformers need."""
    numbered = list(enumerate(config["layer_types"], 1))
    nested = {name: config[own] for name, own in _NESTED_NAMES.items()} | {
        "full_attn_layers": [number for number, kind in numbered if kind == FULL],
        "kda_layers": [number for number, kind in numbered if kind == LINEAR],
    }
    published = {name: config[own] for name, own in _PUBLISHED_NAMES.items()}
    mlp_layer_types = _mlp_layer_types(model.num_layers, config["first_k_dense_replace"])
    return config | published | {_NESTED: nested, "mlp_layer_types": mlp_layer_types}


KIMI_LINEAR = Family(
    name="kimi_linear",
    architecture="KimiLinearForCausalLM",
    prefix="model.",
    keys={
        **COMMON_KEYS,
        **{key: rule for key, rule in DEEPSEEK_V3.keys.items() if key.endswith(("_rank", "_head_dim"))},
        "q_lora_rank": OptionKey("options.q_lora_rank"),
        "num_key_value_heads": OptionKey("num_attention_heads", 32),
        "mla_use_nope": fixed(True),
        "attention_bias": fixed(False),
        "hidden_act": SILU_ONLY,  # It is the convolution's activation too.
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-5),
        "layer_types": OptionKey(LAYER_TYPES),
        "linear_num_heads": OptionKey("linear.num_heads", 32),
        "linear_head_dim": OptionKey("linear.head_dim", 128),
        "linear_conv_kernel_dim": OptionKey("linear.conv_kernel_size", 4),
        "gate_lower_bound": fixed(None),
        "use_full_rank_gate": fixed(False),
        "first_k_dense_replace": OptionKey("moe_dense_layers", 1),
        "mlp_layer_types": fixed(None),
        "moe_layer_freq": fixed(1),
        "moe_router_activation_func": fixed("sigmoid"),
        "num_local_experts": OptionKey("num_moe_experts", 256),
        "n_shared_experts": OptionKey("moe_shared_experts", 1),
        "moe_intermediate_size": OptionKey("moe_ffn_hidden_size", 1024),
        "num_experts_per_tok": OptionKey("moe_top_k", 8),
        "n_group": OptionKey("moe_groups", 1),
        "topk_group": OptionKey("moe_top_groups", 1),
        "norm_topk_prob": OptionKey("moe_renormalize", True),
        "routed_scaling_factor": OptionKey("moe_scaling_factor", 2.446),
    },
    links=(
        *LLAMA_LINKS,
        *MLA_LINKS,
        *convolution_links(_ATTENTION, "q_conv1d k_conv1d v_conv1d"),
        *layer_links(_ATTENTION, {"attention.log_decay_rate": "A_log"}, reshape=lambda heads: (1, 1, heads, 1)),
        *layer_links(
            _ATTENTION,
            {
                "attention.beta": "b_proj",
                "attention.decay_down": "f_a_proj",
                "attention.decay_up": "f_b_proj",
                "attention.decay_bias": "dt_bias",
                "attention.gate_down": "g_a_proj",
                "attention.gate_up": "g_b_proj",
                "attention.norm": "o_norm",
                "attention.out_proj": "o_proj",
            },
        ),
        *layer_links(
            "model.layers.{n}.block_sparse_moe.",
            {
                "mlp.router": "gate",
                "mlp.router.expert_bias": "gate.e_score_correction_bias",
                "mlp.experts.fc1": "experts.{e}.w3 experts.{e}.w1",
                "mlp.experts.fc2": "experts.{e}.w2",
                "mlp.shared.fc1": "shared_experts.up_proj shared_experts.gate_proj",
                "mlp.shared.fc2": "shared_experts.down_proj",
            },
        ),
    ),
    options={**DEEPSEEK_V3.options, "position_embedding_type": "none"},
    linear_layer={"attention": "kda"},
    requires=("layer_pattern", "moe_shared_experts"),
    reading=_read_config,
    writing=_write_config,
    # transformers saves the dense layers' MLPs under the name that the published files have only for MoE layers.
    respelling=lambda tensors, _: {_DENSE_MLP.sub(r".mlp.\1", name): tensor for name, tensor in tensors.items()},
)
