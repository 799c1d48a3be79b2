"""The sharded optimizer: a rank's part of the master weights and of the update rule's state, under ZeRO-1 or FSDP.

The same memory has two views. The update rule, such as AdamW, works on flat `OptimizerShard`s. Checkpoints,
initialization and the gradient norm work on `Piece`s, which know where they lie in the whole tensor.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.kernels.table import kernel_options_of, target
from shardwright.optim.groups import lr_scale_and_decay
from shardwright.optim.rule import OptimizerShard, Rule, UpdateStep
from shardwright.parallel.pipeline import Pipeline
from shardwright.parallel.placement import Piece, cut, declaration_of
from shardwright.parallel.replicas import ParameterSlice
from shardwright.registry import OPTIMIZERS


class ShardedOptimizer:
    """Keeps fp32 master weights and the update rule's state for the slice of each parameter that this rank owns."""

    def __init__(self, pipeline: Pipeline, config: Config) -> None:
        self._pipeline = pipeline
        self._updates = 0
        self.shards: list[OptimizerShard] = []
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        # This maps each fp32 master weight to the model's 16-bit slice that it is copied into.
        self._model_slices: dict[Tensor, Tensor] = {}

        rule = OPTIMIZERS.of(config.optim)
        for name, local in pipeline.named_slices():
            self._add_tensor(name, local, rule, config)

        trained = {piece.name for piece in self._pieces["grad"]}
        self._masters = [piece for piece in self._pieces["weight"] if piece.name in trained]

        kernel_target = target(kernel_options_of(pipeline.config), pipeline.world.device, pipeline.config.params_dtype)
        self._is_exact = kernel_target.exact
        self._update = rule.build(self.shards, config.optim, kernel_target)

    def _add_tensor(self, name: str, local: ParameterSlice, rule: Rule, config: Config) -> None:
        """Cut this rank's slice of a tensor into pieces. If it is trained, first create its master weight and state."""
        declared = declaration_of(local.parameter)
        flat_tensors = {"weight": local.weight}
        if local.gradient is not None:
            master = local.weight.float()  # In fp32 training, this is the model's own slice and not a copy.
            if master is not local.weight:
                self._model_slices[master] = local.weight
            state = {kind: torch.zeros_like(master) for kind in rule.state(declared)}
            lr_scale, weight_decay = lr_scale_and_decay(config, declared.placement.name or name, declared)
            self.shards.append(OptimizerShard(master, local.gradient, state, lr_scale, weight_decay, declared, local))
            flat_tensors = {"weight": master, "grad": local.gradient, **state}
        # With HSDP, the ranks after the first shard group own copies of its shards.
        is_copy = local.replica >= local.shards
        for kind, flat in flat_tensors.items():
            pieces = cut(name, declared, flat, local.elements(local.replica).start)
            self._pieces[kind] += [replace(piece, is_copy=True) if is_copy else piece for piece in pieces]

    def pieces(self, kind: str) -> list[Piece]:
        """Return views of this rank's part of one kind of tensor: "weight", "grad", or a name from `Rule.state`.

        The views are fp32, except for frozen weights. Frozen weights and a router's bias have only "weight" pieces.
        """
        return self._pieces[kind]

    def state(self) -> dict[str, list[Piece]]:
        """Return this rank's part of all that a checkpoint holds, by kind."""
        return {kind: pieces for kind, pieces in self._pieces.items() if kind != "grad"}

    @torch.no_grad()
    def start(self, updates: int) -> None:
        """Copy the master weights into the model, and set the number of updates that they have had.

        Call this once the pieces have been initialized or loaded from a checkpoint, and before the first step.
        """
        self._updates = updates
        self._copy_masters_to_model()
        self._pipeline.parameter_all_gather.finish()

    def squared_norm(self) -> Tensor:
        """Return this rank's share of the squared gradient norm, as two fp64 terms.

        The sum of both terms over all ranks counts each element once. Only `train.deterministic` uses the second.
        """
        gradients = [piece.values for piece in self._pieces["grad"] if not piece.is_copy]
        terms = torch.zeros(2, dtype=torch.float64, device=self._pipeline.world.device)
        if self._is_exact:
            return sum(map(_exact_sum_of_squares, gradients), terms)
        # This goes row by row, since the rounding error of one long fp32 sum would depend on the layout.
        row_norms = [gradient.norm(dim=-1).view(-1) for gradient in gradients]
        # The zeros give `cat` an input on a rank that has no gradients.
        terms[0] = torch.cat([terms.float(), *row_norms]).double().square().sum()
        return terms

    @torch.no_grad()
    def step(self, lr: float, gradient_divisor: float, row_factors: Mapping[str, Tensor] = {}) -> None:
        """Update the master weights. The next forward pass all-gathers the new weights into the model.

        The rule divides the gradients by `gradient_divisor`, which is how they are clipped. After it, the trained
        tensors that `row_factors` names are multiplied by a factor for each of their whole rows.
        """
        self._updates += 1
        self._update(UpdateStep(lr, gradient_divisor, self._updates))
        for piece in self._masters if row_factors else ():
            if piece.name in row_factors:
                piece.values.movedim(0, -1).mul_(row_factors[piece.name][piece.slices[0]])
        self._copy_masters_to_model()

    def _copy_masters_to_model(self) -> None:
        if self._model_slices:
            torch._foreach_copy_(list(self._model_slices.values()), list(self._model_slices))
        self._pipeline.parameter_all_gather.mark_stale()


def _exact_sum_of_squares(values: Tensor) -> Tensor:
    """Return the sum of squares as two fp64 terms, whose bits do not depend on the order of summation.

    Each square is split into a multiple of 2⁻²⁸ and a remainder, which is rounded to a multiple of 2⁻⁴⁸. Adding such
    multiples is exact for as long as their sum fits fp64's 53 bits.
    """
    squares = values.double().square_().mul_(2.0**28)
    high = squares.round()
    high_sum = high.sum() * 2.0**-28
    low_sum = squares.sub_(high).mul_(2.0**20).round_().sum() * 2.0**-48
    return torch.stack([high_sum, low_sum])
