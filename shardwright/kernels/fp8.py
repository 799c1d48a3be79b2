"""Matmuls in 8 bits through torchao, for `train.precision=fp8`. Weights and activations stay in bf16.

Each operand is scaled by its own largest value at each use, so there is no state to save. Inputs and weights become
e4m3, and gradients e5m2. A CPU rounds in the same way, and multiplies in fp32.
"""

from importlib.util import find_spec

import torch
from torch import Tensor

from shardwright.errors import UserError, missing_extra

_OLDEST_GPU = (8, 9)


def require(on_gpus: bool) -> None:
    """Raise a `UserError` unless fp8 matmuls can run here."""
    if find_spec("torchao") is None:
        raise missing_extra("train.precision=fp8", "fp8", "torchao")
    if on_gpus and torch.cuda.get_device_capability() < _OLDEST_GPU:
        raise UserError(
            f"train.precision=fp8 needs a GPU with 8-bit matmuls, such as an H100 or an L40, and this is a "
            f"{torch.cuda.get_device_name()}. Set train.precision=bf16."
        )


def linear(x: Tensor, weight: Tensor, emulate: bool = False) -> Tensor:
    """Compute `x @ weight.T` in fp8. With `emulate`, round to fp8 and multiply in fp32."""
    from shardwright.kernels.from_torchao import SETTINGS, matmul  # torchao is optional, and takes seconds to import.

    return matmul.apply(x, weight.T, *SETTINGS[emulate])
