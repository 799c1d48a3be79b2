"""A rank's share of the master weights and of the update rule's state, on any sharding."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from shardwright.conf.schema import Config
from shardwright.kernels.table import kernel_options_of, target
from shardwright.optim.groups import lr_scale_and_decay
from shardwright.optim.rule import Shard, Step
from shardwright.parallel.pipeline import Pipeline
from shardwright.parallel.placement import Piece, cut, declaration_of, placed_tensors
from shardwright.parallel.replicas import unsharded
from shardwright.registry import OPTIMIZERS


class ShardedOptimizer:
    """Of the ranks that hold a parameter, each keeps fp32 master weights and the rule's state for a slice."""

    def __init__(self, pipeline: Pipeline, config: Config) -> None:
        optim = config.optim
        self._pipeline, self._updates, world, rule = pipeline, 0, pipeline.world, OPTIMIZERS.of(optim)
        self._pieces, self.shards = defaultdict[str, list[Piece]](list), list[Shard]()
        self._copies: dict[Tensor, Tensor] = {}  # for master weights, the model's 16-bit slice
        slices = {each.parameter: each for stage in pipeline.wrapped for each in stage.slices()}
        for name, tensor in (each for stage in pipeline.stages for each in placed_tensors(stage)):
            part, declared = slices.get(tensor) or unsharded(tensor, world.replicas_of(tensor)), declaration_of(tensor)
            flats = {"weight": part.weight}
            if part.gradient is not None:
                if (master := part.weight.float()) is not part.weight:
                    self._copies[master] = part.weight
                state = {kind: torch.zeros_like(master) for kind in rule.state(declared)}
                settings = lr_scale_and_decay(config, declared.placement.name or name, declared)
                self.shards.append(Shard(master, part.gradient, state, *settings, declared, part))
                flats = {"weight": master, "grad": part.gradient, **state}
            for kind, flat in flats.items():
                pieces = cut(name, declared, flat, part.elements(part.replica).start)
                self._pieces[kind] += [replace(p, is_copy=True) if part.replica >= part.shards else p for p in pieces]
        at = target(kernel_options_of(pipeline.config), world.device, pipeline.config.params_dtype)
        self._is_exact, self._update = at.exact, rule.build(self.shards, optim, at)

    def pieces(self, kind: str) -> list[Piece]:
        """This rank's share of the "weight", the "grad" or a state of the rule, as live views.

        They are fp32, but for frozen weights. Those, and a router's bias, have no pieces of the other kinds.
        """
        return self._pieces[kind]

    def state(self) -> dict[str, list[Piece]]:
        """All that a checkpoint holds, by kind."""
        return {kind: pieces for kind, pieces in self._pieces.items() if kind != "grad"}

    @torch.no_grad()
    def start(self, updates: int) -> None:
        """Take the pieces as they now are for the state after `updates` updates, and fill the model."""
        self._updates = updates
        self._fill_model()
        self._pipeline.parameter_all_gather.finish()

    def squared_norm(self) -> Tensor:
        """This rank's share of the squared gradient norm, in two parts. The sum over ranks counts each element once."""
        own = [piece.values for piece in self._pieces["grad"] if not piece.is_copy]
        parts = torch.zeros(2, dtype=torch.float64, device=self._pipeline.world.device)
        if self._is_exact:
            return sum(map(_exact_squares, own), parts)
        # Row by row, since the rounding error of one long fp32 sum would depend on the layout.
        rows = [values.norm(dim=-1).view(-1) for values in own]
        parts[0] = torch.cat([parts.float(), *rows]).double().square().sum()
        return parts

    @torch.no_grad()
    def step(self, lr: float, gradient_divisor: float) -> None:
        """Update the master weights with the divided gradients. The next forward pass gathers them into the model."""
        self._updates += 1
        self._update(Step(lr, gradient_divisor, self._updates))
        self._fill_model()

    def _fill_model(self) -> None:
        if self._copies:
            torch._foreach_copy_(list(self._copies.values()), list(self._copies))
        self._pipeline.parameter_all_gather.outdate()


def _exact_squares(values: Tensor) -> Tensor:
    """Their sum, as whole multiples of 2⁻²⁸ and a rest in multiples of 2⁻⁴⁸, which each add up alike in any order."""
    squares = values.double().square_().mul_(2.0**28)
    high = squares.round()
    return torch.stack([high.sum() * 2.0**-28, squares.sub_(high).mul_(2.0**20).round_().sum() * 2.0**-48])
