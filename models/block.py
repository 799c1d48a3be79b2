"""One layer of the decoder."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import wishes_of
from shardwright.models.attention import CrossAttention
from shardwright.models.attention_mask import AttentionMask
from shardwright.models.compiling import Compilable, fused_if
from shardwright.models.moe.layer import MoE
from shardwright.models.moe.router import Routing
from shardwright.models.norms import build_norm
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.registry import ATTENTIONS, MLPS


class Block(Compilable):
    """Self-attention, cross-attention where the layer has it, and an MLP. Each adds to the residual stream.

    A sublayer's norm comes before it, or with `post_ln` after the sum. `sandwich_norm` also normalises what a sublayer
    adds, `reordered_norm` only that, and `normformer` also what attention adds. In a `parallel` block all sublayers
    read the block's input.
    """

    def __init__(
        self, config: ModelParallelConfig, model: ModelConfig, number: int, cross: type[CrossAttention] | None = None
    ) -> None:
        super().__init__(wishes_of(config).compile)
        self.config = config  # megatron-core's schedules look for it on every layer
        self.model, self.kind, self.is_global = model, model.transformer_block_type, model.is_global(number)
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

    def compute(self, x: Tensor, attention_mask: AttentionMask, context: Any) -> tuple[Tensor, Any, Routing | None]:
        """`[seq, batch, hidden]` to the same, the context for the next layer, and what an MoE router did."""
        start = x
        y = self.attention(self.read(self.attention_norm, start, x), attention_mask)
        x = self.add(self.attention_norm, x, self.attention_output_norm(y))
        if self.cross_attention is not None and context is not None:
            x, context = self.cross(start, x, context)
        y = self.read(self.mlp_norm, start, x)
        y, routing = self.mlp(y, attention_mask.padding_mask) if isinstance(self.mlp, MoE) else (self.mlp(y), None)
        return self.add(self.mlp_norm, x, self.mlp_output_norm(y)), context, routing

    def cross(self, start: Tensor, x: Tensor, context: Any) -> tuple[Tensor, Any]:
        """Here the context is its states and their `AttentionMask`."""
        assert self.cross_attention is not None
        y = self.cross_attention(self.read(self.cross_attention_norm, start, x), *context)
        return self.add(self.cross_attention_norm, x, self.cross_attention_output_norm(y)), context

    def read(self, norm: nn.Module, start: Tensor, x: Tensor) -> Tensor:
        if self.kind != "post_ln":
            x = norm(start if self.kind == "parallel" else x)
        return x.to(next(self.attention.parameters()).dtype)  # the residual stream may be fp32

    def add(self, norm: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        x = self.dropout_add(x, y, self.model.hidden_dropout if self.training else 0.0)
        return norm(x) if self.kind == "post_ln" else x


def _dropout_add(x: Tensor, y: Tensor, probability: float) -> Tensor:
    return x + F.dropout(y, probability)
