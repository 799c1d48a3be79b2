"""Writing a model's sizes and settings into a GGUF file, as llama.cpp reads them."""

import math

import gguf

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.gguf_limits import delta_net_of, full_attention_layers, has_built_in_yarn, has_yarn, mla_of
from shardwright.models.mixers.linear_attention import DeltaNetShape
from shardwright.models.mixers.mla import Mla
from shardwright.models.spec import model_spec

# Qwen3.5 deals RoPE's pairs out to an image's time, height and width in these shares. In text all three are the
# token's position, so any shares will do. llama.cpp aborts if their sum exceeds the size of a head.
_MROPE_SECTIONS = (11, 11, 10, 0)
_SMALLEST_MROPE_SECTIONS = (1, 0, 0, 0)


def add_hyperparameters(writer: gguf.GGUFWriter, model: ModelConfig, context: int) -> None:
    """Describe a canonical model that one of llama.cpp's architectures can express."""
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(context)
    writer.add_block_count(model.num_layers)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(model.ffn_hidden_size)
    writer.add_head_count(model.num_attention_heads)
    writer.add_rope_freq_base(model.rotary_base)
    writer.add_layer_norm_rms_eps(model.layernorm_epsilon)
    if model_spec(model).moe_layers:
        _add_experts(writer, model)
    if mla := mla_of(model):
        _add_latent_attention(writer, mla)
        _add_deepseek_routing(writer, model)
    else:
        _add_attention(writer, model)
    if shape := delta_net_of(model):
        _add_delta_net(writer, model, shape)
    if has_yarn(model):
        _add_yarn(writer, model)


def _add_experts(writer: gguf.GGUFWriter, model: ModelConfig) -> None:
    writer.add_expert_count(model.num_moe_experts)
    writer.add_expert_used_count(model.moe_top_k)
    writer.add_expert_feed_forward_length(model.expert_width)
    if model.moe_shared_experts:
        writer.add_expert_shared_feed_forward_length(model.moe_shared_experts * model.expert_width)


def _add_deepseek_routing(writer: gguf.GGUFWriter, model: ModelConfig) -> None:
    writer.add_leading_dense_block_count(model_spec(model).moe_layers[0])
    writer.add_expert_shared_count(model.moe_shared_experts)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_norm(model.moe_renormalize)
    writer.add_expert_weights_scale(model.moe_scaling_factor)
    if model.moe_top_groups < model.moe_groups:  # llama.cpp aborts if every group is chosen.
        writer.add_expert_group_count(model.moe_groups)
        writer.add_expert_group_used_count(model.moe_top_groups)


def _add_attention(writer: gguf.GGUFWriter, model: ModelConfig) -> None:
    writer.add_head_count_kv(model.query_groups)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_dimension_count(model.rotary_size)


def _add_latent_attention(writer: gguf.GGUFWriter, mla: Mla) -> None:
    """llama.cpp attends to the latent vector itself, so its cache has one head, of the latent vector's size."""
    writer.add_head_count_kv(1)
    writer.add_key_length(mla.kv_lora_rank + mla.qk_rope_head_dim)
    writer.add_value_length(mla.kv_lora_rank)
    writer.add_key_length_mla(mla.qk_nope_head_dim + mla.qk_rope_head_dim)
    writer.add_value_length_mla(mla.v_head_dim)
    writer.add_q_lora_rank(mla.q_lora_rank or 0)
    writer.add_kv_lora_rank(mla.kv_lora_rank)
    writer.add_rope_dimension_count(mla.qk_rope_head_dim)


def _add_delta_net(writer: gguf.GGUFWriter, model: ModelConfig, shape: DeltaNetShape) -> None:
    """llama.cpp keeps the sizes of Gated DeltaNet under the keys of a state-space model."""
    writer.add_ssm_conv_kernel(shape.taps)
    writer.add_ssm_state_size(shape.key_size)
    writer.add_ssm_group_count(shape.key_heads)
    writer.add_ssm_time_step_rank(shape.value_heads)
    writer.add_ssm_inner_size(shape.value_width)
    writer.add_full_attention_interval(full_attention_layers(model)[0])
    is_small_head = model.head_size < sum(_MROPE_SECTIONS)
    writer.add_rope_dimension_sections(_SMALLEST_MROPE_SECTIONS if is_small_head else _MROPE_SECTIONS)


def _add_yarn(writer: gguf.GGUFWriter, model: ModelConfig) -> None:
    """Add YaRN, with a correction wherever llama.cpp would lengthen the rotated features by another factor than ours.

    The frequencies of a YaRN that is not built in are in the tensor `rope_freqs`.
    """
    from shardwright.models.rope import yarn_attention_factor  # This takes seconds to import.

    assert model.rotary_scaling_factor is not None
    our_factor = yarn_attention_factor(model)
    their_factor = 1.0
    if has_built_in_yarn(model):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(model.rotary_scaling_factor)
        writer.add_rope_scaling_orig_ctx_len(model.rotary_original_max_positions)
        if multiplier := _log_multiplier(model, our_factor):
            writer.add_rope_scaling_yarn_log_mul(multiplier)
        else:
            their_factor = model.yarn_magnitude()  # llama.cpp applies this only without a multiplier.
    if our_factor != their_factor:
        writer.add_rope_scaling_attn_factors(our_factor / their_factor)


def _log_multiplier(model: ModelConfig, attention_factor: float) -> float:
    """Return the `yarn_log_multiplier` with which llama.cpp scales the logits of MLA as we do, or 0 without MLA.

    It multiplies them by the square of attention_factor · (1 + multiplier · ln(scaling factor)). For DeepSeek's own
    models, whose attention factor is 1, the result is a tenth of `mscale_all_dim`.
    """
    assert model.rotary_scaling_factor is not None
    if not mla_of(model):
        return 0.0
    root_of_scale = model.yarn_magnitude(model.rotary_mscale_all_dim or 0)
    return (root_of_scale / attention_factor - 1) / math.log(model.rotary_scaling_factor)
