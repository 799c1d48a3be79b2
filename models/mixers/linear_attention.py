"""Gated DeltaNet and KDA as kinds of mixer: their options, checks and FLOPs. Only `build` imports torch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

from shardwright.conf.advice import nearest_divisors
from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import Count, Positive
from shardwright.conf.schema import ParallelConfig
from shardwright.models.kinds import MixerKind
from shardwright.models.mixers.delta_net_shape import DeltaNetShape
from shardwright.registry import ATTENTIONS

if TYPE_CHECKING:
    from torch import nn

    from shardwright.parallel.mcore import ModelParallelConfig


class DeltaNetKind(MixerKind):
    """What the two mixers with the gated delta rule share."""

    keys = ("reset_attention_mask",)
    parallelisms = ("tensor", "sequence", "context")
    decays_by_channel: ClassVar[bool]

    conv_kernel_size: Count = 4
    """The number of tokens that the short convolution covers, the present one included."""

    def shape(self, model: ModelConfig) -> DeltaNetShape:
        raise NotImplementedError

    def gate_weights(self, model: ModelConfig) -> int:
        """Return the number of weights in the projections to beta, the decay and the output gate."""
        raise NotImplementedError

    def flops(self, model: ModelConfig, keys: int) -> int:
        shape = self.shape(model)
        convolved = 2 * shape.key_width + shape.value_width
        weights = model.hidden_size * (convolved + shape.value_width) + self.gate_weights(model)
        # A token reads the state with its key, writes to it, and reads it with its query.
        return 2 * (weights + shape.taps * convolved + 3 * shape.key_size * shape.value_width)

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        return {"the key heads of linear attention": self.shape(model).key_heads}

    def split_widths(self, model: ModelConfig) -> dict[str, int]:
        shape = self.shape(model)
        return {
            "the width of linear attention's keys": shape.key_width,
            "the width of linear attention's values": shape.value_width,
        }

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        shape = self.shape(model)
        if shape.value_heads % shape.key_heads:
            yield (
                f"the option num_key_heads={shape.key_heads} must divide num_value_heads={shape.value_heads}; "
                f"{nearest_divisors(shape.key_heads, shape.value_heads)}"
            )
        heads_per_rank, left_over = divmod(shape.key_heads, layout.tensor)
        if not left_over and heads_per_rank % layout.context:
            yield (
                f"parallel.context={layout.context} must divide the {heads_per_rank} key heads of linear attention on "
                f"a tensor rank; {nearest_divisors(layout.context, heads_per_rank)}"
            )
        if model.decoder_attn_mask_type != "causal":
            yield "linear attention reads the text in one direction; set model.decoder_attn_mask_type=causal"
        if model.onnx_safe:
            yield "model.onnx_safe cannot export linear attention; set it to false"


@ATTENTIONS.register("gated_delta_net")
class GatedDeltaNet(DeltaNetKind):
    """Gated DeltaNet, as in Qwen3-Next, Qwen3.5 and OLMo Hybrid."""

    decays_by_channel = False

    num_key_heads: Count | None = None
    """The number of heads of the queries and keys. The default is `model.num_attention_heads`."""
    num_value_heads: Count | None = None
    """The number of heads with a state, which is a multiple of the key heads. By default they are equal."""
    key_head_dim: Count | None = None
    """The size of a head's query and key. The default is that of the model's attention heads."""
    value_head_dim: Count | None = None
    """The size of a head's value. The default is that of its key."""
    allow_negative_eigenvalues: bool = False
    """Let a write's strength go up to 2, and not 1, as in OLMo Hybrid. The state can then track parities."""
    norm_epsilon: Positive | None = None
    """The epsilon of the norm on a head's output. The default is `model.layernorm_epsilon`."""

    def shape(self, model: ModelConfig) -> DeltaNetShape:
        key_heads = self.num_key_heads or model.num_attention_heads
        key_size = self.key_head_dim or model.head_size
        value_size = self.value_head_dim or key_size
        return DeltaNetShape(key_heads, self.num_value_heads or key_heads, key_size, value_size, self.conv_kernel_size)

    def resolved(self, model: ModelConfig) -> Self:
        shape = self.shape(model)
        return replace(
            self,
            num_key_heads=shape.key_heads,
            num_value_heads=shape.value_heads,
            key_head_dim=shape.key_size,
            value_head_dim=shape.value_size,
            norm_epsilon=self.norm_epsilon or model.layernorm_epsilon,
        )

    def gate_weights(self, model: ModelConfig) -> int:
        shape = self.shape(model)
        return model.hidden_size * (2 * shape.value_heads + shape.value_width)

    def build(self, config: "ModelParallelConfig", model: ModelConfig, number: int) -> "nn.Module":
        from shardwright.models.mixers import delta_net

        keys = replace(model, layernorm_epsilon=self.norm_epsilon or model.layernorm_epsilon)
        return delta_net.GatedDeltaNet(config, keys, self.shape(model), self.allow_negative_eigenvalues)


@ATTENTIONS.register("kda")
class Kda(DeltaNetKind):
    """Kimi Delta Attention (KDA), as in Kimi Linear."""

    decays_by_channel = True

    num_heads: Count | None = None
    """The number of heads. The default is `model.num_attention_heads`."""
    head_dim: Count | None = None
    """The size of a head's query, key and value. The default is that of the model's attention heads."""

    def shape(self, model: ModelConfig) -> DeltaNetShape:
        heads = self.num_heads or model.num_attention_heads
        size = self.head_dim or model.head_size
        return DeltaNetShape(heads, heads, size, size, self.conv_kernel_size)

    def resolved(self, model: ModelConfig) -> Self:
        shape = self.shape(model)
        return replace(self, num_heads=shape.key_heads, head_dim=shape.key_size)

    def gate_weights(self, model: ModelConfig) -> int:
        shape = self.shape(model)
        return model.hidden_size * shape.key_heads + 2 * shape.key_size * (model.hidden_size + shape.key_width)

    def build(self, config: "ModelParallelConfig", model: ModelConfig, number: int) -> "nn.Module":
        from shardwright.models.mixers.delta_net import KimiDeltaAttention

        return KimiDeltaAttention(config, model, self.shape(model))
