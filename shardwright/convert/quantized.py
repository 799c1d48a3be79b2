"""Dequantizing weights that are stored in block fp8, as DeepSeek-V3's are, or in MXFP4, as gpt-oss's are."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from shardwright.convert.tensors import VALUES_AT_ONCE, LazyTensor
from shardwright.errors import UserError
from shardwright.files import read_json
from shardwright.store.url_path import AnyPath

# The low three bits of an e2m1 value choose one of these magnitudes, and the fourth bit is the sign.
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MXFP4_EXPONENT_BIAS = 127
_MXFP4_BLOCK_BYTES = 16


def dequantize(tensors: Mapping[str, LazyTensor], config_path: AnyPath) -> dict[str, LazyTensor]:
    """Replace quantized tensors and their scales with the values that they stand for.

    Nothing is rounded: fp8 times its scale becomes fp32, and MXFP4 becomes bf16.
    """
    config = read_json(config_path) if config_path.is_file() else {}
    settings = config.get("quantization_config") or {}
    folder = config_path.parent
    result = dict(tensors)
    for name, lazy in tensors.items():
        if lazy.dtype == torch.float8_e4m3fn:
            scales = result.pop(f"{name}_scale_inv", None)
            block_shape = settings.get("weight_block_size", [])
            if not scales or not _has_one_scale_per_block(lazy, scales, block_shape):
                raise UserError(
                    f"{name} in {folder} is in fp8, and has no {name}_scale_inv with a scale for each block of "
                    "the quantization_config's weight_block_size. Use the unquantized model."
                )
            result[name] = LazyTensor.of_rows(
                lazy.shape, torch.float32, partial(_read_fp8_rows, lazy, scales, *block_shape)
            )
        elif name.endswith("_blocks") and settings.get("quant_method") == "mxfp4":
            plain_name = name.removesuffix("_blocks")
            scales = result.pop(f"{plain_name}_scales", None)
            if len(lazy.shape) != 4 or not scales or (*scales.shape, _MXFP4_BLOCK_BYTES) != lazy.shape:
                raise UserError(f"{name} in {folder} does not fit {plain_name}_scales. Download them again.")
            del result[name]
            experts, outputs, blocks, _ = lazy.shape
            shape = (experts, 2 * _MXFP4_BLOCK_BYTES * blocks, outputs)
            result[plain_name] = LazyTensor.of_rows(shape, torch.bfloat16, partial(_read_mxfp4_experts, lazy, scales))
    return result


def _has_one_scale_per_block(matrix: LazyTensor, scales: LazyTensor, block_shape: Any) -> bool:
    if not isinstance(block_shape, list) or len(block_shape) != 2 or len(matrix.shape) != 2 or min(block_shape) <= 0:
        return False
    return scales.shape == tuple(math.ceil(size / block) for size, block in zip(matrix.shape, block_shape, strict=True))


def _read_fp8_rows(
    matrix: LazyTensor, scales: LazyTensor, block_rows: int, block_columns: int, start: int, stop: int
) -> Iterator[torch.Tensor]:
    """Yield the rows from `start` to `stop` of an fp8 matrix in fp32, each value multiplied by its block's scale."""
    values = matrix.load()
    block_scales = scales.load().float()
    columns = values.shape[1]
    for rows in torch.arange(start, stop).split(max(VALUES_AT_ONCE // columns, 1)):
        value_scales = block_scales[rows // block_rows].repeat_interleave(block_columns, 1)[:, :columns]
        yield values[rows[0] : rows[-1] + 1].float() * value_scales


def _read_mxfp4_experts(blocks: LazyTensor, scales: LazyTensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Yield the experts from `start` to `stop` in bf16, each as `[1, inputs, outputs]`.

    `blocks` is `[experts, outputs, blocks, 16]`. A byte holds two inputs, the first in its low bits. The 32 inputs of
    a block share a power of two, whose biased exponent is in `scales`, which is `[experts, outputs, blocks]`.
    """
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.bfloat16)
    nibble_values = torch.cat([magnitudes, -magnitudes])
    byte_values = torch.stack([nibble_values.repeat(16), nibble_values.repeat_interleave(16)], 1)  # [256, 2]
    for expert in range(start, stop):
        powers = torch.exp2(scales.load()[expert].float() - _MXFP4_EXPONENT_BIAS).bfloat16()
        values = byte_values[blocks.load()[expert].int()].flatten(2)  # [outputs, blocks, 32]
        yield values.mul_(powers[..., None]).flatten(1).T[None]
