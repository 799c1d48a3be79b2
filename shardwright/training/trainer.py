"""One training step, and evaluation, on this rank's part of the model."""

import math
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.data.dataset import PADDING
from shardwright.models.language_model import LanguageModel
from shardwright.parallel.optimizer import ShardedAdamW
from shardwright.parallel.pipeline import IGNORED, Pipeline, megatron_config
from shardwright.parallel.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class StepResult(NamedTuple):
    """Equal on all ranks."""

    loss: float
    grad_norm: float  # before clipping
    tokens: int

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """Fill `optimizer.pieces`, and call `optimizer.start`, before the first step."""

    def __init__(self, world: World, config: Config) -> None:
        self.world, self._seed, self._clip = world, config.seed, config.optim.clip_grad
        if config.train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        megatron = megatron_config(world, config.model, DTYPES[config.train.precision or "fp32"])
        with world.device:
            stages = [LanguageModel(megatron, config.model, n) for n in range(world.layout.virtual_pipeline)]
        if config.train.compile:
            for stage in stages:
                stage.compile_blocks()
        self.pipeline = Pipeline(world, stages)
        self.optimizer = ShardedAdamW(self.pipeline, config.optim)

    def step(self, step: int, batch: np.ndarray, lr: float) -> StepResult:
        """Train on this data rank's `[micro-batches, batch, seq + 1]` tokens."""
        result = self.compute_gradients(step, *self._inputs(batch))
        self.update(result, lr)
        return result

    def compute_gradients(self, step: int, tokens: Tensor, labels: Tensor) -> StepResult:
        totals = self.pipeline.forward_backward(tokens, labels, (self._seed, step))
        loss, counted, squared_norm = _sum_over_ranks(torch.cat([totals, self.optimizer.squared_norm()[None]]))
        return StepResult(loss / max(counted, 1), math.sqrt(squared_norm), round(counted))

    def update(self, result: StepResult, lr: float) -> None:
        """Clip and apply the gradients. If they or the loss are not finite, every rank leaves all as it is."""
        if result.is_finite:
            self.optimizer.step(lr, max(result.grad_norm / self._clip, 1.0) if self._clip else 1.0)

    def evaluate(self, batches: Iterable[np.ndarray]) -> tuple[float, int]:
        """The mean loss, and the number of tokens that it is over."""
        totals = torch.stack([self.pipeline.forward(*self._inputs(batch)) for batch in batches]).sum(0)
        loss, counted = _sum_over_ranks(totals)
        return loss / counted, round(counted)

    def count_parameters(self) -> int:
        """Of the whole model, without padding, and a tied weight once."""
        pieces = self.optimizer.pieces("weight")
        mine = sum(piece.values.numel() for piece in pieces if not piece.is_copy)
        return round(_sum_over_ranks(torch.tensor([mine], dtype=torch.float64, device=self.world.device))[0])

    def _inputs(self, batch: np.ndarray) -> tuple[Tensor, Tensor]:
        """Tokens and labels, each `[micro-batches, seq, batch]`."""
        windows = torch.from_numpy(batch)
        if self.world.device.type == "cuda":
            windows = windows.pin_memory().to(self.world.device, non_blocking=True)
        windows = windows.transpose(1, 2).contiguous()
        labels = windows[:, 1:]
        return windows[:, :-1].clamp(min=0), labels.masked_fill(labels == PADDING, IGNORED)


def _sum_over_ranks(shares: Tensor) -> list[float]:
    dist.all_reduce(shares)
    return shares.tolist()
