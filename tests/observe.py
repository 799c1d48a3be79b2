"""The parity tests' batches, and their stricter use of `shardwright.verify`'s recorded steps and comparison.

Beyond what tools/verify.py requires, replicas must be equal bit for bit, and all ranks must report the same results.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from shardwright.data.batch import IGNORED, PADDING, Batch
from shardwright.data.loader import Loader
from shardwright.launch.local import run_ranks
from shardwright.parallel.placement import Piece
from shardwright.verify import parity
from shardwright.verify.differences import TOLERANCES, scalar_difference, tensor_differences
from shardwright.verify.parity import randomised_trainer, snapshot

STEPS = 3
COUNTED = [0, 0, 1, 7, 15, 16, 16, 3]  # the labels in each sample, which a mean of means would weigh wrongly
FP32 = TOLERANCES["fp32"]


class Observation(NamedTuple):
    """Some steps of a run, with whole tensors by name."""

    losses: list
    norms: list
    gradients: list  # of each step, before clipping
    before: dict  # the model's weights in the first step
    after: dict  # its weights after the last step
    metrics: tuple = ({},) * STEPS

    @property
    def change(self):
        return {name: self.after[name] - self.before[name] for name in self.before}


def global_batch(step):
    """Return a step's tokens and labels, both `[batch, seq]`."""
    windows = torch.randint(37, (8, 17), generator=torch.Generator().manual_seed(step))
    return windows[:, :-1], windows[:, 1:].masked_fill(torch.arange(16) >= torch.tensor(COUNTED)[:, None], IGNORED)


def random_neighbors(config, step):
    """Return `[batch, chunks, neighbors, 2 × chunk]` ids. Some neighbours are short, and some are all padding."""
    chunk = config.model.chunk_size
    generator = torch.Generator().manual_seed(step)
    shape = 8, 16 // chunk, config.retrieval.neighbors
    tokens = torch.randint(37, (*shape, 2 * chunk), generator=generator)
    lengths = torch.randint(-chunk, 4 * chunk, (*shape, 1), generator=generator)
    return tokens.masked_fill(torch.arange(2 * chunk) >= lengths, PADDING)


def share_of_batch(world, config, step):
    """Return this data rank's micro-batches of a step's global batch."""
    numbers = Loader(8, config.train.micro_batch_size, 37, world.data_rank, world.data_size).numbers(0)
    extras = {"neighbors": random_neighbors(config, step)} if config.model.arch == "retro" else {}
    whole = Batch(*global_batch(step), extras=extras)
    return whole.map(lambda part: part[torch.from_numpy(numbers)].movedim(1, -1).to(world.device))


def model_pieces(trainer):
    """Return the weights that the next pass would use, in fp32. With FSDP, those are the master weights."""
    trainer.pipeline.parameter_all_gather.finish()
    return snapshot(parity.model_weights(trainer) or trainer.optimizer.pieces("weight"))


def assemble(ranks):
    """Put whole tensors together from every rank's pieces. All elements must be there, and replicas must be equal."""
    pieces = [piece for rank in ranks for piece in rank]
    tensors = parity.assemble(pieces)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    assert not any(np.isnan(array).any() for array in arrays.values())
    for piece in pieces:
        assert np.array_equal(arrays[piece.name][piece.slices], piece.values), f"replicas of {piece.name} differ"
    return tensors


def observe(config, tamper=None):
    """Run `STEPS` steps on the config's layout. `tamper` is called first in every rank."""
    return observe_all([config], tamper)[0]


def observe_all(configs, tamper=None, on_gpus=False, steps=STEPS):
    """Observe several configs of one layout, in the same ranks."""
    by_rank = run_ranks(configs[0].parallel, _run_steps, configs, tamper, steps, on_gpus=on_gpus)
    return [_observation(ranks) for ranks in zip(*by_rank, strict=True)]


def observe_two_steps(configs, tamper, references=None):
    """Return for each fp32 config an observation of step 1, and one of step 2, which has been through the optimizer.

    `references` are an earlier result of this function. Step 2 then starts from their weights, since a model with
    sharp attention would magnify the rounding of the first update.
    """
    restarts = [None] * len(configs)
    if references:
        restarts = [{name: tensor.numpy() for name, tensor in second.before.items()} for _, second in references]
    by_rank = run_ranks(configs[0].parallel, _run_two_steps, configs, tamper, restarts)
    return [[_observation(step) for step in zip(*ranks, strict=True)] for ranks in zip(*by_rank, strict=True)]


def assert_parity(ours, reference):
    """Require that two observations agree within the limits that tools/verify.py has for fp32."""
    for step, gradients in enumerate(reference.gradients):
        _assert_within_tolerance("gradients", tensor_differences(_as_pieces(ours.gradients[step]), gradients, FP32))
    for name, values, expected, share in (
        ("losses", ours.losses, reference.losses, FP32.loss),
        ("norms", ours.norms, reference.norms, FP32.grad_norm),
    ):
        pairs = enumerate(zip(values, expected, strict=True), 1)
        _assert_within_tolerance(name, [scalar_difference(f"step {step}", *pair, share) for step, pair in pairs])
    _assert_within_tolerance("changes", tensor_differences(_as_pieces(ours.change), reference.change, FP32))
    for metrics, expected in zip(ours.metrics, reference.metrics, strict=True):
        assert metrics == pytest.approx(expected, rel=1e-5), "metrics differ"


def _assert_within_tolerance(what, differences):
    differences = list(differences)
    assert differences, f"there are no {what}"
    wrong = [difference for difference in differences if not difference.share_of_tolerance < 1]
    assert not wrong, f"{what} differ: {wrong}"


def _as_pieces(tensors):
    return [Piece(name, tensor.shape, (0,) * tensor.ndim, tensor, is_copy=False) for name, tensor in tensors.items()]


class _RankSteps(NamedTuple):
    """What a rank sends back of some steps. It has thousands of pieces, and arrays are pickled faster than tensors."""

    results: list
    gradients: list
    before: list
    after: list

    @classmethod
    def of(cls, records, weights_after):
        return cls(
            results=[record.result for record in records],
            gradients=[_as_arrays(record.gradients) for record in records],
            before=_as_arrays(records[0].model_weights or records[0].weights_before),
            after=_as_arrays(weights_after),
        )


def _as_arrays(pieces):
    return [replace(piece, values=piece.values.float().numpy()) for piece in pieces]


def _take_step(trainer, config, step):
    return parity.take_step(trainer, step, share_of_batch(trainer.world, config, step), config.optim.lr)


def _run_steps(world, configs, tamper, steps):
    def run(config):
        trainer = randomised_trainer(world, config)
        records = [_take_step(trainer, config, step) for step in range(1, steps + 1)]
        return _RankSteps.of(records, model_pieces(trainer))

    if tamper:
        tamper()
    return [run(config) for config in configs]


def _run_two_steps(world, configs, tamper, restarts):
    def run(config, restart):
        trainer = randomised_trainer(world, config)
        first = _take_step(trainer, config, 1)
        if restart:
            # In fp32 these are the model's own slices, so step 2 still has to gather them from the other ranks.
            weights = {name: torch.from_numpy(array) for name, array in restart.items()}
            parity.fill(trainer.optimizer.pieces("weight"), weights)
        second = _take_step(trainer, config, 2)
        return _RankSteps.of([first], first.weights_after), _RankSteps.of([second], model_pieces(trainer))

    if tamper:
        tamper()
    return [run(config, restart) for config, restart in zip(configs, restarts, strict=True)]


def _observation(ranks):
    results = ranks[0].results
    assert all(rank.results == results for rank in ranks), "ranks differ in their results"
    assert [result.tokens for result in results] == [sum(COUNTED)] * len(results)
    return Observation(
        losses=[result.loss for result in results],
        norms=[result.grad_norm for result in results],
        gradients=[assemble(step) for step in zip(*(rank.gradients for rank in ranks), strict=True)],
        before=assemble(rank.before for rank in ranks),
        after=assemble(rank.after for rank in ranks),
        metrics=tuple(result.metrics for result in results),
    )
