"""Recording training steps on a layout, so that they can be compared with those of one process.

`shardwright verify` and the parity tests both record their steps here, and compare them with differences.py.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.data.batch import Batch
from shardwright.data.loader import Loader
from shardwright.models.init import Initializer
from shardwright.parallel.adapters import is_adapter
from shardwright.parallel.placement import Piece, pieces_of
from shardwright.parallel.world import World
from shardwright.plugins import load_plugins
from shardwright.seeds import derive_seed
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import StepResult, Trainer

STEPS = 2  # The second has been through the optimizer, and is the first whose reductions overlap.


class StepRecord(NamedTuple):
    """One rank's part of a training step. The pieces are copies on the CPU."""

    result: StepResult
    gradients: list[Piece]  # These are recorded before clipping.
    weights_before: list[Piece]  # These are the fp32 master weights, and the routers' biases.
    weights_after: list[Piece]  # These are the same tensors after the update.
    # These are the weights that the passes used, in the model's dtype. With FSDP there are none.
    model_weights: list[Piece]


def randomised_trainer(world: World, config: Config) -> Trainer:
    """Build a trainer with initial weights. Constants get noise, since gains of 1 and biases of 0 hide mistakes."""
    load_plugins(config.plugins)  # This may be a new process.
    trainer = Trainer(world, config, end_id=0)
    _randomise(trainer.optimizer.pieces("weight"), Initializer(config.model, config.seed))
    for name, companion in trainer.companions.items():
        _randomise(companion.pieces(), Initializer(companion.config.model, derive_seed(config.seed, name)))
    trainer.optimizer.start(0)
    return trainer


def _randomise(pieces: Sequence[Piece], initializer: Initializer) -> None:
    initializer.fill(pieces)
    for piece in pieces:
        if len(piece.shape) == 1 or is_adapter(piece.name):
            noise = torch.randn(piece.shape, generator=torch.Generator().manual_seed(derive_seed(piece.name)))
            size = 0.2 / math.sqrt(math.prod(piece.shape[1:]))
            piece.values.add_(size * noise[piece.slices].to(piece.values.device))


def take_steps(world: World, config: Config, followed: Sequence[Sequence[StepRecord]] = ()) -> list[StepRecord]:
    """Train for `STEPS` steps on random tokens. All ranks must call this together.

    `followed` may have, for each step, the records of another run's ranks. See `take_step`.
    """
    train = config.train
    trainer = randomised_trainer(world, config)
    loader = Loader(train.global_batch_size, train.micro_batch_size or 1, 0, world.data_rank, world.data_size)
    records = []
    for step in range(1, STEPS + 1):
        batch = trainer.inputs(random_batch(config, loader.numbers(step * train.global_batch_size)))
        records.append(take_step(trainer, step, batch, config.optim.lr, followed[step - 1] if followed else ()))
    return records


def take_step(
    trainer: Trainer, step: int, batch: Batch[Tensor], lr: float, followed: Sequence[StepRecord] = ()
) -> StepRecord:
    """Do one training step, and record it. All ranks must call this together.

    If `followed` has the same step's records from the ranks of another run, the update takes their gradients. Their
    rounding then counts neither against the update nor against the next step.
    """
    optimizer = trainer.optimizer
    result = trainer.compute_gradients(step, batch)
    gradients = snapshot(optimizer.pieces("grad"))
    weights_before = snapshot(optimizer.pieces("weight"))
    used_weights = model_weights(trainer)
    if followed:
        fill(optimizer.pieces("grad"), assemble(piece for record in followed for piece in record.gradients))
        trainer.update(result._replace(grad_norm=followed[0].result.grad_norm), lr)
    else:
        trainer.update(result, lr)
    return StepRecord(result, gradients, weights_before, snapshot(optimizer.pieces("weight")), used_weights)


def model_weights(trainer: Trainer) -> list[Piece]:
    """Copy the weights that this rank's model holds. With FSDP there are none, since it has them only during a pass."""
    if trainer.world.layout.shard == "full":
        return []
    return snapshot((piece for stage in trainer.stages for piece in pieces_of(stage)), dtype=None)


def snapshot(pieces: Iterable[Piece], dtype: torch.dtype | None = torch.float32) -> list[Piece]:
    """Copy pieces to the CPU, in a form that can be sent to another process. A `dtype` of None keeps theirs."""
    return [replace(piece, values=piece.values.to("cpu", dtype, copy=True), declared=None) for piece in pieces]


def assemble(pieces: Iterable[Piece]) -> dict[str, Tensor]:
    """Put fp32 pieces on the CPU together to whole tensors. An element that no piece has is NaN."""
    arrays: dict[str, np.ndarray] = {}  # NumPy indexes thousands of small pieces many times faster than PyTorch.
    for piece in pieces:
        if piece.name not in arrays:
            arrays[piece.name] = np.full(piece.shape, np.nan, np.float32)
        arrays[piece.name][piece.slices] = np.asarray(piece.values)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def fill(pieces: Iterable[Piece], tensors: dict[str, Tensor]) -> None:
    """Overwrite each piece with its part of the whole tensor of its name."""
    for piece in pieces:
        piece.values.copy_(tensors[piece.name][piece.slices])
