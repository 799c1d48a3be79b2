"""Every kernel that may stand in for an operation's definition, and when. No other code makes that choice.

| Operation | Its definition |
|---|---|
| norm | `models.norms.normalize` |
| attention | `models.attention.explicit_attention` |
| delta rule | `models.mixers.delta_rule.gated_delta_rule` |
| linear | `torch.nn.functional.linear` |
| experts | `models.ffn.moe.expert_matmul.expert_matmul` |
| router | `models.ffn.moe.router.router_logits` |
| weight gradient | `parallel.gradients.add_matmul` |
| optimizer | `torch.optim.AdamW` |

A kernel takes its definition's arguments. Each has a case on which the two are compared: an optional kernel in
training/kernel_check.py, and any other in tests/kernels/cases.py. A test fails without one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels import apex, fla, flash4, flex, fp8, native

Operation = Literal["norm", "attention", "delta rule", "linear", "experts", "router", "weight gradient", "optimizer"]
# A mask is plain if it has nothing but causality, a rule if it follows from distances and documents, a learned rule if
# it also has a trained bias, and dense in any other case.
MaskType = Literal["plain", "rule", "learned rule", "dense"]


class KernelOptions(NamedTuple):
    """The kernels that a run has asked for. Layers find them in the field `kernels` of their config."""

    apex: bool = False
    fp8: bool = False
    compile: bool = False
    exact: bool = False  # `train.deterministic`, which gives the same bits on any number of ranks
    gpu: tuple[int, int] | None = None  # the compute capability that the planner assumes for its meta tensors
    flash4: bool = False


class Target(NamedTuple):
    """The device, the dtype and the run's options, by which a kernel is chosen."""

    gpu: tuple[int, int] | None  # the compute capability, or None on a CPU
    dtype: torch.dtype
    apex: bool = False
    fp8: bool = False
    exact: bool = False
    flash4: bool = False

    def is_gpu_from(self, major: int) -> bool:
        """Tell whether this is a GPU with at least that major compute capability."""
        return self.gpu is not None and self.gpu[0] >= major


class Kernel(NamedTuple):
    """An entry of the table."""

    operation: Operation
    name: str
    function: Callable[..., Any]
    applies: Callable[..., bool]
    """It is called with a `Target` and the operation's facts, as they are given to `choose`."""
    is_optional: bool = False
    """The user asks for it, by a setting or by installing a package, so a run checks it before step 1."""
    is_fp8: bool = False


def _persistent_norm_applies(at: Target, model: ModelConfig, size: int) -> bool:
    return model.persist_layer_norm and apex.has_persistent_norm(size)


def _flash4_applies(at: Target, model: ModelConfig, mask: MaskType, dropout: bool) -> bool:
    # Its backward pass adds up the queries' gradients in any order.
    suits_run = at.flash4 and not at.exact and at.dtype in (torch.bfloat16, torch.float16)
    is_hopper_or_blackwell = at.is_gpu_from(9) and not at.is_gpu_from(11)
    suits_heads = model.attention == "gqa" and model.head_size in flash4.HEAD_SIZES
    only_masks = mask == "rule" and not (dropout or model.needs_attention_logits)
    return suits_run and is_hopper_or_blackwell and suits_heads and only_masks and model.has_fused_attention


def _flex_applies(at: Target, model: ModelConfig, mask: MaskType, dropout: bool) -> bool:
    # Flex attention has no backward pass on a CPU, and it adds up a learned bias's gradient in any order.
    suits_mask = mask == "rule" or (mask == "learned rule" and not at.exact) or (mask == "plain" and dropout)
    return model.has_fused_attention and suits_mask and at.is_gpu_from(8) and at.dtype != torch.float64


def _sdpa_applies(at: Target, model: ModelConfig, mask: MaskType, dropout: bool) -> bool:
    # SDPA draws its own dropout masks, which would depend on the layout.
    return model.has_fused_attention and not dropout and not model.attn_logit_softcapping


def _plain_sdpa_applies(at: Target, model: ModelConfig, mask: MaskType, dropout: bool) -> bool:
    return mask == "plain" and _sdpa_applies(at, model, mask, dropout)


def fla_obstacle(at: Target, model: ModelConfig, decays_by_channel: bool, key_size: int) -> str | None:
    """Return why fla's kernel does not stand in for the delta rule, or None if it does."""
    if at.gpu is None:
        return "fla needs a GPU"
    if not model.has_fused_attention:
        return "model.use_flash_attention is false"
    if at.exact:
        return "fla tunes its kernels on each rank, so they are not deterministic"
    if at.dtype not in (torch.bfloat16, torch.float16):
        return "fla needs 16 bits"
    if key_size > fla.LARGEST_KEY:
        return f"fla takes keys of at most {fla.LARGEST_KEY}"
    return fla.obstacle(at.gpu, decays_by_channel)


def _fla_applies(serves_channels: bool, at: Target, model: ModelConfig, decays_by_channel: bool, key_size: int) -> bool:
    return decays_by_channel == serves_channels and fla_obstacle(at, model, decays_by_channel, key_size) is None


def _grouped_matmul_applies(at: Target, widths: tuple[int, int], rows: int) -> bool:
    # The kernel takes bf16, in rows of a multiple of 16 bytes.
    suits_inputs = at.dtype == torch.bfloat16 and rows > 0 and widths[0] % 8 == 0 and widths[1] % 8 == 0
    return suits_inputs and (at.gpu is None or at.is_gpu_from(8))


def _fp8_grouped_matmul_applies(at: Target, widths: tuple[int, int], rows: int) -> bool:
    return at.fp8 and _grouped_matmul_applies(at, widths, rows) and widths[0] % 16 == 0 and widths[1] % 16 == 0


def _cublas_accumulation_applies(at: Target) -> bool:
    if at.dtype == torch.bfloat16:
        return at.is_gpu_from(8)
    return at.dtype == torch.float16 and at.gpu is not None


_fp8_kernel = partial(Kernel, is_optional=True, is_fp8=True)

# Of an operation's entries, the first that applies is used.
TABLE = (
    Kernel("norm", "Apex's persistent norm", apex.persistent_norm, _persistent_norm_applies, is_optional=True),
    Kernel("norm", "Apex's fused norm", apex.fused_norm, lambda at, model, size: at.apex, is_optional=True),
    Kernel("norm", "PyTorch's norm", native.norm, lambda at, model, size: not model.onnx_safe),
    Kernel("attention", "FlashAttention 4", flash4.attention, _flash4_applies, is_optional=True),
    Kernel("attention", "flex attention", flex.attention, _flex_applies),
    Kernel("attention", "SDPA", native.attention, _plain_sdpa_applies),
    Kernel("attention", "SDPA with a dense mask", native.masked_attention, _sdpa_applies),
    Kernel("delta rule", "fla's Gated DeltaNet", fla.delta_rule, partial(_fla_applies, False), is_optional=True),
    Kernel("delta rule", "fla's KDA", fla.delta_rule, partial(_fla_applies, True), is_optional=True),
    _fp8_kernel("linear", "fp8 matmul", fp8.linear, lambda at: at.fp8 and at.gpu is not None),
    _fp8_kernel("linear", "fp8 matmul (emulated)", partial(fp8.linear, emulate=True), lambda at: at.fp8),
    _fp8_kernel(
        "experts",
        "fp8 grouped matmul",
        fp8.grouped_matmul,
        lambda at, widths, rows: at.gpu == (9, 0) and _fp8_grouped_matmul_applies(at, widths, rows),
    ),
    _fp8_kernel(
        "experts",
        "fp8 grouped matmul (emulated)",
        partial(fp8.grouped_matmul, emulate=True),
        lambda at, widths, rows: at.gpu is None and _fp8_grouped_matmul_applies(at, widths, rows),
    ),
    Kernel(
        "experts",
        "grouped matmul",
        native.grouped_matmul,
        lambda at, widths, rows: at.gpu == (9, 0) and _grouped_matmul_applies(at, widths, rows),
    ),
    Kernel("experts", "grouped matmul (idle experts masked)", native.masked_grouped_matmul, _grouped_matmul_applies),
    Kernel(
        "router",
        "cuBLAS router logits",
        native.wide_linear,
        lambda at: at.dtype == torch.bfloat16 and at.is_gpu_from(8),
    ),
    Kernel("weight gradient", "Apex's gradient accumulation", apex.add_matmul, lambda at: at.apex, is_optional=True),
    Kernel("weight gradient", "cuBLAS gradient accumulation", native.add_matmul, _cublas_accumulation_applies),
    Kernel("optimizer", "Apex's FusedAdam", apex.fused_adamw, lambda at: at.apex and not at.exact, is_optional=True),
)
_BY_NAME = {kernel.name: kernel.function for kernel in TABLE}


def choose(operation: Operation, at: Target, *facts: Any) -> Kernel | None:
    """Return the first kernel of the operation that applies, or None if the definition is to run."""
    for kernel in TABLE:
        if kernel.operation == operation and kernel.applies(at, *facts):
            return kernel
    return None


def stand_in(definition: Callable[..., Any], operation: Operation, at: Target, *facts: Any) -> Callable[..., Any]:
    """Return the function of the kernel that `choose` finds, or else `definition`."""
    kernel = choose(operation, at, *facts)
    return definition if kernel is None else kernel.function


def function_named(name: str | None, definition: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel's function, or `definition` for None. A custom operator can take a name, but no function."""
    return definition if name is None else _BY_NAME[name]


def kernel_options_of(config: object) -> KernelOptions:
    """Return the field `kernels` of an `ExtendedConfig`, or the defaults for a plain `ModelParallelConfig`."""
    return getattr(config, "kernels", KernelOptions())


def target(kernel_options: KernelOptions, device: torch.device, dtype: torch.dtype) -> Target:
    """Describe where an operation on tensors of this device and dtype runs."""
    gpu = torch.cuda.get_device_capability(device) if device.type == "cuda" else kernel_options.gpu
    return Target(gpu, dtype, kernel_options.apex, kernel_options.fp8, kernel_options.exact, kernel_options.flash4)
