"""NVIDIA Apex's kernels, for `train.kernels=apex`. Nothing else uses Apex, even where it is installed."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import UserError

# These are Apex's compiled parts. The package `apex` on PyPI is a web toolkit, and has none of them.
_EXTENSIONS = ("amp_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda")
_PERSISTENT_EXTENSION = "fast_layer_norm"
PERSISTENT_SIZES = (
    *(1024, 1536, 2048, 2304, 3072, 3840, 4096, 5120, 6144, 8192, 10240, 12288),
    *(12800, 15360, 16384, 18432, 20480, 24576, 25600, 30720, 32768, 40960, 49152, 65536),
)


def require(on_gpus: bool) -> None:
    """Raise a `UserError` unless Apex's kernels can run here."""
    missing = [name for name in ("apex", *_EXTENSIONS) if find_spec(name) is None]
    if missing:
        raise UserError(
            f"train.kernels=apex needs NVIDIA Apex with its CUDA extensions, and {', '.join(missing)} cannot be "
            "imported. Use NVIDIA's PyTorch container, or build it from github.com/NVIDIA/apex (the package "
            "`apex` on PyPI is something else), or set train.kernels=torch."
        )
    if not on_gpus:
        raise UserError("Apex's kernels need a GPU, and none is visible. Set train.kernels=torch.")


def has_persistent_norm(size: int) -> bool:
    """Tell whether the persistent LayerNorm kernel is installed, and supports this hidden size."""
    return size in PERSISTENT_SIZES and find_spec(_PERSISTENT_EXTENSION) is not None


@torch.compiler.disable
def fused_norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Apply LayerNorm, or RMSNorm if there is no bias."""
    kernels = importlib.import_module("apex.normalization.fused_layer_norm")
    if bias is None:
        return kernels.fused_rms_norm_affine(x, gain, gain.shape, epsilon)
    return kernels.fused_layer_norm_affine(x, gain, bias, gain.shape, epsilon)


@torch.compiler.disable
def persistent_norm(x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Apply LayerNorm with the kernel that is built for one of `PERSISTENT_SIZES`."""
    kernel = importlib.import_module("apex.contrib.layer_norm.layer_norm").FastLayerNormFN
    memory_efficient = False  # That variant would recover the input from the output.
    return kernel.apply(x, gain, bias, epsilon, memory_efficient)


def add_matmul(buffer: Tensor, a: Tensor, b: Tensor, overwrites: bool = False) -> None:
    """Compute `buffer += a @ b`. The kernel takes `b` as a layer's input, and `a.T` as its output's gradient."""
    kernels = importlib.import_module("fused_weight_gradient_mlp_cuda")
    kernels.wgrad_gemm_accum_fp32(b.contiguous(), a.T.contiguous(), buffer.zero_() if overwrites else buffer)


def fused_adamw(groups: list[dict[str, Any]], **settings: Any) -> torch.optim.Optimizer:
    return importlib.import_module("apex.optimizers").FusedAdam(groups, adam_w_mode=True, **settings)
