"""The health metrics of every `train.health_every` steps. All ranks call these methods together, and get the same."""

import math
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.data.batch import Batch
from shardwright.data.blend import Blend
from shardwright.models.output import Prediction
from shardwright.models.statistics import ActivationStatistics
from shardwright.parallel.placement import Piece
from shardwright.training.building import dtype_of
from shardwright.training.trainer import Trainer

_TIMINGS = 3  # A rank times its matmul this often, and the shortest time counts.


class Monitor:
    """Measures activation sizes, attention logits, losses by source, slow ranks, and the norms of each layer."""

    def __init__(self, trainer: Trainer, config: Config, blend: Blend) -> None:
        self._trainer = trainer
        self._config = config
        self._blend = blend
        self._device = trainer.world.device
        self._seconds_waited = 0.0
        self._last_measured = time.perf_counter()

    def is_due(self, step: int) -> bool:
        return self._config.train.health_every > 0 and step % self._config.train.health_every == 0

    def note_wait(self, seconds: float) -> None:
        """Record that this rank has waited that long for a batch."""
        self._seconds_waited += seconds

    def before_step(self, batch: Batch[np.ndarray], samples: np.ndarray) -> dict[str, float]:
        """Measure with forward passes over a step's batch, in which this rank has the samples of these numbers."""
        inputs = self._trainer.inputs(batch)
        return self._activations(inputs) | self._losses_by_source(inputs, samples) | self._rank_speeds()

    def _activations(self, batch: Batch[Tensor]) -> dict[str, float]:
        """Measure each layer on the step's first sample, which the first data rank has."""
        layout = self._config.parallel
        layers = self._config.model.num_layers
        # An interleaved pipeline needs a micro-batch for each rank, so it gets copies.
        copies = layout.pipeline if layout.virtual_pipeline > 1 else 1
        first_sample = batch.map(lambda tensor: tensor[[0] * copies][..., :1].contiguous())
        measured = ActivationStatistics(layers, self._device)
        self._trainer.read(first_sample, lambda prediction: prediction.hidden.new_zeros(1, 2), measured)
        if self._trainer.world.data_rank != 0:  # It has run a sample only to take part in the collectives.
            measured = ActivationStatistics(layers, self._device)

        sums = torch.stack([measured.sums_of_squares, measured.elements])
        dist.all_reduce(sums)
        dist.all_reduce(measured.largest_logits, dist.ReduceOp.MAX)
        sums_of_squares, elements = sums
        sizes = (sums_of_squares / elements).sqrt().tolist()
        metrics = {f"activation_rms/{layer}": size for layer, size in enumerate(sizes)}
        for layer, logit in enumerate(measured.largest_logits.tolist()):
            if logit != -math.inf:  # Not every mixer has attention logits.
                metrics[f"attention_logit/{layer}"] = logit
        return metrics

    def _losses_by_source(self, batch: Batch[Tensor], samples: np.ndarray) -> dict[str, float]:
        sources = self._blend.sources
        if len(sources) < 2:
            return {}
        losses_and_labels = self._trainer.read(batch, Prediction.losses).flatten(0, 1)
        source_numbers = [self._blend.place(sample).source for sample in samples.ravel().tolist()]
        totals = losses_and_labels.new_zeros(len(sources), 2)
        totals.index_add_(0, torch.tensor(source_numbers, device=self._device), losses_and_labels)
        dist.all_reduce(totals)
        by_source = zip(sources, totals.tolist(), strict=True)
        return {f"loss/{source.name}": loss / labels for source, (loss, labels) in by_source if labels}

    def _rank_speeds(self) -> dict[str, float]:
        """Find the slowest rank. In a step all take as long, so here each times the same matmul on its own."""
        now = time.perf_counter()
        waiting_share = self._seconds_waited / (now - self._last_measured)
        self._seconds_waited = 0.0
        self._last_measured = now

        hidden_size = self._config.model.hidden_size
        tokens = min(self._config.train.seq_length, 4096)
        x = torch.ones(tokens, hidden_size, dtype=dtype_of(self._config.train), device=self._device)
        weight = x.new_ones(hidden_size, hidden_size)

        def matmul_seconds() -> float:
            x[0, 0].item()  # This waits for the device.
            began = time.perf_counter()
            (x @ weight @ weight)[0, 0].item()
            return time.perf_counter() - began

        seconds = min(matmul_seconds() for _ in range(_TIMINGS))
        times, waits = zip(*self._trainer.world.gather((seconds, waiting_share)), strict=True)
        return {
            "slowest_rank": times.index(max(times)),
            "slowest_rank_ratio": round(max(times) / statistics.median_low(times), 3),
            "data_wait_rank": waits.index(max(waits)),
            "data_wait": round(max(waits), 4),
        }

    def norms(self) -> Callable[[], dict[str, float]]:
        """Observe the norms of each layer's gradient, weights and update. This is an `Observer` of the trainer.

        It keeps a copy of this rank's trained master weights during the update.
        """
        optimizer = self._trainer.optimizer
        gradients = [piece for piece in optimizer.pieces("grad") if not piece.is_copy]
        weights = [piece for piece in optimizer.pieces("weight") if not piece.is_copy]
        trained_names = {piece.name for piece in gradients}
        trained = [piece for piece in weights if piece.name in trained_names]
        modules_of_all_ranks = set[str]().union(*self._trainer.world.gather({_module_of(piece) for piece in weights}))
        modules = sorted(modules_of_all_ranks, key=lambda module: (len(module), module))  # Layer 10 follows layer 9.

        def squares_by_module(pieces: Sequence[Piece], tensors: Iterable[Tensor]) -> Tensor:
            sums = torch.zeros(len(modules), dtype=torch.float64, device=self._device)
            for piece, tensor in zip(pieces, tensors, strict=True):
                sums[modules.index(_module_of(piece))] += tensor.float().norm(dim=-1).double().square().sum()
            return sums

        gradient_squares = squares_by_module(gradients, (piece.values for piece in gradients))
        old_weights = [piece.values.clone() for piece in trained]

        def after_update() -> dict[str, float]:
            updates = (old.sub_(new.values) for old, new in zip(old_weights, trained, strict=True))
            update_squares = squares_by_module(trained, updates)
            weight_squares = squares_by_module(weights, (piece.values for piece in weights))
            squares = torch.stack([gradient_squares, weight_squares, update_squares])
            dist.all_reduce(squares)
            metrics: dict[str, float] = {}
            for name, norms in zip(("grad_norm", "weight_norm", "update_norm"), squares.sqrt().tolist(), strict=True):
                metrics |= {f"{name}/{module}": norm for module, norm in zip(modules, norms, strict=True)}
            return metrics

        return after_update


def _module_of(piece: Piece) -> str:
    """Return the number of the decoder layer that `piece` belongs to, or the name of its module outside the layers."""
    layer = re.match(r"decoder\.layers\.(\d+)", piece.name)
    return layer[1] if layer else piece.name.removeprefix("decoder.").partition(".")[0]
