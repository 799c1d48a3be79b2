"""The `model` section: the values that follow from its keys, and groups of the keys. model_keys.py has the keys.

What each layer is follows from them too, and `models/spec.py` works that out.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from shardwright.conf.model_keys import LayerType, ModelKeys

# This maps NeMo's spellings of a precision to ours.
PRECISIONS = {
    32: "fp32",
    "32": "fp32",
    16: "fp16",
    "16": "fp16",
    "16-mixed": "fp16",
    "bf16": "bf16",
    "bf16-mixed": "bf16",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelKeys):
    """The options of `get_decoder_model` and of the embedding around it, under NeMo's names."""

    def plainly_computed(self) -> "ModelConfig":
        """Return the keys of the same function, without a run's choices of how to compute it."""
        return replace(self, **{name: getattr(ModelConfig, name) for name in COMPUTATION_OPTIONS})

    @property
    def pattern_entries(self) -> list[dict[str, Any]]:
        """The entries of `layer_pattern` as mappings. A name alone stands for `{attention: NAME}`."""
        return [{"attention": entry} if isinstance(entry, str) else entry for entry in self.layer_pattern or ()]

    @property
    def layer_types(self) -> list[LayerType]:
        return self.layer_type if isinstance(self.layer_type, list) else [self.layer_type] * self.num_layers

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5 if self.scale_embedding else 1.0

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_fused_attention(self) -> bool:
        return self.use_flash_attention and not self.onnx_safe

    @property
    def has_attention_bias(self) -> bool:
        return self.position_embedding_type in ("alibi", "relative", "kerple", "sandwich")

    @property
    def needs_attention_logits(self) -> bool:
        """Whether attention changes or reads its logits, which a kernel for plain masks does not allow."""
        return bool(self.has_attention_bias or self.attention_sinks or self.attn_logit_softcapping or self.qk_clip)

    @property
    def has_learned_attention_bias(self) -> bool:
        return self.position_embedding_type in ("relative", "kerple")

    @property
    def rotary_size(self) -> int:
        """The number of a head's features that RoPE rotates."""
        return int(self.head_size * self.rotary_percentage)

    @property
    def retrieval_rotary_size(self) -> int:
        """The number of a head's features that RoPE rotates in RETRO's encoder and cross-attention."""
        return min(self.head_size, 32)

    def yarn_magnitude(self, mscale: float = 1.0) -> float:
        """Return YaRN's factor for this `mscale`, or 1 without YaRN."""
        if self.rotary_scaling_type != "yarn" or not self.rotary_scaling_factor:
            return 1.0
        return 1 + 0.1 * mscale * math.log(max(self.rotary_scaling_factor, 1))

    @property
    def has_experts(self) -> bool:
        return self.num_moe_experts > 1

    @property
    def expert_width(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_hidden_size

    @property
    def router(self) -> str:
        """The kind of router. By default, a top-1 MoE layer is NeMo's switch layer."""
        return self.moe_router or ("sinkhorn" if self.moe_top_k == 1 else "softmax")

    @property
    def has_balancing_loss(self) -> bool:
        return bool(self.moe_aux_loss_coeff or self.moe_z_loss_coeff)

    @property
    def depends_on_micro_batch(self) -> bool:
        """Whether the micro-batch size changes results, because a router weighs its tokens against each other."""
        compares_tokens = self.router == "sinkhorn" or self.moe_aux_loss_coeff or self.moe_capacity_factor
        return self.has_experts and bool(compares_tokens)


@dataclass(frozen=True, kw_only=True)
class PinnedWeights:
    """Weights that a run reads at every start, and that its checkpoints do not hold."""

    source: str
    """What the user has named, such as a run folder or a Hugging Face name."""
    path: str
    """The folder of the one checkpoint, or the one revision, that `source` stood for."""
    digest: str
    """A run knows the weights by this digest, since their files may move."""


@dataclass(frozen=True, kw_only=True)
class Companion(PinnedWeights):
    """A frozen model that a recipe brings beside the trained one."""

    name: str
    model: ModelConfig


_OPTIONS = [option.name for option in fields(ModelConfig)]
MOE_OPTIONS = tuple(name for name in _OPTIONS if "moe_" in name)
RETRO_OPTIONS = (
    "chunk_size",
    "turn_off_rop",
    "version",
    "dec_cross_attention",
    "enc_num_layers",
    "enc_cross_attention",
)
ROTARY_OPTIONS = tuple(name for name in _OPTIONS if name.startswith("rotary_"))
OPTIONS_BY_SCALING = {
    "llama3": ("rotary_low_freq_factor", "rotary_high_freq_factor", "rotary_original_max_positions"),
    "linear": (),
    "yarn": (
        "rotary_original_max_positions",
        "rotary_beta_fast",
        "rotary_beta_slow",
        "rotary_truncate",
        "rotary_attention_factor",
        "rotary_mscale",
        "rotary_mscale_all_dim",
    ),
}
SCALING_OPTIONS = ("rotary_scaling_type", *dict.fromkeys(sum(OPTIONS_BY_SCALING.values(), ())))

# An entry of `layer_pattern` may set these.
LAYER_OPTIONS = (
    "attention",
    "options",
    "transformer_block_type",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "qkv_bias",
    "qk_layernorm",
    "qk_layernorm_across_heads",
    "headscale",
    "attention_sinks",
    "attention_output_gate",
    "attn_logit_softcapping",
    "normalize_attention_scores",
    "query_pre_attn_scalar",
    "attention_dropout",
    "sliding_window",
    "position_embedding_type",
    *ROTARY_OPTIONS,
)
# These change no result, so they are no part of a run's name, and may change when it resumes.
COMPUTATION_OPTIONS = (
    "use_flash_attention",
    "apply_query_key_layer_scaling",
    "layer_number_offset",
    "activations_checkpoint_granularity",
    "activations_checkpoint_method",
    "activations_checkpoint_num_layers",
    "bias_activation_fusion",
    "bias_dropout_add_fusion",
    "masked_softmax_fusion",
    "persist_layer_norm",
    "onnx_safe",
    "megatron_legacy",
    "embedding_split",
    "make_vocab_size_divisible_by",
    "precision",
    "sequence_parallel",
    "parent_model_type",
    "hidden_steps",
)
# A run that takes its weights from a checkpoint has its own values of these.
TRAINING_OPTIONS = (
    "hidden_dropout",
    "attention_dropout",
    "ffn_dropout",
    "reset_attention_mask",
    "qk_clip",
    "freeze_embedding",
    "fp32_residual_connection",
)
# Such a run has the checkpoint's values of these, unless the user sets others.
TUNABLE_OPTIONS = (
    "rotary_base",
    "rotary_scaling_factor",
    *SCALING_OPTIONS,
    "sliding_window",
    "local_rotary_base",
    "mtp_loss_scaling_factor",
    "moe_dropout",
    "moe_capacity_factor",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_bias_update_rate",
)
