"""Gemma 3's text model: norms around each sublayer, and local layers with a window and a RoPE base of their own."""

from shardwright.convert.families.llama import LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.local_and_global import LOCAL_SCALING, read_local_and_global, write_local_and_global
from shardwright.convert.families.olmo2 import OUTPUT_NORM_LINKS
from shardwright.convert.families.table import (
    COMMON_KEYS,
    GATED_ACTIVATIONS,
    ChoiceKey,
    Family,
    OptionKey,
    fixed,
    layer_links,
    rope_scaling_keys,
)

GEMMA3 = Family(
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    prefix="model.",
    keys={
        **COMMON_KEYS,
        **rope_scaling_keys("linear"),
        # Beside a vision tower, the published configs leave out whatever has its default.
        "vocab_size": OptionKey("vocab_size", 262208),
        "num_attention_heads": OptionKey("num_attention_heads", 8),
        "tie_word_embeddings": OptionKey("share_embeddings_and_output_weights", True),
        "num_key_value_heads": OptionKey("num_query_groups", 4),
        "head_dim": OptionKey("kv_channels", 256),
        "query_pre_attn_scalar": OptionKey("query_pre_attn_scalar", 256),
        "hidden_activation": ChoiceKey(GATED_ACTIVATIONS, "gelu_pytorch_tanh"),
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-6),
        "sliding_window": OptionKey("sliding_window", 4096),
        "sliding_window_pattern": OptionKey("global_layer_every"),
        "rope_theta": OptionKey("rotary_base", 1e6),
        "rope_local_base_freq": OptionKey("local_rotary_base", 10000.0),
        LOCAL_SCALING: fixed("default"),
        "partial_rotary_factor": fixed(1.0),
        "attention_bias": fixed(False),
        "attn_logit_softcapping": fixed(None),
        "final_logit_softcapping": OptionKey("final_logit_softcapping"),
        "use_bidirectional_attention": ChoiceKey({False: {}, None: {}}, False),
    },
    links=LLAMA_LINKS + OUTPUT_NORM_LINKS + layer_links("model.layers.{n}.", {"mlp_norm": "pre_feedforward_layernorm"}),
    options=LLAMA_OPTIONS
    | {
        "normalization": "rmsnorm1p",
        "transformer_block_type": "sandwich_norm",
        "qk_layernorm": True,
        "scale_embedding": True,
    },
    requires=("sliding_window", "global_layer_every", "local_rotary_base"),
    heads_divide_hidden=True,
    reading=lambda config: read_local_and_global(config, config.get("sliding_window_pattern", 6)),
    writing=write_local_and_global,
)
