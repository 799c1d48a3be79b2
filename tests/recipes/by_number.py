"""A plugin whose attention depends on the layer's number: the third layer has a gate, and so has the last but one."""

from shardwright.models.attention import SelfAttention
from shardwright.models.kinds import Gqa
from shardwright.parallel.layers import ColumnLinear
from shardwright.registry import ATTENTIONS


class WithGate(SelfAttention):
    def __init__(self, config, model, number):
        super().__init__(config, model, number)
        self.gate = ColumnLinear(config, model.hidden_size, model.num_attention_heads * model.head_size, bias=False)

    def forward(self, x, attention_mask):
        mixed = self.mix(x, attention_mask)
        return self.output(mixed * self.gate(x).view(mixed.shape).sigmoid())


@ATTENTIONS.register("by_number")
class ByNumber(Gqa):
    def build(self, config, model, number):
        return (WithGate if number in (2, model.num_layers - 2) else SelfAttention)(config, model, number)
