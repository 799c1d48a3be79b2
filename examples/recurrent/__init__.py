"""A plugin with a recurrent mixer. This command alternates it with attention:

shardwright train +exp=tiny plugins=[recurrent] model.layer_pattern=[recurrent,gqa]
"""

from typing import Any

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.kinds import MixerKind
from shardwright.registry import ATTENTIONS


@ATTENTIONS.register("recurrent")
class Recurrent(MixerKind):
    keys = ("reset_attention_mask",)  # It keeps documents apart.
    parallelisms = ("tensor", "sequence")  # With context parallelism, a rank would lack the earlier tokens.
    expansion: int = 1  # A field is an option. The state is this many times as wide as the residual stream.

    def build(self, config: Any, model: ModelConfig, number: int) -> Any:
        from .mixer import MinGru  # torch is imported only here, so a wrong config is refused at once.

        return MinGru(config, model.hidden_size, self.expansion * model.hidden_size)

    def flops(self, model: ModelConfig, keys: int) -> int:
        return 6 * self.expansion * model.hidden_size**2

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        return {"the recurrent state's width": self.expansion * model.hidden_size}
