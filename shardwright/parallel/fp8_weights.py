"""Casting each weight to fp8 once for all the micro-batches of a step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.kernels.fp8 import CastWeight, cast_weight
from shardwright.parallel.stage import Stage


class MatmulLayer(nn.Module):
    """A layer whose matmul may run in fp8. While a step runs, `fp8_cast` may have its weight in that format."""

    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.fp8_cast: CastWeight | None = None

    def fp8_matrices(self) -> Tensor | None:
        """Return the weight in the shape that its fp8 kernel takes, or None if the matmul does not run in fp8."""
        raise NotImplementedError

    def with_fp8_cast(self, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Give a kernel the cast weight, if there is one. Otherwise an fp8 kernel casts the weight itself."""
        return kernel if self.fp8_cast is None else partial(kernel, cast=self.fp8_cast)


class Fp8Weights:
    """Keeps the casts of some stages' weights from their first use in a step until its end.

    A segment's weights are cast when it is first called, since until then they may still be arriving from other ranks.
    """

    def __init__(self, stages: Sequence[Stage], is_compiled: bool) -> None:
        self._layers: list[MatmulLayer] = []
        self._is_in_step = False
        self._cast = torch.compile(cast_weight, dynamic=False) if is_compiled else cast_weight
        for stage in stages:
            layers = {layer.weight: layer for layer in fp8_layers(stage)}
            self._layers += layers.values()
            for module, weights in stage.segments().items():
                if used := [layers[weight] for weight in weights if weight in layers]:
                    module.register_forward_pre_hook(partial(self._cast_weights, used))

    def begin(self) -> None:
        """Keep casts from now on. The weights must not change until `finish`."""
        self.finish()
        self._is_in_step = True

    def finish(self) -> None:
        """Free the casts."""
        self._is_in_step = False
        for layer in self._layers:
            layer.fp8_cast = None

    def _cast_weights(self, layers: Sequence[MatmulLayer], *_: Any) -> None:
        for layer in layers:
            matrices = layer.fp8_matrices() if self._is_in_step and layer.fp8_cast is None else None
            if matrices is not None:
                layer.fp8_cast = self._cast(matrices.detach())


def fp8_layers(model: nn.Module) -> list[MatmulLayer]:
    """Return the layers of a model whose matmuls run in fp8."""
    return [layer for layer in model.modules() if isinstance(layer, MatmulLayer) and layer.fp8_matrices() is not None]
