"""Three training steps on fixed batches, with all that parity compares put together from the ranks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from shardwright.data.batch import IGNORED, PADDING, Batch
from shardwright.data.loader import Loader
from shardwright.launch.local import run_ranks
from shardwright.parallel.placement import pieces_of
from shardwright.verify.parity import randomised_trainer, snapshot
from tests.support import assert_tensors_agree

STEPS = 3
COUNTED = [0, 0, 1, 7, 15, 16, 16, 3]  # in each sample; a mean of means would weigh them wrongly


class Observation(NamedTuple):
    losses: list
    norms: list
    gradients: list  # of each step, before clipping
    before: dict
    after: dict
    metrics: tuple = ({},) * STEPS

    @property
    def change(self):
        return {name: self.after[name] - self.before[name] for name in self.before}


def global_batch(step):
    """Tokens and labels, each `[batch, seq]`."""
    windows = torch.randint(37, (8, 17), generator=torch.Generator().manual_seed(step))
    return windows[:, :-1], windows[:, 1:].masked_fill(torch.arange(16) >= torch.tensor(COUNTED)[:, None], IGNORED)


def random_neighbors(config, step):
    """`[batch, chunks, k, 2m]` ids. Some neighbours are short, and some are all padding."""
    m, generator = config.model.chunk_size, torch.Generator().manual_seed(step)
    shape = 8, 16 // m, config.retrieval.neighbors
    tokens = torch.randint(37, (*shape, 2 * m), generator=generator)
    return tokens.masked_fill(
        torch.arange(2 * m) >= torch.randint(-m, 4 * m, (*shape, 1), generator=generator), PADDING
    )


def share_of_batch(world, config, step):
    numbers = Loader(8, config.train.micro_batch_size, 37, world.data_rank, world.data_size).numbers(0)
    extras = {"neighbors": random_neighbors(config, step)} if config.model.arch == "retro" else {}
    whole = Batch(*global_batch(step), extras=extras)
    return whole.map(lambda part: part[torch.from_numpy(numbers)].movedim(1, -1).to(world.device))


def model_pieces(trainer):
    if trainer.world.layout.shard == "full":  # whose model has weights only during a pass
        return snapshot(trainer.optimizer.pieces("weight"))
    trainer.pipeline.parameter_all_gather.finish()
    return snapshot(piece for stage in trainer.pipeline.stages for piece in pieces_of(stage))


def assemble(ranks):
    """Whole tensors from every rank's pieces. All elements must be there, and replicas must be equal."""
    whole = {}
    for piece in (piece for pieces in ranks for piece in pieces):
        if piece.name not in whole:
            whole[piece.name] = np.full(piece.shape, np.nan, np.float32)
        region, values = whole[piece.name][piece.slices], np.asarray(piece.values)
        assert (np.isnan(region) | (region == values)).all(), f"replicas of {piece.name} differ"
        region[...] = values
    assert not any(np.isnan(array).any() for array in whole.values())
    return {name: torch.from_numpy(array) for name, array in whole.items()}


def _as_arrays(pieces):
    """A rank sends thousands of pieces, and an array is pickled many times faster than a tensor."""
    return [replace(piece, values=piece.values.numpy()) for piece in pieces]


def _steps(world, config, steps):
    trainer = randomised_trainer(world, config)
    before, results, gradients = _as_arrays(model_pieces(trainer)), [], []
    for step in range(1, steps + 1):
        results.append(trainer.compute_gradients(step, share_of_batch(world, config, step)))
        gradients.append(_as_arrays(snapshot(trainer.optimizer.pieces("grad"))))
        trainer.update(results[-1], config.optim.lr)
    return results, gradients, before, _as_arrays(model_pieces(trainer))


def _observe(world, configs, tamper, steps):
    if tamper:
        tamper()
    return [_steps(world, config, steps) for config in configs]


def observe(config, tamper=None):
    """`tamper` is called first in every rank."""
    return observe_all([config], tamper)[0]


def observe_all(configs, tamper=None, on_gpus=False, steps=STEPS):
    """Several configs of one layout, in the same ranks."""
    found = run_ranks(configs[0].parallel, _observe, configs, tamper, steps, on_gpus=on_gpus)
    return [_joined(ranks) for ranks in zip(*found, strict=True)]


def _two_steps(world, config, restart):
    trainer = randomised_trainer(world, config)
    weights = trainer.optimizer.pieces("weight")

    def take(step):
        result = trainer.compute_gradients(step, share_of_batch(world, config, step))
        gradients = _as_arrays(snapshot(trainer.optimizer.pieces("grad")))
        trainer.update(result, config.optim.lr)
        return [result], [gradients]

    before = _as_arrays(model_pieces(trainer))
    first = *take(1), before, _as_arrays(snapshot(weights))
    # In fp32 these are the model's own slices, so step 2 still has to gather them from the other ranks.
    for piece in weights if restart else ():
        piece.values.copy_(torch.from_numpy(restart[piece.name][piece.slices]))
    before = _as_arrays(snapshot(weights))
    return first, (*take(2), before, _as_arrays(model_pieces(trainer)))


def _observe_two_steps(world, configs, tamper, restarts):
    tamper()
    return [_two_steps(world, config, restart) for config, restart in zip(configs, restarts, strict=True)]


def observe_two_steps(configs, tamper, references=None):
    """For each config in fp32, an observation of step 1 and one of step 2, which has been through the optimizer.

    `references` are an earlier result of this function. Step 2 then starts from their weights, since a model with
    sharp attention would magnify the rounding of the first update.
    """
    restarts = [{name: each.numpy() for name, each in second.before.items()} for _, second in references or ()]
    found = run_ranks(configs[0].parallel, _observe_two_steps, configs, tamper, restarts or [None] * len(configs))
    return [[_joined(step) for step in zip(*ranks, strict=True)] for ranks in zip(*found, strict=True)]


def _joined(ranks):
    results, gradients, before, after = zip(*ranks, strict=True)
    assert all(result == results[0] for result in results), "ranks differ in their results"
    assert [result.tokens for result in results[0]] == [sum(COUNTED)] * len(gradients[0])
    return Observation(
        [result.loss for result in results[0]],
        [result.grad_norm for result in results[0]],
        [assemble(step) for step in zip(*gradients, strict=True)],
        assemble(before),
        assemble(after),
        tuple(result.metrics for result in results[0]),
    )


def assert_parity(ours, reference):
    for step, gradients in enumerate(reference.gradients):
        assert_tensors_agree(ours.gradients[step], gradients, "gradients")
    assert ours.losses == pytest.approx(reference.losses, rel=1e-5), "losses differ"
    assert ours.norms == pytest.approx(reference.norms, rel=1e-5), "norms differ"
    assert_tensors_agree(ours.change, reference.change, "changes")
    for found, wanted in zip(ours.metrics, reference.metrics, strict=True):
        assert found == pytest.approx(wanted, rel=1e-5), "metrics differ"
