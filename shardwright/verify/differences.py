"""How far the recorded steps of a layout lie from those of one fp32 process, and how far they may."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.parallel.placement import Piece
from shardwright.verify.parity import StepRecord, assemble


class Tolerance(NamedTuple):
    """How far a value may lie from the fp32 reference. A tensor's error may be the sum of the first two."""

    tensor: float  # This is relative to the tensor's norm.
    all_tensors: float  # This is relative to the norm of all tensors together.
    loss: float  # This is relative to the loss.
    grad_norm: float  # This is relative to the gradient norm.
    update: float = 1e-4  # This replaces `tensor` when the change of a weight is compared.


# These go by `train.precision`. One rounding is off by up to 2⁻⁸ in bf16, 2⁻¹¹ in fp16, and 2⁻³ in fp8's gradients.
TOLERANCES = {
    "fp32": Tolerance(tensor=1e-4, all_tensors=1e-6, loss=1e-5, grad_norm=1e-5),
    "fp16": Tolerance(tensor=2**-7, all_tensors=2**-15, loss=2**-13, grad_norm=2**-10),
    "bf16": Tolerance(tensor=2**-4, all_tensors=2**-12, loss=2**-10, grad_norm=2**-7),
    "fp8": Tolerance(tensor=3 * 2**-3, all_tensors=2**-9, loss=2**-8, grad_norm=2**-5),
}
# Muon orthogonalises in bf16 in any 16-bit run, which magnifies the rounding of a gradient's weakest directions.
_ROUNDED_UPDATE = 2**-2


class Difference(NamedTuple):
    """The error of one value or tensor. Differences sort by their share of the tolerance, and above 1 is a mismatch."""

    share_of_tolerance: float
    relative: float
    name: str


def tolerance_of(config: Config) -> Tolerance:
    """Return the tolerance for a run. AdamW's update is fp32 in any precision, but another rule may use 16 bits."""
    tolerance = TOLERANCES[config.train.precision or "fp32"]
    updates_in_fp32 = config.optim.name == "adamw" or config.train.precision == "fp32"
    return tolerance if updates_in_fp32 else tolerance._replace(update=_ROUNDED_UPDATE)


def step_differences(ranks: Sequence[StepRecord], reference: StepRecord, tolerance: Tolerance) -> list[Difference]:
    """Compare a step's loss, its gradient norm, and each parameter's gradient and change with the reference's."""
    gradients = [piece for rank in ranks for piece in rank.gradients]
    changes = [piece for rank in ranks for piece in _changes(rank)]
    change_tolerance = TOLERANCES["fp32"]._replace(tensor=tolerance.update)
    reference_changes = assemble(_changes(reference))
    result = ranks[0].result
    return [
        *tensor_differences(gradients, assemble(reference.gradients), tolerance),
        *tensor_differences(changes, reference_changes, change_tolerance, "the change of ", _rounding(reference)),
        *_stale_weights(ranks),
        scalar_difference("the loss", result.loss, reference.result.loss, tolerance.loss),
        scalar_difference("the gradient norm", result.grad_norm, reference.result.grad_norm, tolerance.grad_norm),
    ]


def scalar_difference(name: str, value: float, reference: float, share: float) -> Difference:
    """Compare a value with a positive reference, of which it may miss this share."""
    return _difference(name, abs(value - reference), reference, allowed=share * reference)


def tensor_differences(
    pieces: Iterable[Piece],
    reference: Mapping[str, Tensor],
    tolerance: Tolerance,
    label: str = "",
    rounding: Mapping[str, float] | None = None,
) -> Iterator[Difference]:
    """Compare all ranks' pieces, copies included, with whole tensors. `rounding` adds to what a tensor is allowed.

    A tensor differs infinitely if only one side has it, or if the pieces that are not copies do not add up to its size.
    """
    squared_errors = dict.fromkeys(reference, 0.0)
    elements = Counter[str]()
    for piece in pieces:
        error = math.inf
        if piece.name in reference and reference[piece.name].shape == piece.shape:
            error = (piece.values - reference[piece.name][piece.slices]).square().sum().item()
        squared_errors[piece.name] = squared_errors.get(piece.name, 0.0) + error
        if not piece.is_copy:
            elements[piece.name] += piece.values.numel()
    total_norm = math.hypot(*(tensor.norm().item() for tensor in reference.values()))
    for name, squared_error in squared_errors.items():
        is_complete = name in reference and elements[name] == reference[name].numel()
        norm = reference[name].norm().item() if is_complete else 0.0
        allowed = tolerance.tensor * norm + tolerance.all_tensors * total_norm + (rounding or {}).get(name, 0.0)
        yield _difference(label + name, math.sqrt(squared_error) if is_complete else math.inf, norm, allowed)


def _changes(record: StepRecord) -> list[Piece]:
    pairs = zip(record.weights_before, record.weights_after, strict=True)
    return [replace(after, values=after.values - before.values) for before, after in pairs]


def _rounding(record: StepRecord) -> dict[str, float]:
    """Return by name how much a change can be rounded by being added to an fp32 weight."""
    rounding: dict[str, float] = defaultdict(float)
    for piece in record.weights_after:
        rounding[piece.name] += torch.finfo(torch.float32).eps * piece.values.norm().item()
    return rounding


def _stale_weights(ranks: Sequence[StepRecord]) -> Iterator[Difference]:
    """Yield each weight of the model that is not its master, rounded. An update may be smaller than that rounding."""
    masters = assemble(piece for rank in ranks for piece in rank.weights_before)
    for rank in ranks:
        for piece in rank.model_weights:
            expected = masters[piece.name][piece.slices].to(piece.values.dtype)
            if not torch.equal(piece.values, expected):
                error = torch.dist(piece.values.float(), expected.float()).item()
                yield _difference(f"the model's copy of {piece.name}", error, expected.float().norm().item(), allowed=0)


def _difference(name: str, error: float, size: float, allowed: float) -> Difference:
    share = error / allowed if allowed else math.inf
    return Difference(math.inf if math.isnan(share) else share, error / max(size, 1e-30), name)
