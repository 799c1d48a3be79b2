"""One training step, and evaluation, on this rank's part of the model."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, TrainConfig
from shardwright.data.batch import IGNORED, Batch
from shardwright.kernels.table import KernelOptions
from shardwright.models.decoder import DTYPES
from shardwright.models.language_model import LanguageModel
from shardwright.models.stages import stage_layers
from shardwright.optim.groups import frozen_names
from shardwright.optim.optimizer import ShardedOptimizer
from shardwright.parallel.config import megatron_config
from shardwright.parallel.gradients import exact_scale
from shardwright.parallel.pipeline import Pipeline
from shardwright.parallel.placement import placement_of
from shardwright.parallel.world import World
from shardwright.registry import RECIPES
from shardwright.training.balance import Balance

# fp16's factor on the gradients of the summed loss, in which a token's is about 1.
FIRST_SCALE, SMALLEST_SCALE, STEPS_TO_DOUBLE_SCALE = 2.0**10, 2.0**-10, 1000

# It looks at a step's gradients, and gives what looks at the updated weights and returns metrics.
Observer = Callable[[], Callable[[], dict[str, Any]]]


class StepResult(NamedTuple):
    """Equal on all ranks."""

    loss: float
    grad_norm: float  # before clipping
    tokens: int
    metrics: dict[str, Any]  # of MoE layers, MTP, fp16 and observers

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def dtype_of(train: TrainConfig) -> torch.dtype:
    """Of weights and activations."""
    return DTYPES["bf16" if train.precision == "fp8" else train.precision or "fp32"]


def requested_kernels(train: TrainConfig) -> KernelOptions:
    return KernelOptions(train.kernels == "apex", train.precision == "fp8", bool(train.compile), train.deterministic)


def has_dropout(model: ModelConfig) -> bool:
    return any((model.hidden_dropout, model.attention_dropout, model.ffn_dropout, model.moe_dropout))


def _use_repeatable_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_num_threads(1)  # a CPU's sums depend on its threads, and those on how many ranks share it


class Trainer:
    """Fill `optimizer.pieces`, and call `optimizer.start`, before the first step."""

    def __init__(self, world: World, config: Config, end_id: int | None = None) -> None:
        self.world, self._seed, self._clip = world, config.seed, config.optim.clip_grad
        self.recipe, model = RECIPES.of(config), config.model
        self._has_balancing_loss = bool(model.moe_aux_loss_coeff or model.moe_z_loss_coeff)
        self._is_exact = config.train.deterministic
        if self._is_exact:
            _use_repeatable_kernels()
        dtype = dtype_of(config.train)
        self.loss_scale = FIRST_SCALE if dtype == torch.float16 else None
        megatron = megatron_config(world.layout, config.model, dtype, requested_kernels(config.train))
        with world.device:
            numbers, layers = range(world.layout.virtual_pipeline), stage_layers(config)
            self.stages = [
                LanguageModel(megatron, model, n, end_id, self.recipe.loss, layers, config.optim.z_loss)
                for n in numbers
            ]
        frozen = frozen_names(config) if config.optim.groups or not self.recipe.trains_all else ()
        for name, parameter in (each for stage in self.stages for each in stage.named_parameters()):
            parameter.requires_grad &= (placement_of(parameter).name or name) not in frozen
        self.balance = Balance(model, self.stages, world.device)
        self.pipeline = Pipeline(world, self.stages, has_dropout(model))
        self.optimizer = ShardedOptimizer(self.pipeline, config)

    def step(self, step: int, batch: Batch[np.ndarray], lr: float, observers: Iterable[Observer] = ()) -> StepResult:
        """Train on this data rank's micro-batches."""
        result = self.compute_gradients(step, self.inputs(batch))
        after_update = [observer() for observer in observers if result.is_finite]
        self.update(result, lr)
        for observe in after_update:
            result.metrics.update(observe())
        return result

    def compute_gradients(self, step: int, batch: Batch[Tensor]) -> StepResult:
        """In fp16, a step whose gradients overflow is done again at half the scale.

        Where they overflow depends on the layout, so passing over such a step would change the run.
        """
        if self.loss_scale is None:
            tokens = batch.tokens.numel() * self.world.data_size
            return self._attempt(step, batch, exact_scale(tokens) if self._is_exact else 1.0)
        scale = self.loss_scale * (2 if step % STEPS_TO_DOUBLE_SCALE == 0 else 1)
        while not (result := self._attempt(step, batch, scale)).is_finite:
            if scale <= SMALLEST_SCALE or not math.isfinite(result.loss):
                return result  # the scale is not to blame
            scale /= 2
        self.loss_scale = result.metrics["loss_scale"] = scale
        return result

    def _attempt(self, step: int, batch: Batch[Tensor], scale: float) -> StepResult:
        sums, mtp = self.balance.sums.zero_(), self.stages[-1].mtp_totals.zero_()
        totals = self.pipeline.forward_backward(batch, (self._seed, step), scale, self._counted_share(batch))
        shares = torch.cat([totals, mtp, self.optimizer.squared_norm(), sums.flatten()])
        loss, counted, mtp_loss, mtp_counted, squares, more_squares, *tallies = _sum_over_ranks(shares)
        sums.copy_(shares[6:].view_as(sums))
        metrics = self.balance.metrics(tallies) | ({"mtp_loss": mtp_loss / mtp_counted} if mtp_counted else {})
        return StepResult(loss / max(counted, 1), math.sqrt(max(squares + more_squares, 0.0)), round(counted), metrics)

    def _counted_share(self, batch: Batch[Tensor]) -> Tensor | float:
        """Of all ranks' real tokens, those with a label. Only the balancing losses need it."""
        if not self._has_balancing_loss:
            return 1.0
        counted = (batch.labels != IGNORED).sum()
        sums = torch.stack([counted, torch.zeros_like(counted) + batch.real_tokens])
        dist.all_reduce(sums)
        return (sums[0].double() / sums[1].clamp(min=1)).float()

    def update(self, result: StepResult, lr: float) -> None:
        """Clip and apply the gradients. If they or the loss are not finite, every rank leaves all as it is."""
        if result.is_finite:
            self.optimizer.step(lr, max(result.grad_norm / self._clip, 1.0) if self._clip else 1.0)
            self.balance.update_biases()

    def evaluate(self, batches: Iterable[Batch[np.ndarray]]) -> tuple[float, int]:
        """The mean loss, and the number of tokens that it is over."""
        totals = torch.stack([self.pipeline.forward(self.inputs(batch)) for batch in batches]).sum(0)
        loss, counted = _sum_over_ranks(totals)
        return loss / counted, round(counted)

    def count_parameters(self) -> int:
        """Of the whole model, without padding, and a tied weight once."""
        pieces = self.optimizer.pieces("weight")
        mine = sum(piece.values.numel() for piece in pieces if not piece.is_copy)
        return round(_sum_over_ranks(torch.tensor([mine], dtype=torch.float64, device=self.world.device))[0])

    def inputs(self, batch: Batch[np.ndarray]) -> Batch[Tensor]:
        """On the device. The host does not wait for the copies."""
        tensors, device = batch.map(torch.from_numpy), self.world.device
        return tensors.map(lambda x: x.pin_memory().to(device, non_blocking=True)) if device.type == "cuda" else tensors


def _sum_over_ranks(shares: Tensor) -> list[float]:
    dist.all_reduce(shares)
    return shares.tolist()
