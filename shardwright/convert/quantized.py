"""Weights in block fp8, as DeepSeek-V3's, or in MXFP4, as gpt-oss's, read as the values that they stand for."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

from shardwright.convert.tensors import VALUES_AT_ONCE, Lazy
from shardwright.errors import UserError
from shardwright.files import read_json

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of e2m1, whose fourth bit is the sign
_EXPONENT_BIAS, _BYTES_A_BLOCK = 127, 16


def dequantized(tensors: Mapping[str, Lazy], config: Path) -> dict[str, Lazy]:
    """Nothing is rounded: fp8 times its scale becomes fp32, and MXFP4 bf16."""
    settings = (read_json(config).get("quantization_config") if config.is_file() else None) or {}
    result = dict(tensors)
    for name, lazy in tensors.items():
        if lazy.dtype == torch.float8_e4m3fn:
            scales, block = result.pop(f"{name}_scale_inv", None), settings.get("weight_block_size", [])
            is_whole = isinstance(block, list) and len(block) == len(lazy.shape) == 2 and min(block) > 0
            if not is_whole or not scales or scales.shape != tuple(map(_blocks, lazy.shape, block)):
                raise UserError(
                    f"{name} in {config.parent} is in fp8, and has no {name}_scale_inv with a scale for each block of "
                    "the quantization_config's weight_block_size. Use the unquantized model."
                )
            result[name] = Lazy.of_rows(lazy.shape, torch.float32, partial(_fp8_rows, lazy, scales, *block))
        elif name.endswith("_blocks") and settings.get("quant_method") == "mxfp4":
            plain = name.removesuffix("_blocks")
            scales = result.pop(f"{plain}_scales", None)
            if len(lazy.shape) != 4 or not scales or (*scales.shape, _BYTES_A_BLOCK) != lazy.shape:
                raise UserError(f"{name} in {config.parent} does not fit {plain}_scales. Download them again.")
            experts, outputs, blocks, _ = result.pop(name).shape
            shape = experts, 2 * _BYTES_A_BLOCK * blocks, outputs
            result[plain] = Lazy.of_rows(shape, torch.bfloat16, partial(_mxfp4_experts, lazy, scales))
    return result


def _blocks(size: int, block: int) -> int:
    return math.ceil(size / block)


def _fp8_rows(values: Lazy, scales: Lazy, height: int, width: int, start: int, stop: int) -> Iterator[torch.Tensor]:
    whole, factors = values.load(), scales.load().float()
    for rows in torch.arange(start, stop).split(max(VALUES_AT_ONCE // whole.shape[1], 1)):
        own = factors[rows // height].repeat_interleave(width, 1)[:, : whole.shape[1]]
        yield whole[rows[0] : rows[-1] + 1].float() * own


def _mxfp4_experts(blocks: Lazy, scales: Lazy, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Each as `[1, inputs, outputs]`. A byte has two inputs, the first in its low bits, and 32 share a power of two."""
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.bfloat16)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)  # by the byte
    for expert in range(start, stop):
        powers = torch.exp2(scales.load()[expert].float() - _EXPONENT_BIAS).bfloat16()
        yield pairs[blocks.load()[expert].int()].flatten(2).mul_(powers[..., None]).flatten(1).T[None]
