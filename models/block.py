"""One layer of the decoder."""

from typing import Any

from torch import Tensor, nn

from shardwright.kernels.table import kernel_options_of
from shardwright.models.compiling import compiled_if, fused_if, recomputing_pointwise_if
from shardwright.models.context import LayerContext
from shardwright.models.cross_attention import CrossAttention
from shardwright.models.norms import build_norm
from shardwright.models.spec import LayerSpec
from shardwright.parallel.config import with_adapters
from shardwright.parallel.groups import context_group, sequence_group
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import (
    AFTER_ATTENTION,
    AFTER_CROSS_ATTENTION,
    AFTER_FEED_FORWARD,
    CROSS_ATTENTION,
    Dropout,
    DropoutSeeds,
    fork_seeds,
    slice_number,
)


class Block(nn.Module):
    """A mixer, cross-attention if the layer has it, and a feed-forward sublayer. Each adds to the residual stream.

    The attributes' names are those of the stored tensors, so the mixer is `attention`, whatever its kind. A norm that
    `spec.norms` does not ask for is the identity.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        spec: LayerSpec,
        cross_attention_class: type[CrossAttention] = CrossAttention,
    ) -> None:
        super().__init__()
        self.config = config  # megatron-core's schedules look for it on every layer.
        self.spec = spec
        self.norms = spec.norms
        model = spec.model

        def norm_if(is_wanted: bool) -> nn.Module:
            return build_norm(config, model, model.hidden_size) if is_wanted else nn.Identity()

        has_main_norms = self.norms.before_sublayer or self.norms.after_residual_add
        has_cross_attention = spec.cross_attention is not None
        self.attention_norm = norm_if(has_main_norms)
        self.attention = spec.mixer.build(with_adapters(config, spec.mixer_adapters), model, spec.number)
        self.attention_output_norm = norm_if(self.norms.on_attention_output)
        self.cross_attention_norm = norm_if(has_cross_attention and has_main_norms)
        self.cross_attention = cross_attention_class(config, model, spec.number) if has_cross_attention else None
        self.cross_attention_output_norm = norm_if(has_cross_attention and self.norms.on_attention_output)
        self.mlp_norm = norm_if(has_main_norms)
        self.mlp = spec.feed_forward.build(with_adapters(config, spec.feed_forward_adapters), model)
        self.mlp_output_norm = norm_if(self.norms.on_feed_forward_output)

        self.hidden_dropout = Dropout(model.hidden_dropout, slice_number(context_group(config), sequence_group(config)))
        self.dropout = fused_if(model.bias_dropout_add_fusion, self.hidden_dropout.forward)
        compiled = compiled_if(kernel_options_of(config).compile, self.compute)
        self._compiled = recomputing_pointwise_if(model.activations_checkpoint_granularity == "pointwise", compiled)

    def forward(self, x: Tensor, context: LayerContext, memory: Any = None) -> tuple[Tensor, Any]:
        """Run `compute`, as one compiled graph unless the pass records activation statistics."""
        if context.activations is None:
            return self._compiled(x, context, memory)
        x, memory = self.compute(x, context, memory)
        context.activations.record_output(x)
        return x, memory

    def compute(self, x: Tensor, context: LayerContext, memory: Any) -> tuple[Tensor, Any]:
        """Map the residual stream `[seq, batch, hidden]` to the same shape.

        `memory` is what cross-attention reads. It is returned for the next layer, since RETRO encodes it on its way.
        """
        block_input = x
        seeds = context.dropout_seeds

        y = self.attention(self.pre_norm(self.attention_norm, x, block_input), context)
        x = x + self.dropout(self.attention_output_norm(y), fork_seeds(seeds, AFTER_ATTENTION))
        x = self.post_norm(self.attention_norm, x)

        if memory is not None:
            x, memory = self.attend_to_memory(x, block_input, memory, seeds)

        y = self.spec.feed_forward.run(self.mlp, self.pre_norm(self.mlp_norm, x, block_input), context)
        x = x + self.dropout(self.mlp_output_norm(y), fork_seeds(seeds, AFTER_FEED_FORWARD))
        x = self.post_norm(self.mlp_norm, x)
        return x, memory

    def attend_to_memory(self, x: Tensor, block_input: Tensor, memory: Any, seeds: DropoutSeeds) -> tuple[Tensor, Any]:
        """Run the cross-attention sublayer."""
        assert self.cross_attention is not None
        queries = self.pre_norm(self.cross_attention_norm, x, block_input)
        y = self.cross_attention(queries, memory, fork_seeds(seeds, CROSS_ATTENTION))
        x = x + self.dropout(self.cross_attention_output_norm(y), fork_seeds(seeds, AFTER_CROSS_ATTENTION))
        return self.post_norm(self.cross_attention_norm, x), memory

    def pre_norm(self, norm: nn.Module, x: Tensor, block_input: Tensor) -> Tensor:
        """Return a sublayer's input, in the weights' dtype. The residual stream may be fp32 where they are not."""
        if self.norms.before_sublayer:
            x = norm(block_input if self.norms.is_parallel else x)
        return x.to(next(self.parameters()).dtype)

    def post_norm(self, norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x) if self.norms.after_residual_add else x
