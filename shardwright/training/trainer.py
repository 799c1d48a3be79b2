"""One training step, and forward passes for evaluation, on this rank's part of the model."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.data.batch import IGNORED, Batch
from shardwright.models.language_model import PassOptions
from shardwright.models.mtp import MTP_LABELS, MTP_LOSS
from shardwright.models.output import RECIPE_METRICS, Prediction
from shardwright.models.statistics import ActivationStatistics, StepStatistics
from shardwright.optim.groups import frozen_names
from shardwright.optim.optimizer import ShardedOptimizer
from shardwright.parallel.adapters import is_adapter
from shardwright.parallel.exact_sums import exact_scale
from shardwright.parallel.pipeline import Pipeline
from shardwright.parallel.placement import Piece, placement_of
from shardwright.parallel.randomness import sample_seeds
from shardwright.parallel.world import World
from shardwright.registry import RECIPES
from shardwright.training.balance import Balance
from shardwright.training.building import build_stages, dtype_of
from shardwright.training.companions import CompanionModel
from shardwright.training.qk_clip import QkClip

# fp16's loss scale multiplies the summed loss, in whose gradient a token's share is about 1.
FIRST_SCALE = 2.0**10
SMALLEST_SCALE = 2.0**-10
STEPS_TO_DOUBLE_SCALE = 1000
RECIPE_CROSS_ENTROPY = RECIPE_METRICS + "cross_entropy"

# An observer is called when a step's gradients are ready. It returns a function that is called after the update, and
# that returns metrics.
Observer = Callable[[], Callable[[], dict[str, Any]]]


class StepResult(NamedTuple):
    """What a step has measured. It is equal on all ranks."""

    loss: float
    grad_norm: float
    """The norm before clipping."""
    tokens: int
    """The number of counted labels."""
    metrics: dict[str, Any]
    """The metrics of MoE layers, MTP, fp16, the recipe and the observers."""

    @property
    def judged_loss(self) -> float:
        """The loss by which the run's health is judged: the cross-entropy, if a recipe logs that beside its loss."""
        return self.metrics.get(RECIPE_CROSS_ENTROPY, self.loss)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class _LossWeights(NamedTuple):
    """megatron-core divides a step's gradient by its number of labels. These factors put other counts in its place."""

    labels_per_token: Tensor | float = 1.0
    """For the auxiliary losses, which are means over the real tokens."""
    labels_per_denominator: Tensor | float = 1.0
    """For a recipe's loss that has a denominator of its own."""
    denominator: Tensor | None = None


class Trainer:
    """Before the first step, fill `optimizer.pieces("weight")` and the companions' pieces, and start the optimizer."""

    def __init__(self, world: World, config: Config, end_id: int | None = None) -> None:
        self.world = world
        self.config = config
        self.recipe = RECIPES.of(config)
        if config.train.deterministic:
            _use_deterministic_kernels()
        self.loss_scale = FIRST_SCALE if dtype_of(config.train) == torch.float16 else None

        self.stages = build_stages(world, config, end_id)
        self.spec = self.stages[0].spec
        self._freeze_parameters()
        self.pipeline = Pipeline(world, self.stages)
        self.optimizer = ShardedOptimizer(self.pipeline, config)
        self.companions = {
            name: CompanionModel(world, companion, end_id) for name, companion in config.companion_configs().items()
        }

        self.balance = Balance(self.spec, self.stages)
        self.qk_clip = QkClip(self.spec, self.stages)
        self._recipe_metrics = [RECIPE_METRICS + name for name in self.recipe.metrics]
        scalars = ["loss", "labels", "denominator", MTP_LOSS, MTP_LABELS, *self._recipe_metrics]
        sizes = dict.fromkeys(scalars, 1) | {"squared_grad_norm": 2} | self.balance.statistic_sizes()
        self.statistics = StepStatistics(sizes, world.device, self.qk_clip.maximum_sizes())

    def _freeze_parameters(self) -> None:
        if self.recipe.trains_all and not self.config.optim.groups:
            return
        frozen = frozen_names(self.config)
        for stage in self.stages:
            for name, parameter in stage.named_parameters():
                if (placement_of(parameter).name or name) in frozen:
                    parameter.requires_grad = False

    def state(self) -> dict[str, list[Piece]]:
        """Return this rank's part of all that a checkpoint holds, by kind. With LoRA, that is only the adapters."""
        state = self.optimizer.state()
        if self.spec.has_adapters:
            state["weight"] = [piece for piece in state["weight"] if is_adapter(piece.name)]
        return state

    def step(self, step: int, batch: Batch[np.ndarray], lr: float, observers: Iterable[Observer] = ()) -> StepResult:
        """Train on this data rank's micro-batches."""
        result = self.compute_gradients(step, self.inputs(batch))
        after_update = [observer() for observer in observers if result.is_finite]
        self.update(result, lr)
        for observe in after_update:
            result.metrics.update(observe())
        return result

    def compute_gradients(self, step: int, batch: Batch[Tensor]) -> StepResult:
        """Run the forward and backward passes, and leave the gradient of the global batch's loss in the buffers.

        In fp16, a step whose gradients overflow is done again at half the loss scale. Where they overflow depends on
        the layout, so skipping such a step, as Megatron-LM does, would change the run.
        """
        weights = self._loss_weights(batch)
        dropout_seeds = self._dropout_seeds(step, batch)
        companions = {name: companion.predict(batch) for name, companion in self.companions.items()}
        for loss_scale in self._loss_scales(step, batch):
            options = [
                PassOptions(
                    result=self.recipe.loss,
                    loss_scale=loss_scale,
                    labels_per_token=weights.labels_per_token,
                    dropout_seeds=None if dropout_seeds is None else dropout_seeds[number],
                    companions={name: predictions[number] for name, predictions in companions.items() if predictions},
                    statistics=self.statistics,
                )
                for number in range(len(batch.tokens))
            ]
            self.statistics.clear()
            self.pipeline.zero_gradients()
            loss_factor = loss_scale * weights.labels_per_denominator
            with self.balance.explaining_out_of_memory():
                losses = self.pipeline.run(batch, options, (self.config.seed, step), loss_factor)
            self.pipeline.finish_gradients(loss_scale)
            result = self._all_reduce_result(batch, losses, weights.denominator)
            if result.is_finite or not math.isfinite(result.loss):  # The scale cannot be to blame for the loss.
                break
        if self.loss_scale is not None and result.is_finite:
            self.loss_scale = result.metrics["loss_scale"] = loss_scale
        return result

    def update(self, result: StepResult, lr: float) -> None:
        """Clip and apply the gradients. If they or the loss are not finite, every rank leaves everything as it is."""
        if result.is_finite:
            max_norm = self.config.optim.clip_grad
            gradient_divisor = max(result.grad_norm / max_norm, 1.0) if max_norm else 1.0
            self.optimizer.step(lr, gradient_divisor, self.qk_clip.row_factors(self.statistics))
            self.balance.update_biases(self.statistics)

    def _loss_scales(self, step: int, batch: Batch[Tensor]) -> Iterator[float]:
        """Yield the loss scales to try in turn. Only fp16 has more than one."""
        if self.loss_scale is None:
            tokens = batch.tokens.numel() * self.world.data_size
            yield exact_scale(tokens) if self.config.train.deterministic else 1.0
            return
        scale = self.loss_scale * (2 if step % STEPS_TO_DOUBLE_SCALE == 0 else 1)
        yield scale
        while scale > SMALLEST_SCALE:
            scale /= 2
            yield scale

    def _dropout_seeds(self, step: int, batch: Batch[Tensor]) -> Tensor | None:
        """Return the `[micro-batches, batch]` seeds of this data rank's samples, or None without dropout."""
        if not self.spec.has_dropout:
            return None
        micro_batches, _, micro_batch_size = batch.tokens.shape
        samples = torch.arange(micro_batches * self.world.data_size * micro_batch_size, device=self.world.device)
        local_samples = samples.view(micro_batches, self.world.data_size, -1)[:, self.world.data_rank]
        return sample_seeds(self.config.seed, step, local_samples)

    def _loss_weights(self, batch: Batch[Tensor]) -> _LossWeights:
        """Count over the global batch, if the model or the recipe needs it. The host does not wait for the counts."""
        has_denominator = self.recipe.has_own_denominator
        if not (self.spec.has_auxiliary_loss or has_denominator):
            return _LossWeights()
        counts = torch.zeros(3, dtype=torch.float64, device=self.world.device)
        labels, tokens, denominator = counts
        labels += (batch.labels != IGNORED).sum()
        tokens += batch.real_tokens
        if has_denominator:
            denominator += sum(self.recipe.denominator(batch[number]) for number in range(len(batch.tokens)))
        dist.all_reduce(counts)
        counts /= self.world.layout.world_size // self.world.data_size  # So many ranks have the same samples.
        labels_per_token = (labels / tokens.clamp(min=1)).float()
        if not has_denominator:
            return _LossWeights(labels_per_token)
        denominator = denominator.where(denominator != 0, 1)
        return _LossWeights(labels_per_token, (labels.clamp(min=1) / denominator).float(), denominator)

    def _all_reduce_result(self, batch: Batch[Tensor], losses: list[Tensor], denominator: Tensor | None) -> StepResult:
        """Sum all that the ranks have measured in one all-reduce. This is the step's one host sync."""
        self.statistics.add(self._loss_and_labels(batch, losses) | {"squared_grad_norm": self.optimizer.squared_norm()})
        if denominator is not None and self.world.rank == 0:
            self.statistics.add({"denominator": denominator})
        sums = self.statistics.all_reduce()
        total = {name: sum(values) for name, values in sums.items()}
        divisor = total["denominator"] or max(total["labels"], 1)
        metrics = self.balance.metrics(sums) | {name: total[name] / divisor for name in self._recipe_metrics}
        if total[MTP_LABELS]:
            metrics[MTP_LOSS] = total[MTP_LOSS] / total[MTP_LABELS]
        grad_norm = math.sqrt(max(total["squared_grad_norm"], 0.0))
        return StepResult(total["loss"] / divisor, grad_norm, round(total["labels"]), metrics)

    def _loss_and_labels(self, batch: Batch[Tensor], losses: list[Tensor]) -> dict[str, Tensor]:
        """Return this rank's share of both sums. All tensor ranks of the last stage have them, and the first counts."""
        if not losses or self.world.tensor_rank != 0:
            return {}
        return {
            "loss": torch.stack(losses).sum(dtype=torch.float64),
            "labels": self.pipeline.count_labels(batch).sum(dtype=torch.float64),
        }

    def evaluate(self, batches: Iterable[Batch[np.ndarray]]) -> tuple[float, int]:
        """Return the mean cross-entropy without dropout, and the number of labels that it is over."""
        statistics = StepStatistics({"loss": 1, "labels": 1}, self.world.device)
        for batch in map(self.inputs, batches):
            losses = self.pipeline.run(batch, [PassOptions()] * len(batch.tokens))
            statistics.add(self._loss_and_labels(batch, losses))
        (loss,), (labels,) = statistics.all_reduce().values()
        return loss / max(labels, 1), round(labels)

    def read(
        self,
        batch: Batch[Tensor],
        reader: Callable[[Prediction], Tensor],
        activations: ActivationStatistics | None = None,
    ) -> Tensor:
        """Run forward passes without dropout, and return what `reader` makes of each sample's prediction.

        `reader` returns two numbers for each sample. The result is `[micro-batches, batch, 2]`, and is this rank's
        share of a sum over all ranks.
        """
        micro_batches, _, micro_batch_size = batch.tokens.shape
        options = PassOptions(result=lambda prediction, _: reader(prediction), activations=activations)
        results = self.pipeline.run(batch, [options] * micro_batches)
        if results and self.world.tensor_rank == 0:
            return torch.stack(results)
        return torch.zeros(micro_batches, micro_batch_size, 2, dtype=torch.float64, device=self.world.device)

    def count_parameters(self) -> int:
        """Count the parameters of the whole model, without padding, and a tied weight once."""
        local = sum(piece.values.numel() for piece in self.optimizer.pieces("weight") if not piece.is_copy)
        count = torch.tensor([local], dtype=torch.float64, device=self.world.device)
        dist.all_reduce(count)
        return round(count.tolist()[0])

    def inputs(self, batch: Batch[np.ndarray]) -> Batch[Tensor]:
        """Move a batch to the device. The host does not wait for the copies."""
        tensors = batch.map(torch.from_numpy)
        if self.world.device.type != "cuda":
            return tensors
        return tensors.map(lambda tensor: tensor.pin_memory().to(self.world.device, non_blocking=True))


def _use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_num_threads(1)  # A CPU's sums depend on its threads, and those on how many ranks share it.
