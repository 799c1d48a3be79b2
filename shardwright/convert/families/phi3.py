"""Phi-3 and Phi-4: a Mistral whose files have fused matrices for attention and for the MLP."""

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA_KEYS, LLAMA_LINKS, LLAMA_OPTIONS
from shardwright.convert.families.table import Family, OptionKey, Tensors, layer_links, rope_scaling_keys


def _swap_gate_and_value(tensors: Tensors, model: ModelConfig) -> Tensors:
    """Exchange the halves of each `gate_up_proj`. The files have the gate first, and our `fc1` has the value first."""
    from shardwright.convert.tensors import concat_rows

    width = model.ffn_hidden_size
    return tensors | {
        name: concat_rows([tensor.row_slice(width, 2 * width), tensor.row_slice(0, width)])
        for name, tensor in tensors.items()
        if "gate_up_proj" in name
    }


PHI3 = Family(
    name="phi3",
    architecture="Phi3ForCausalLM",
    prefix="model.",
    keys={
        # Its only RoPE scaling is LongRoPE, which we lack.
        **{key: rule for key, rule in LLAMA_KEYS.items() if not key.startswith("rope_scaling")},
        **rope_scaling_keys(),
        "rms_norm_eps": OptionKey("layernorm_epsilon", 1e-5),
        "partial_rotary_factor": OptionKey("rotary_percentage", 1.0),
        "sliding_window": OptionKey("sliding_window"),
    },
    links=LLAMA_LINKS
    + layer_links(
        "model.layers.{n}.",
        {"attention.qkv": "self_attn.qkv_proj self_attn.qkv_proj self_attn.qkv_proj", "mlp.fc1": "mlp.gate_up_proj"},
    ),
    options=LLAMA_OPTIONS,
    packing=_swap_gate_and_value,
    unpacking=_swap_gate_and_value,
)
