"""The dense MLP and the mixture of experts (MoE) as kinds of feed-forward sublayer. Only `build` imports torch."""

from typing import TYPE_CHECKING, ClassVar

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.kinds import MlpKind
from shardwright.registry import ACTIVATIONS, MLPS

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardwright.models.context import LayerContext
    from shardwright.parallel.mcore import ModelParallelConfig


@MLPS.register("dense")
class DenseMlp(MlpKind):
    """Two matmuls with the model's activation between them."""

    keys: ClassVar[tuple[str, ...]] = ("ffn_dropout",)

    def build(self, config: "ModelParallelConfig", model: ModelConfig) -> "nn.Module":
        from shardwright.models.ffn.dense import build_mlp

        return build_mlp(config, model, model.ffn_hidden_size, model.ffn_dropout)

    def run(self, module: "nn.Module", x: "Tensor", context: "LayerContext") -> "Tensor":
        return module(x, context.feed_forward_seeds())

    def flops(self, model: ModelConfig) -> int:
        return mlp_flops(model, model.ffn_hidden_size)

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        return {"model.ffn_hidden_size": model.ffn_hidden_size}


class MixtureOfExperts(MlpKind):
    """A router and its experts. It is not in the registry, because the `model.moe_*` keys choose its layers."""

    is_moe: ClassVar[bool] = True

    def build(self, config: "ModelParallelConfig", model: ModelConfig) -> "nn.Module":
        from shardwright.models.ffn.moe.layer import MoE

        return MoE(config, model)

    def run(self, module: "nn.Module", x: "Tensor", context: "LayerContext") -> "Tensor":
        return module(x, context)

    def flops(self, model: ModelConfig) -> int:
        router = 2 * model.hidden_size * model.num_moe_experts
        return router + mlp_flops(model, (model.moe_top_k + model.moe_shared_experts) * model.expert_width)

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        if not model.moe_shared_experts:
            return {}
        return {"the shared experts' width": model.moe_shared_experts * model.expert_width}


def mlp_flops(model: ModelConfig, width: int) -> int:
    """Return the FLOPs of one token's forward pass through an MLP of that width."""
    matrices = 1 + ACTIVATIONS.of(model).parts
    return 2 * matrices * model.hidden_size * width
