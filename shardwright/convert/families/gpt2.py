"""GPT-2 and GPT-NeoX."""

from shardwright.convert.families.table import (
    COMMON_KEYS,
    PLAIN_ACTIVATIONS,
    ROPE_SCALING_KEYS,
    ChoiceKey,
    Family,
    Json,
    Link,
    OptionKey,
    fixed,
    layer_links,
)

# transformers also accepts the usual names for these keys of GPT-2's config.json.
GPT2_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _read_gpt2_config(config: Json) -> Json:
    """Fill in absent keys from their aliases, and a null `n_inner` with four times the hidden size."""
    config = {key: config[alias] for key, alias in GPT2_ALIASES.items() if alias in config} | config
    if config.get("n_inner") is None and type(config.get("n_embd")) is int:
        config["n_inner"] = 4 * config["n_embd"]
    return config


GPT2_LAYER = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn attn.c_attn attn.c_attn",
    "attention.proj": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}
GPT2 = Family(
    name="gpt2",
    architecture="GPT2LMHeadModel",
    prefix="transformer.",
    keys={
        "vocab_size": OptionKey("vocab_size"),
        "n_embd": OptionKey("hidden_size"),
        "n_inner": OptionKey("ffn_hidden_size"),
        "n_layer": OptionKey("num_layers"),
        "n_head": OptionKey("num_attention_heads"),
        "n_positions": OptionKey("max_position_embeddings", 1024),
        "activation_function": ChoiceKey(PLAIN_ACTIVATIONS, "gelu_new"),
        "layer_norm_epsilon": OptionKey("layernorm_epsilon", 1e-5),
        "tie_word_embeddings": OptionKey("share_embeddings_and_output_weights", True),
        "attn_pdrop": OptionKey("attention_dropout", 0.1),
        "embd_pdrop": OptionKey("hidden_dropout", 0.1),
        "resid_pdrop": OptionKey("hidden_dropout", 0.1),
        "scale_attn_weights": OptionKey("normalize_attention_scores", True),
        "scale_attn_by_inverse_layer_idx": fixed(False),
        "add_cross_attention": fixed(False),
    },
    links=(
        Link("embedding.words", "transformer.wte"),
        Link("embedding.positions", "transformer.wpe.weight"),
        Link("decoder.final_norm", "transformer.ln_f"),
        Link("output", "lm_head"),
        *layer_links("transformer.h.{n}.", GPT2_LAYER, transposed=True),
    ),
    buffers=r".*\.attn\.(masked_)?bias",
    heads_divide_hidden=True,
    reading=_read_gpt2_config,
)
GPT_NEOX = Family(
    name="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    prefix="gpt_neox.",
    keys={
        **COMMON_KEYS,
        **ROPE_SCALING_KEYS,
        "hidden_act": ChoiceKey(PLAIN_ACTIVATIONS, "gelu"),
        "hidden_dropout": OptionKey("hidden_dropout", 0.0),
        "layer_norm_eps": OptionKey("layernorm_epsilon", 1e-5),
        "rotary_emb_base": OptionKey("rotary_base", 10000.0),
        "rotary_pct": OptionKey("rotary_percentage", 0.25),
        "use_parallel_residual": ChoiceKey(
            {True: {"transformer_block_type": "parallel"}, False: {"transformer_block_type": "pre_ln"}}, True
        ),
        "attention_bias": fixed(True),
    },
    links=(
        Link("embedding.words", "gpt_neox.embed_in"),
        Link("decoder.final_norm", "gpt_neox.final_layer_norm"),
        Link("output", "embed_out"),
        *layer_links(
            "gpt_neox.layers.{n}.",
            {
                "attention_norm": "input_layernorm",
                "attention.qkv": "attention.query_key_value",
                "attention.proj": "attention.dense",
                "mlp_norm": "post_attention_layernorm",
                "mlp.fc1": "mlp.dense_h_to_4h",
                "mlp.fc2": "mlp.dense_4h_to_h",
            },
        ),
    ),
    options={"position_embedding_type": "rope"},
    buffers=r".*\.(attention\.(masked_)?bias|rotary_emb\.inv_freq)",
    heads_divide_hidden=True,
)
