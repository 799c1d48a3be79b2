"""The MLP's activations, by NeMo's names. Only `build` imports torch."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import Positive
from shardwright.models.kinds import Part
from shardwright.registry import ACTIVATIONS

if TYPE_CHECKING:
    from torch import Tensor

Function = Callable[["Tensor"], "Tensor"]


class ActivationKind(Part):
    parts: ClassVar[int] = 1  # of the first layer's output. With 2 it is gated: value × function(gate)

    def build(self, model: ModelConfig) -> Function:
        raise NotImplementedError

    def value(self, x: "Tensor") -> "Tensor":
        """What a gated one makes of the value, before the product."""
        return x


@ACTIVATIONS.register("gelu")
class Gelu(ActivationKind):
    keys = ("openai_gelu",)

    def build(self, model: ModelConfig) -> Function:
        return partial(import_module("torch.nn.functional").gelu, approximate="tanh" if model.openai_gelu else "none")


@ACTIVATIONS.register("approx-gelu")
class SigmoidGelu(ActivationKind):
    def build(self, model: ModelConfig) -> Function:
        return _sigmoid_gelu


@ACTIVATIONS.register("squared-relu")
class SquaredRelu(ActivationKind):
    def build(self, model: ModelConfig) -> Function:
        return _squared_relu


@ACTIVATIONS.register("geglu", "fast-geglu")
class GeGlu(Gelu):
    parts = 2


@ACTIVATIONS.register("swiglu", "fast-swiglu")
class SwiGlu(ActivationKind):
    parts, function = 2, "silu"

    def build(self, model: ModelConfig) -> Function:
        return getattr(import_module("torch.nn.functional"), self.function)


@ACTIVATIONS.register("reglu", "fast-reglu")
class ReGlu(SwiGlu):
    function = "relu"


@ACTIVATIONS.register("glu")
class Glu(SwiGlu):
    function = "sigmoid"


@ACTIVATIONS.register("clamped-swiglu")
class ClampedSwiGlu(ActivationKind):
    """gpt-oss's."""

    parts = 2
    swiglu_limit: Positive = 7.0
    """The gate is clamped to at most this, and the value to this in both directions."""

    def build(self, model: ModelConfig) -> Function:
        return self._gate

    def _gate(self, x: "Tensor") -> "Tensor":
        return _sigmoid_gelu(x.clamp(max=self.swiglu_limit))

    def value(self, x: "Tensor") -> "Tensor":
        return x.clamp(-self.swiglu_limit, self.swiglu_limit) + 1


def _sigmoid_gelu(x: "Tensor") -> "Tensor":
    return x * (1.702 * x).sigmoid()


def _squared_relu(x: "Tensor") -> "Tensor":
    return x.relu().square()
