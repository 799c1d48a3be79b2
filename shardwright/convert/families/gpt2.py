"""GPT-2, and GPT-NeoX."""

from shardwright.convert.families.table import PLAIN, SCALING, SIZES, Choice, Family, Json, Key, Link, layer, only

GPT2_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _without_aliases(config: Json) -> Json:
    config = {key: config[alias] for key, alias in GPT2_ALIASES.items() if alias in config} | config
    is_usual = config.get("n_inner") is None and type(config.get("n_embd")) is int
    return config | {"n_inner": 4 * config["n_embd"]} if is_usual else config


GPT2_LAYER = {
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn attn.c_attn attn.c_attn",
    "attention.proj": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}
GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    "transformer.",
    {
        "vocab_size": Key("vocab_size"),
        "n_embd": Key("hidden_size"),
        "n_inner": Key("ffn_hidden_size"),
        "n_layer": Key("num_layers"),
        "n_head": Key("num_attention_heads"),
        "n_positions": Key("max_position_embeddings", 1024),
        "activation_function": Choice(PLAIN, "gelu_new"),
        "layer_norm_epsilon": Key("layernorm_epsilon", 1e-5),
        "tie_word_embeddings": Key("share_embeddings_and_output_weights", True),
        "attn_pdrop": Key("attention_dropout", 0.1),
        "embd_pdrop": Key("hidden_dropout", 0.1),
        "resid_pdrop": Key("hidden_dropout", 0.1),
        "scale_attn_weights": Key("normalize_attention_scores", True),
        "scale_attn_by_inverse_layer_idx": only(False),
        "add_cross_attention": only(False),
    },
    (
        Link("embedding.words", "transformer.wte"),
        Link("embedding.positions", "transformer.wpe.weight"),
        Link("decoder.final_norm", "transformer.ln_f"),
        Link("output", "lm_head"),
        *layer("transformer.h.{n}.", GPT2_LAYER, transposed=True),
    ),
    buffers=r".*\.attn\.(masked_)?bias",
    heads_divide_hidden=True,
    reading=_without_aliases,
)
GPT_NEOX = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    "gpt_neox.",
    {
        **SIZES,
        **SCALING,
        "hidden_act": Choice(PLAIN, "gelu"),
        "hidden_dropout": Key("hidden_dropout", 0.0),
        "layer_norm_eps": Key("layernorm_epsilon", 1e-5),
        "rotary_emb_base": Key("rotary_base", 10000.0),
        "rotary_pct": Key("rotary_percentage", 0.25),
        "use_parallel_residual": Choice(
            {True: {"transformer_block_type": "parallel"}, False: {"transformer_block_type": "pre_ln"}}, True
        ),
        "attention_bias": only(True),
    },
    (
        Link("embedding.words", "gpt_neox.embed_in"),
        Link("decoder.final_norm", "gpt_neox.final_layer_norm"),
        Link("output", "embed_out"),
        *layer(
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
    {"position_embedding_type": "rope"},
    buffers=r".*\.(attention\.(masked_)?bias|rotary_emb\.inv_freq)",
    heads_divide_hidden=True,
)
