"""Two steps on random tokens, and how far their gradients and updates on a layout lie from those of one process."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwright.conf.schema import Config
from shardwright.data.loader import Loader
from shardwright.models.init import Initializer
from shardwright.parallel.placement import Piece, pieces_of
from shardwright.parallel.world import World
from shardwright.plugins import load_plugins
from shardwright.seeds import derive_seed
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import Trainer

STEPS = 2  # the second has been through the optimizer, and is the first whose reductions overlap


class Tolerance(NamedTuple):
    """How far a value may lie from the fp32 reference."""

    own: float  # for a tensor, this share of its norm,
    whole: float  # plus this share of the norm of all tensors
    loss: float  # this share of the loss
    norm: float  # this share of the gradient norm
    update: float = 1e-4  # in the place of `own`, for a tensor's change


# By `train.precision`. One rounding is off by up to 2⁻⁸ in bf16, 2⁻¹¹ in fp16, and 2⁻³ in fp8's format for gradients.
TOLERANCES = {
    "fp32": Tolerance(1e-4, 1e-6, 1e-5, 1e-5),
    "fp16": Tolerance(2**-7, 2**-15, 2**-13, 2**-10),
    "bf16": Tolerance(2**-4, 2**-12, 2**-10, 2**-7),
    "fp8": Tolerance(3 * 2**-3, 2**-9, 2**-8, 2**-5),
}


# Muon orthogonalises in bf16 in any 16-bit run, which magnifies the rounding of a gradient's weakest directions.
_ROUNDED_UPDATE = 2**-2


def tolerance_of(config: Config) -> Tolerance:
    """AdamW's update is fp32 in any precision. Another rule may work in 16 bits."""
    tolerance = TOLERANCES[config.train.precision or "fp32"]
    is_fp32 = config.optim.name == "adamw" or config.train.precision == "fp32"
    return tolerance if is_fp32 else tolerance._replace(update=_ROUNDED_UPDATE)


class Step(NamedTuple):
    loss: float
    grad_norm: float
    gradients: list[Piece]  # before clipping
    changes: list[Piece]  # of the weights, and of the routers' biases
    rounding: dict[str, float]  # of each of those, by being added to an fp32 weight
    masters: list[Piece]  # the fp32 weights before the step
    used: list[Piece]  # the model's own weights as its passes had them, in their dtype


class Difference(NamedTuple):
    """Sorts by its first field. Above 1, that is a mismatch."""

    share_of_tolerance: float
    relative: float
    name: str


def randomised_trainer(world: World, config: Config) -> Trainer:
    """Norm gains of 1 and biases of 0 would hide mistakes, so those are drawn too."""
    load_plugins(config.plugins)  # This may be a new process.
    trainer = Trainer(world, config, end_id=0)
    pieces = trainer.optimizer.pieces("weight")
    Initializer(config.model, config.seed).fill(pieces)
    for piece in (piece for piece in pieces if len(piece.shape) == 1):
        noise = torch.randn(piece.shape, generator=torch.Generator().manual_seed(derive_seed(piece.name)))
        piece.values.add_(0.2 * noise[piece.slices].to(world.device))
    trainer.optimizer.start(0)
    return trainer


def snapshot(pieces: Iterable[Piece]) -> list[Piece]:
    return [replace(piece, values=piece.values.to("cpu", torch.float32, copy=True), declared=None) for piece in pieces]


def take_steps(world: World, config: Config, followed: Sequence[Sequence[Step]] = ()) -> list[Step]:
    """Called by all ranks.

    `followed` has, for each step, the results of another run's ranks. The update then takes their gradients, so that
    their rounding counts neither against the update nor against the next step.
    """
    train, trainer, steps = config.train, randomised_trainer(world, config), []
    loader = Loader(train.global_batch_size, train.micro_batch_size or 1, 0, world.data_rank, world.data_size)
    for step in range(1, STEPS + 1):
        batch = random_batch(config, loader.numbers(step * train.global_batch_size))
        result = trainer.compute_gradients(step, trainer.inputs(batch))
        gradients, masters = (snapshot(trainer.optimizer.pieces(kind)) for kind in ("grad", "weight"))
        used = _model_weights(trainer)
        norm = _adopt_gradients(trainer, followed[step - 1]) if followed else result.grad_norm
        trainer.update(result._replace(grad_norm=norm), config.optim.lr)
        rounding = defaultdict[str, float](float)
        changes = snapshot(trainer.optimizer.pieces("weight"))
        for change, before in zip(changes, masters, strict=True):
            rounding[change.name] += torch.finfo(torch.float32).eps * change.values.norm().item()
            change.values.sub_(before.values)
        steps.append(Step(result.loss, result.grad_norm, gradients, changes, rounding, masters, used))
    return steps


def _model_weights(trainer: Trainer) -> list[Piece]:
    """Return none with FSDP, which keeps no weights beside the masters."""
    pieces = [piece for stage in trainer.stages for piece in pieces_of(stage) if trainer.world.layout.shard != "full"]
    return [replace(piece, values=piece.values.detach().to("cpu", copy=True), declared=None) for piece in pieces]


def _adopt_gradients(trainer: Trainer, ranks: Sequence[Step]) -> float:
    """Overwrite the trainer's gradients with those of `ranks`, and return their norm."""
    theirs = _assembled([piece for rank in ranks for piece in rank.gradients])
    for piece in trainer.optimizer.pieces("grad"):
        piece.values.copy_(theirs[piece.name][piece.slices])
    return ranks[0].grad_norm


def _assembled(pieces: Sequence[Piece]) -> dict[str, torch.Tensor]:
    whole = {piece.name: torch.zeros(piece.shape) for piece in pieces}
    for piece in pieces:
        whole[piece.name][piece.slices] = piece.values
    return whole


def differences(ranks: Sequence[Step], reference: Step, tolerance: Tolerance) -> list[Difference]:
    """Of the loss, the gradient norm, and each parameter's gradient and change."""
    gradients = [piece for rank in ranks for piece in rank.gradients]
    found = [*_compared(gradients, reference.gradients, tolerance, "", {})]
    changes = [piece for rank in ranks for piece in rank.changes]
    of_changes = TOLERANCES["fp32"]._replace(own=tolerance.update)
    found += _compared(changes, reference.changes, of_changes, "the change of ", reference.rounding)
    found += _stale_weights(ranks)
    for name, value, wanted, share in (
        ("the loss", ranks[0].loss, reference.loss, tolerance.loss),
        ("the gradient norm", ranks[0].grad_norm, reference.grad_norm, tolerance.norm),
    ):
        found.append(_difference(name, abs(value - wanted), wanted, share * wanted))
    return found


def _stale_weights(ranks: Sequence[Step]) -> Iterator[Difference]:
    """Yield each weight of the model that is not its master, rounded. An update may be smaller than that rounding."""
    masters = _assembled([piece for rank in ranks for piece in rank.masters])
    for piece in (piece for rank in ranks for piece in rank.used):
        wanted = masters[piece.name][piece.slices].to(piece.values.dtype)
        if not torch.equal(piece.values, wanted):
            error, size = torch.dist(piece.values.float(), wanted.float()).item(), wanted.float().norm().item()
            yield _difference(f"the model's copy of {piece.name}", error, size, allowed=0)


def _compared(
    pieces: Iterable[Piece], reference: Sequence[Piece], tolerance: Tolerance, label: str, rounding: Mapping[str, float]
) -> Iterator[Difference]:
    """Every copy of a parameter is compared."""
    exact = _assembled(reference)
    squares, elements = dict.fromkeys(exact, 0.0), Counter[str]()
    for piece in pieces:
        fits = piece.name in exact and exact[piece.name].shape == piece.shape
        error = (piece.values - exact[piece.name][piece.slices]).square().sum().item() if fits else math.inf
        squares[piece.name] = squares.get(piece.name, 0.0) + error
        elements[piece.name] += 0 if piece.is_copy else piece.values.numel()
    whole = math.hypot(*(tensor.norm().item() for tensor in exact.values()))
    for name, square in squares.items():
        is_whole = name in exact and elements[name] == exact[name].numel()
        norm = exact[name].norm().item() if is_whole else 0.0
        allowed = tolerance.own * norm + tolerance.whole * whole + rounding.get(name, 0.0)
        yield _difference(label + name, math.sqrt(square) if is_whole else math.inf, norm, allowed)


def _difference(name: str, error: float, size: float, allowed: float) -> Difference:
    share = error / allowed if allowed else math.inf
    return Difference(math.inf if math.isnan(share) else share, error / max(size, 1e-30), name)
