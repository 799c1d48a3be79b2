"""OLMo 2: norms on the sublayers' outputs, and a QK norm across all heads."""

from shardwright.convert.families.llama import LLAMA_KEYS, LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.table import Family, OptionKey, fixed, layer_links

OUTPUT_NORM_LINKS = layer_links(
    "model.layers.{n}.",
    {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"},
)
OLMO2 = Family(
    name="olmo2",
    architecture="Olmo2ForCausalLM",
    prefix="model.",
    keys={**LLAMA_KEYS, "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-5), "attention_bias": fixed(False)},
    links=LLAMA_LINKS + OUTPUT_NORM_LINKS,
    options=LLAMA_OPTIONS
    | {"transformer_block_type": "reordered_norm", "qk_layernorm": True, "qk_layernorm_across_heads": True},
)
