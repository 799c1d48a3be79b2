"""Muon: Nesterov momentum, orthogonalised for each whole logical matrix. All other parameters get AdamW."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from shardwright.conf.parse import Count, Probability
from shardwright.conf.schema import OptimConfig
from shardwright.optim.adamw import AdamW, unfused_lerp
from shardwright.optim.rule import OptimizerShard, Update, UpdateStep
from shardwright.registry import OPTIMIZERS

if TYPE_CHECKING:
    from torch import Tensor

    from shardwright.kernels.table import Target
    from shardwright.parallel.placement import Declaration

_A, _B, _C = 3.4445, -4.7750, 2.0315  # These are the coefficients of Keller Jordan's quintic iteration.
_SMALLEST_NORM = 1e-7
# Muon's updates are scaled to the RMS of a typical AdamW update (Liu et al. 2025, arXiv:2502.16982).
_ADAMW_RMS = 0.2
_COPIES = 6  # So many copies of a batch of matrices exist while it is orthogonalised or sent.


@OPTIMIZERS.register("muon")
class Muon(AdamW):
    """Muon for the parameters that declare logical matrices, and AdamW for the rest."""

    momentum: Probability = 0.95
    """The decay rate of the Nesterov momentum."""
    ns_steps: Count = 5
    """The number of Newton-Schulz iterations."""

    def state(self, declared: "Declaration") -> tuple[str, ...]:
        return ("momentum",) if declared.matrices else super().state(declared)

    def width_exponent(self, declared: "Declaration") -> float:
        # Muon's updates have AdamW's RMS and full rank, so their spectral norm grows with the root of the width.
        return 0.5 if declared.matrices else 1.0

    def describe(self, adamw: str) -> str:
        return f"Muon with {adamw}"

    def flops(self, declared: "Declaration") -> int:
        shapes = map(sorted, declared.matrix_shapes)
        return self.ns_steps * sum(2 * short**2 * (2 * long + short) for short, long in shapes)

    def working_bytes(self, declared: Sequence["Declaration"], element: int) -> int:
        from shardwright.optim.distributed_muon import largest_batch

        return _COPIES * element * largest_batch([parameter for parameter in declared if parameter.matrices])

    def build(self, shards: Sequence[OptimizerShard], optim: OptimConfig, at: "Target") -> Update:
        import torch

        from shardwright.optim.distributed_muon import DistributedMuon

        adamw = super().build([shard for shard in shards if not shard.declared.matrices], optim, at)
        shards = [shard for shard in shards if shard.declared.matrices]
        if not shards:
            return adamw
        # Iterating in bf16 would turn the rounding of an fp32 run into differences of a percent between layouts.
        dtype = torch.float32 if at.dtype == torch.float32 else torch.bfloat16
        distributed = DistributedMuon(shards, self.flops, dtype, at.exact)
        gradients = [shard.gradient for shard in shards]
        momenta = [shard.state["momentum"] for shard in shards]

        def update(step: UpdateStep) -> None:
            adamw(step)
            if step.divisor != 1:
                torch._foreach_div_(gradients, step.divisor)
            # The gradients are overwritten with the Nesterov direction.
            if at.exact:
                for momentum, gradient in zip(momenta, gradients, strict=True):
                    unfused_lerp(momentum, gradient, 1 - self.momentum)
                    unfused_lerp(gradient, momentum, self.momentum)
            else:
                torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
                torch._foreach_lerp_(gradients, momenta, self.momentum)
            decays = [1 - step.lr * shard.lr_scale * shard.weight_decay for shard in shards]
            torch._foreach_mul_([shard.weight for shard in shards], decays)
            distributed.step(partial(orthogonalised, steps=self.ns_steps), step.lr)

        return update


def orthogonalised(matrices: "Tensor", steps: int) -> "Tensor":
    """Orthogonalise `[count, rows, columns]` approximately by Newton-Schulz, and scale the result to AdamW's RMS."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(steps):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.mT if is_tall else x) * (_ADAMW_RMS * x.shape[2] ** 0.5)
