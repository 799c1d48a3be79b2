"""One layer of the decoder."""

from typing import Any

from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of
from shardwright.models.attention import CrossAttention
from shardwright.models.attention_mask import AttentionMask
from shardwright.models.compiling import Compilable, fused_if
from shardwright.models.mlp import FeedForward
from shardwright.models.moe.layer import MoE
from shardwright.models.moe.router import Routing
from shardwright.models.norms import build_norm
from shardwright.parallel.groups import context_group, sequence_group
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import Dropout, Keys, forked, part_in
from shardwright.registry import ATTENTIONS, MLPS

# What a layer forks its dropout keys by.
ATTENTION, AFTER_ATTENTION, CROSS, AFTER_CROSS, MLP, AFTER_MLP, FIRST_ENCODER_LAYER = range(7)


class Block(Compilable):
    """Self-attention, cross-attention where the layer has it, and an MLP. Each adds to the residual stream.

    A sublayer's norm comes before it, or with `post_ln` after the sum. `sandwich_norm` also normalises what a sublayer
    adds, `reordered_norm` only that, and `normformer` also what attention adds. In a `parallel` block all sublayers
    read the block's input.
    """

    def __init__(
        self, config: ModelParallelConfig, model: ModelConfig, number: int, cross: type[CrossAttention] | None = None
    ) -> None:
        super().__init__(kernel_options_of(config).compile)
        self.config = config  # megatron-core's schedules look for it on every layer
        self.model, self.kind, self.is_global = model, model.transformer_block_type, model.is_global(number)
        self.number = number
        self.dropout = Dropout(model.hidden_dropout, part_in(context_group(config), sequence_group(config)))
        self.dropout_add = fused_if(model.bias_dropout_add_fusion, _dropout_add)

        def norm(is_wanted: bool) -> nn.Module:
            return build_norm(config, model, model.hidden_size) if is_wanted else nn.Identity()

        on_inputs, on_outputs = self.kind != "reordered_norm", self.kind in ("reordered_norm", "sandwich_norm")
        on_attention = on_outputs or self.kind == "normformer"
        self.attention_norm = norm(on_inputs)
        self.attention = ATTENTIONS.of(model).build(config, model, number)
        self.attention_output_norm = norm(on_attention)
        self.cross_attention_norm = norm(cross is not None and on_inputs)
        self.cross_attention = cross(config, model, number) if cross else None
        self.cross_attention_output_norm = norm(cross is not None and on_attention)
        self.mlp_norm = norm(on_inputs)
        self.mlp = MoE(config, model) if number in model.moe_layers else MLPS.of(model).build(config, model)
        self.mlp_output_norm = norm(on_outputs)

    def forward(self, x: Tensor, attention_mask: AttentionMask, context: Any) -> Any:  # type: ignore[override]
        if attention_mask.gauge is None:
            return super().forward(x, attention_mask, context)
        result = self.compute(x, attention_mask, context)
        attention_mask.gauge.note_output(self.number, result[0])
        return result

    def compute(self, x: Tensor, attention_mask: AttentionMask, context: Any) -> tuple[Tensor, Any, Routing | None]:
        """`[seq, batch, hidden]` to the same, the context for the next layer, and what an MoE router did."""
        start, keys, routing = x, attention_mask.keys, None
        y = self.attention(self.read(self.attention_norm, start, x), attention_mask.with_keys(forked(keys, ATTENTION)))
        x = self.add(self.attention_norm, x, self.attention_output_norm(y), forked(keys, AFTER_ATTENTION))
        if self.cross_attention is not None and context is not None:
            x, context = self.cross(start, x, context, keys)
        y = self.read(self.mlp_norm, start, x)
        if isinstance(self.mlp, MoE):
            y, routing = self.mlp(y, attention_mask.padding_mask, forked(keys, MLP))
        else:  # a plugin's MLP takes only its input
            y = self.mlp(y, forked(keys, MLP)) if type(self.mlp) is FeedForward else self.mlp(y)
        return self.add(self.mlp_norm, x, self.mlp_output_norm(y), forked(keys, AFTER_MLP)), context, routing

    def cross(self, start: Tensor, x: Tensor, context: Any, keys: Keys) -> tuple[Tensor, Any]:
        """Here the context is its states and their `AttentionMask`."""
        assert self.cross_attention is not None
        (states, attention_mask), norm = context, self.cross_attention_norm
        y = self.cross_attention(self.read(norm, start, x), states, attention_mask.with_keys(forked(keys, CROSS)))
        return self.add(norm, x, self.cross_attention_output_norm(y), forked(keys, AFTER_CROSS)), context

    def read(self, norm: nn.Module, start: Tensor, x: Tensor) -> Tensor:
        if self.kind != "post_ln":
            x = norm(start if self.kind == "parallel" else x)
        return x.to(next(self.attention.parameters()).dtype)  # the residual stream may be fp32

    def add(self, norm: nn.Module, x: Tensor, y: Tensor, keys: Keys) -> Tensor:
        x = self.dropout_add(self.dropout, x, y, keys)
        return norm(x) if self.kind == "post_ln" else x


def _dropout_add(dropout: Dropout, x: Tensor, y: Tensor, keys: Keys) -> Tensor:
    return x + dropout(y, keys)
