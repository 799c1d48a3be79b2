"""The `model` section: what follows from its keys, and their groups. model_keys.py has the keys themselves."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from shardwright.conf.model_keys import LayerType, ModelKeys

# NeMo's spellings, and ours.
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
        """The same function, without a run's choices of how to compute it."""
        return replace(self, **{name: getattr(ModelConfig, name) for name in COMPUTATION_OPTIONS})

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_fused_attention(self) -> bool:
        return self.use_flash_attention and not self.onnx_safe

    @property
    def has_attention_bias(self) -> bool:
        return self.position_embedding_type in ("alibi", "relative", "kerple", "sandwich")

    def is_masked(self, length: int) -> bool:
        """Whether attention over that many tokens needs more than the causal mask."""
        has_window = (self.sliding_window or length) < length
        return self.reset_attention_mask or self.has_attention_bias or self.attention_sinks or has_window

    def is_global(self, layer: int) -> bool:
        return self.global_layer_every is not None and (layer + 1) % self.global_layer_every == 0

    def for_layers(self, kind: Literal["local", "global"]) -> "ModelConfig":
        """With the window and the RoPE of that kind of layer. Where layers do not alternate, all are local."""
        changes: dict[str, Any] = {"sliding_window": None} if kind == "global" else {}
        if self.no_rope_layers == kind:
            changes["position_embedding_type"] = "none"
        elif kind == "local" and self.local_rotary_base:
            changes |= {"rotary_base": self.local_rotary_base, "rotary_scaling_factor": None}
        return replace(self, **changes) if changes else self

    def yarn_magnitude(self, mscale: float = 1.0) -> float:
        is_yarn = self.rotary_scaling_type == "yarn" and self.rotary_scaling_factor
        return 1 + 0.1 * mscale * math.log(max(self.rotary_scaling_factor or 1, 1)) * bool(is_yarn)

    @property
    def has_dense_mlp(self) -> bool:
        """RETRO's encoder has them, whatever the decoder has."""
        return len(self.moe_layers) < self.num_layers or self.arch == "retro"

    @property
    def rotary_size(self) -> int:
        """How many of a head's features are rotated."""
        return int(self.head_size * self.rotary_percentage)

    @property
    def layer_types(self) -> list[LayerType]:
        return self.layer_type if isinstance(self.layer_type, list) else [self.layer_type] * self.num_layers

    @property
    def retrieval_layers(self) -> list[int]:
        """Numbered from 0. Left open, they are the paper's: every third from the sixth."""
        if self.arch != "retro":
            return []
        named = [number for number, kind in enumerate(self.layer_types) if kind == "retrieval_decoder"]
        return sorted(self.dec_cross_attention or named or range(5, self.num_layers, 3) or [self.num_layers // 2])

    @property
    def encoder_cross_layers(self) -> list[int]:
        return self.enc_cross_attention or [0]

    @property
    def retrieval_rotary_size(self) -> int:
        return min(self.head_size, 32)

    @property
    def moe_layers(self) -> range:
        """The layers with MoE, numbered from 0."""
        first = self.moe_frequency - 1 if self.moe_dense_layers is None else self.moe_dense_layers
        return range(first, self.num_layers if self.num_moe_experts > 1 else 0, self.moe_frequency)

    @property
    def router(self) -> str:
        """Left open, a top-1 MoE layer is NeMo's switch layer."""
        return self.moe_router or ("sinkhorn" if self.moe_top_k == 1 else "softmax")

    @property
    def depends_on_micro_batch(self) -> bool:
        """Whether training does, because a router weighs the tokens of a micro-batch against each other."""
        compares = self.router == "sinkhorn" or self.moe_aux_loss_coeff or self.moe_capacity_factor
        return bool(self.moe_layers and compares)

    @property
    def expert_width(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_hidden_size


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
        *("rotary_original_max_positions", "rotary_beta_fast", "rotary_beta_slow", "rotary_truncate"),
        *("rotary_attention_factor", "rotary_mscale", "rotary_mscale_all_dim"),
    ),
}
SCALING_OPTIONS = ("rotary_scaling_type", *dict.fromkeys(sum(OPTIONS_BY_SCALING.values(), ())))

# These change no result, so they name no run and may change on a resume.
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
# A run that takes its weights from a checkpoint has its own values of these,
TRAINING_OPTIONS = (
    "hidden_dropout",
    "attention_dropout",
    "ffn_dropout",
    "reset_attention_mask",
    "freeze_embedding",
    "fp32_residual_connection",
)
# and the checkpoint's values of these, unless the user sets others.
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
