"""A plugin with a new attention: a sigmoid gate, computed from the layer's input, scales what each head has read.

shardwright train +exp=tiny plugins=[gated_attention] model.attention=gated +model.options.gate_bias=1
"""

from collections.abc import Iterator

from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.models.attention import SelfAttention
from shardwright.models.context import LayerContext
from shardwright.models.kinds import Gqa
from shardwright.parallel.layers import ColumnLinear, split_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.registry import ATTENTIONS


class GatedAttention(SelfAttention):
    def __init__(self, config: ModelParallelConfig, model: ModelConfig, number: int, gate_bias: float) -> None:
        super().__init__(config, model, number)
        heads, size = model.num_attention_heads, model.head_size
        # Tensor ranks split both as they do the heads. Initial weights and checkpoints follow from that.
        self.gate = ColumnLinear(config, model.hidden_size, heads * size, bias=False)
        self.gate_bias = split_rows(config, heads, size, init=gate_bias, decay=False)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        mixed = self.mix(x, context)  # [seq, batch, this rank's heads, size]
        return self.output(mixed * (self.gate(x).view(mixed.shape) + self.gate_bias).sigmoid())


@ATTENTIONS.register("gated")
class Gated(Gqa):
    gate_bias: float = 0.0  # A field is an option.

    def build(self, config: ModelParallelConfig, model: ModelConfig, number: int) -> GatedAttention:
        return GatedAttention(config, model, number, self.gate_bias)

    def flops(self, model: ModelConfig, keys: int) -> int:
        return super().flops(model, keys) + 2 * model.hidden_size * model.num_attention_heads * model.head_size

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        yield from super().problems(model, layout)
        if model.headscale:
            yield "the gate scales each head already; set model.headscale=false"
