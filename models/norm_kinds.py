"""The built-in norms in the registry. They are all computed by `norms.Norm`, which reads these class attributes."""

from typing import TYPE_CHECKING, ClassVar

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.kinds import NormKind
from shardwright.registry import NORMS

if TYPE_CHECKING:
    from torch import nn

    from shardwright.models.norms import NewParameter
    from shardwright.parallel.mcore import ModelParallelConfig


@NORMS.register("layernorm")
class LayerNorm(NormKind):
    keys: ClassVar[tuple[str, ...]] = ("persist_layer_norm",)
    is_centred: ClassVar[bool] = True
    """Whether the norm subtracts the mean and adds a bias."""
    gain_offset: ClassVar[int] = 0
    """The gain is the stored weight plus this number."""
    is_low_precision: ClassVar[bool] = False
    """Whether the norm runs in its weights' dtype even if the residual stream is fp32."""

    def build(self, config: "ModelParallelConfig", model: ModelConfig, size: int, new: "NewParameter") -> "nn.Module":
        from shardwright.models.norms import Norm

        return Norm(config, model, size, new)


@NORMS.register("layernorm1p")
class LayerNorm1p(LayerNorm):
    gain_offset = 1


@NORMS.register("rmsnorm")
class RmsNorm(LayerNorm):
    keys = ()
    is_centred = False


@NORMS.register("rmsnorm1p")
class RmsNorm1p(RmsNorm):
    gain_offset = 1


@NORMS.register("low_precision_layernorm")
class LowPrecisionLayerNorm(LayerNorm):
    is_low_precision = True
