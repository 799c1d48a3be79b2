"""Multi-head latent attention (MLA) as a kind of mixer: its options, checks and FLOPs. Only `build` imports torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwright.conf.advice import without_effect
from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import Count
from shardwright.conf.schema import ParallelConfig
from shardwright.models.kinds import Gqa
from shardwright.registry import ATTENTIONS

if TYPE_CHECKING:
    from torch import nn

    from shardwright.parallel.mcore import ModelParallelConfig


@ATTENTIONS.register("mla")
class Mla(Gqa):
    """The attention of DeepSeek-V3, whose sizes are the defaults."""

    keys = ("sliding_window", "reset_attention_mask", "position_embedding_type", "attention_dropout", "qk_clip")
    supports_retrieval = False

    q_lora_rank: Count | None = 1536
    """The size of the queries' latent vector. With null, one matmul makes the queries."""
    kv_lora_rank: Count = 512
    """The size of the latent vector from which the keys and values are made."""
    qk_nope_head_dim: Count = 128
    """The number of features without RoPE in a head's query and key."""
    qk_rope_head_dim: Count = 64
    """The number of features with RoPE in a head's query and key. All heads share this part of the key."""
    v_head_dim: Count = 128
    """The size of a head's value."""
    rope_interleave: bool = True
    """Whether RoPE pairs adjacent features."""

    def build(self, config: "ModelParallelConfig", model: ModelConfig, number: int) -> "nn.Module":
        from shardwright.models.mixers.latent_attention import LatentAttention

        return LatentAttention(
            config,
            model,
            number,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            nope_size=self.qk_nope_head_dim,
            rope_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            is_rope_interleaved=self.rope_interleave,
        )

    def rotary_size(self, model: ModelConfig) -> int:
        return self.qk_rope_head_dim

    def split_widths(self, model: ModelConfig) -> dict[str, int]:
        heads = model.num_attention_heads
        return {
            "the width of all queries": heads * (self.qk_nope_head_dim + self.qk_rope_head_dim),
            "the width of all keys and values": heads * (self.qk_nope_head_dim + self.v_head_dim),
            "the width of all values": heads * self.v_head_dim,
        }

    def flops(self, model: ModelConfig, keys: int) -> int:
        hidden = model.hidden_size
        query_width, kv_width, value_width = self.split_widths(model).values()
        query_weights = (hidden + query_width) * self.q_lora_rank if self.q_lora_rank else hidden * query_width
        kv_weights = hidden * (self.kv_lora_rank + self.qk_rope_head_dim) + self.kv_lora_rank * kv_width
        output_weights = value_width * hidden
        return 2 * (query_weights + kv_weights + output_weights + keys * (query_width + value_width))

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        yield from super().problems(model, layout)
        for key in ("kv_channels", "rotary_percentage", "megatron_legacy"):
            yield from without_effect(model, f"model.{key}", "model.attention=mla, whose sizes are in model.options")
        if model.position_embedding_type not in ("rope", "none"):
            yield "model.attention=mla needs model.position_embedding_type=rope, or none"
