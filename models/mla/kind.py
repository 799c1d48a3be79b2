"""MLA's entry in the registry: its options, checks and FLOPs. Only `build` imports torch."""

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
    keys = ("sliding_window", "reset_attention_mask", "position_embedding_type", "attention_dropout")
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
        from shardwright.models.mla.attention import LatentAttention

        return LatentAttention(config, model, number, self)

    def rotary_size(self, model: ModelConfig) -> int:
        return self.qk_rope_head_dim

    def split_widths(self, model: ModelConfig) -> dict[str, int]:
        sizes = {"queries": self.qk_rope_head_dim, "keys and values": self.v_head_dim}
        widths = {name: self.qk_nope_head_dim + size for name, size in sizes.items()} | {"values": self.v_head_dim}
        return {f"the width of all {name}": model.num_attention_heads * size for name, size in widths.items()}

    def flops(self, model: ModelConfig, keys: int) -> int:
        hidden, (queries, keys_and_values, values) = model.hidden_size, self.split_widths(model).values()
        weights = (hidden + queries) * self.q_lora_rank if self.q_lora_rank else hidden * queries
        weights += hidden * (self.kv_lora_rank + self.qk_rope_head_dim) + self.kv_lora_rank * keys_and_values
        return 2 * (weights + values * hidden + keys * (queries + values))

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        yield from super().problems(model, layout)
        for key in ("kv_channels", "rotary_percentage", "megatron_legacy"):
            yield from without_effect(model, f"model.{key}", "model.attention=mla, whose sizes are in model.options")
        if model.position_embedding_type != "rope" or model.arch != "transformer":
            yield "model.attention=mla needs model.position_embedding_type=rope and model.arch=transformer"
