"""Health metrics, every `train.health_every` steps. All ranks call these together, and get the same."""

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
from shardwright.models.gauge import new_gauge
from shardwright.models.output import Prediction
from shardwright.parallel.placement import Piece
from shardwright.parallel.world import gather
from shardwright.training.trainer import Trainer, dtype_of

_TIMINGS = 3  # of which the shortest counts


def _part_of(piece: Piece) -> str:
    """A decoder layer's number, or the name of a module outside the layers."""
    layer = re.match(r"decoder\.layers\.(\d+)", piece.name)
    return layer[1] if layer else piece.name.removeprefix("decoder.").partition(".")[0]


class Monitor:
    def __init__(self, trainer: Trainer, config: Config, blend: Blend) -> None:
        self._trainer, self._config, self._blend, self._device = trainer, config, blend, trainer.world.device
        self._waited, self._since = 0.0, time.perf_counter()

    def is_due(self, step: int) -> bool:
        return self._config.train.health_every > 0 and step % self._config.train.health_every == 0

    def note_wait(self, seconds: float) -> None:
        """For a batch."""
        self._waited += seconds

    def before_step(self, batch: Batch[np.ndarray], samples: np.ndarray) -> dict[str, float]:
        """What forward passes without dropout show of a step's batch, in which this rank has these `samples`."""
        inputs = self._trainer.inputs(batch)
        return self._activations(inputs) | self._losses_by_source(inputs, samples) | self._speeds()

    def _activations(self, batch: Batch[Tensor]) -> dict[str, float]:
        """Of the step's first sample, which the first data rank has. The others only keep its collectives company."""
        layers, layout = self._config.model.num_layers, self._config.parallel
        gauge, rounds = new_gauge(layers, self._device), layout.pipeline if layout.virtual_pipeline > 1 else 1
        first = batch.map(lambda x: x[[0] * rounds][..., :1].contiguous())
        self._trainer.pipeline.read(first, lambda prediction: gauge.squares.new_zeros(1, 2), gauge)
        squares, logits, _ = gauge if self._trainer.world.data_rank == 0 else new_gauge(layers, self._device)
        dist.all_reduce(squares)
        dist.all_reduce(logits, dist.ReduceOp.MAX)
        sizes = (squares[:, 0] / squares[:, 1]).sqrt().tolist()
        row = {f"activation_rms/{layer}": size for layer, size in enumerate(sizes)}
        # A plugin's attention may have no logits.
        return row | {f"attention_logit/{layer}": x for layer, x in enumerate(logits.tolist()) if x != -math.inf}

    def _losses_by_source(self, batch: Batch[Tensor], samples: np.ndarray) -> dict[str, float]:
        blend = self._blend
        if len(blend.sources) < 2:
            return {}
        losses = self._trainer.pipeline.read(batch, Prediction.losses).flatten(0, 1)
        sources = torch.tensor([blend.place(number).source for number in samples.ravel().tolist()], device=self._device)
        totals = losses.new_zeros(len(blend.sources), 2).index_add_(0, sources, losses)
        dist.all_reduce(totals)
        named = zip(blend.sources, totals.tolist(), strict=True)
        return {f"loss/{source.name}": loss / count for source, (loss, count) in named if count}

    def _speeds(self) -> dict[str, float]:
        """In a step, ranks wait for each other and so all take as long. Here each times the same matmul alone."""
        model, train, now = self._config.model, self._config.train, time.perf_counter()
        x = torch.ones(min(train.seq_length, 4096), model.hidden_size, dtype=dtype_of(train), device=self._device)
        weight = x.new_ones(model.hidden_size, model.hidden_size)

        def seconds() -> float:
            x[0, 0].item()  # which waits for the device
            began = time.perf_counter()
            (x @ weight @ weight)[0, 0].item()
            return time.perf_counter() - began

        own = min(seconds() for _ in range(_TIMINGS)), self._waited / (now - self._since)
        self._waited, self._since = 0.0, now
        times, waits = zip(*gather(own), strict=True)
        return {
            "slowest_rank": times.index(max(times)),
            "slowest_rank_ratio": round(max(times) / statistics.median_low(times), 3),
            "data_wait_rank": waits.index(max(waits)),
            "data_wait": round(max(waits), 4),
        }

    def norms(self) -> Callable[[], dict[str, float]]:
        """An `Observer`. It keeps a copy of this rank's trained master weights during the update."""
        optimizer = self._trainer.optimizer
        gradients, weights = ([x for x in optimizer.pieces(kind) if not x.is_copy] for kind in ("grad", "weight"))
        names = {piece.name for piece in gradients}
        trained = [piece for piece in weights if piece.name in names]
        parts = sorted(set[str]().union(*gather(set(map(_part_of, weights)))), key=lambda part: part.rjust(99))

        def squares(pieces: Sequence[Piece], values: Iterable[Tensor]) -> Tensor:
            sums = torch.zeros(len(parts), dtype=torch.float64, device=self._device)
            for piece, each in zip(pieces, values, strict=True):
                sums[parts.index(_part_of(piece))] += each.float().norm(dim=-1).double().square().sum()
            return sums

        of_gradients = squares(gradients, (piece.values for piece in gradients))
        before = [piece.values.clone() for piece in trained]

        def after_update() -> dict[str, float]:
            of_updates = squares(trained, (old.sub_(new.values) for old, new in zip(before, trained, strict=True)))
            sums = torch.stack([of_gradients, squares(weights, (piece.values for piece in weights)), of_updates])
            dist.all_reduce(sums)
            rows = zip(("grad_norm", "weight_norm", "update_norm"), sums.sqrt().tolist(), strict=True)
            return {f"{kind}/{part}": norm for kind, row in rows for part, norm in zip(parts, row, strict=True)}

        return after_update
