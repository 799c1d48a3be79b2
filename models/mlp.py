"""The decoder's MLP for use on its own, with the arguments and the state dict of flash-attention's modules."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import round_up
from shardwright.errors import UserError
from shardwright.models.ffn.dense import Activation, FeedForward
from shardwright.models.init import fill_like_linear
from shardwright.parallel.groups import Group, config_for_group, size_of


class Mlp(FeedForward):
    """An MLP whose width the ranks of `process_group` may split. All its gradients are whole without further steps."""

    is_gated = False

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] | None = None,
        *,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int | None = None,
        return_residual: bool = False,
        process_group: Group = None,
        sequence_parallel: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if self.is_gated:
            width = round_up(hidden_features or 8 * in_features // 3, multiple_of or 128)
            between_matmuls = Activation(activation or torch.sigmoid, parts=2)
        else:
            width = round_up(hidden_features or 4 * in_features, multiple_of or 1)
            between_matmuls = Activation(activation or F.gelu, parts=1)
        if width % size_of(process_group):
            raise UserError(f"{size_of(process_group)} ranks cannot split a hidden width of {width} evenly")
        config = config_for_group(process_group, sequence_parallel, dtype or torch.get_default_dtype())
        outputs = out_features or in_features
        with torch.device(device or torch.get_default_device()):
            super().__init__(config, in_features, width, outputs, between_matmuls, fc1_bias=bias1, fc2_bias=bias2)
        if isinstance(activation, nn.Module):
            self.activation_module = activation  # It may have parameters, or act differently in evaluation.
        self.return_residual = return_residual
        fill_like_linear(self.fc1, self.fc2)

    def forward(self, x: Tensor) -> Any:  # type: ignore[override]
        y = super().forward(x)
        return (y, x) if self.return_residual else y


class GatedMlp(Mlp):
    """An MLP that computes value × activation(gate). The value is the first half of `fc1`."""

    is_gated = True


# These are flash-attention's names for the two classes with a process group.
ParallelMLP = Mlp
ParallelGatedMlp = GatedMlp
