"""The MLP's activation functions, under NeMo's names. Only `build` imports torch."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.parse import Positive
from shardwright.models.kinds import PartKind
from shardwright.registry import ACTIVATIONS

if TYPE_CHECKING:
    from torch import Tensor

Function = Callable[["Tensor"], "Tensor"]


class ActivationKind(PartKind):
    """A kind of activation function."""

    parts: ClassVar[int] = 1
    """The number of blocks in the first matmul's output. With 2, the MLP is gated: it computes value × f(gate)."""

    def build(self, model: ModelConfig) -> Function:
        """Return the elementwise function f."""
        raise NotImplementedError

    def value(self, x: "Tensor") -> "Tensor":
        """Transform the value half of a gated MLP before it is multiplied by f(gate)."""
        return x


@ACTIVATIONS.register("gelu")
class Gelu(ActivationKind):
    keys = ("openai_gelu",)

    def build(self, model: ModelConfig) -> Function:
        from torch.nn.functional import gelu

        return partial(gelu, approximate="tanh" if model.openai_gelu else "none")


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
    parts = 2

    def build(self, model: ModelConfig) -> Function:
        from torch.nn.functional import silu

        return silu


@ACTIVATIONS.register("reglu", "fast-reglu")
class ReGlu(ActivationKind):
    parts = 2

    def build(self, model: ModelConfig) -> Function:
        from torch.nn.functional import relu

        return relu


@ACTIVATIONS.register("glu")
class Glu(ActivationKind):
    parts = 2

    def build(self, model: ModelConfig) -> Function:
        from torch.nn.functional import sigmoid

        return sigmoid


@ACTIVATIONS.register("clamped-swiglu")
class ClampedSwiGlu(ActivationKind):
    """The gated activation of gpt-oss."""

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
