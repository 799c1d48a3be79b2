"""OLMo 2: norms on what each sublayer adds, and on all heads' queries and keys together."""

from shardwright.convert.families.llama import LLAMA_KEYS, LLAMA_LINKS, LLAMA_STYLE
from shardwright.convert.families.table import Family, Key, layer, only

OUTPUT_NORMS = layer(
    "model.layers.{n}.",
    {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"},
)
OLMO2 = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    "model.",
    {**LLAMA_KEYS, "rms_norm_eps": Key("layernorm_epsilon", 1e-5), "attention_bias": only(False)},
    LLAMA_LINKS + OUTPUT_NORMS,
    LLAMA_STYLE | {"transformer_block_type": "reordered_norm", "qk_layernorm": True, "qk_layernorm_across_heads": True},
)
