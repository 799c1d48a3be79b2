"""AdamW, in one fused kernel. Only `build` imports torch."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from shardwright.conf.schema import OptimConfig
from shardwright.optim.rule import OptimizerShard, Rule, Update, UpdateStep
from shardwright.registry import OPTIMIZERS

if TYPE_CHECKING:
    from torch import Tensor

    from shardwright.kernels.table import Target
    from shardwright.parallel.placement import Declaration


@OPTIMIZERS.register("adamw")
class AdamW(Rule):
    """Adam with decoupled weight decay, by PyTorch's fused kernel or Apex's."""

    def state(self, declared: "Declaration") -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def describe(self, adamw: str) -> str:
        return adamw

    def build(self, shards: Sequence[OptimizerShard], optim: OptimConfig, at: "Target") -> Update:
        import torch

        from shardwright.kernels.table import stand_in

        shards = [shard for shard in shards if len(shard.weight)]
        if not shards:
            return lambda step: None
        if at.exact:
            return partial(_unfused_update, shards, optim)
        weights_by_settings: dict[tuple[float, float], list[torch.Tensor]] = defaultdict(list)
        for shard in shards:
            shard.weight.grad = shard.gradient
            weights_by_settings[shard.lr_scale, shard.weight_decay].append(shard.weight)
        groups = [
            {"params": weights, "lr_scale": lr_scale, "weight_decay": weight_decay}
            for (lr_scale, weight_decay), weights in weights_by_settings.items()
        ]
        make_optimizer = stand_in(partial(torch.optim.AdamW, fused=True), "optimizer", at)
        adam: Any = make_optimizer(groups, lr=optim.lr, betas=(optim.beta1, optim.beta2), eps=optim.eps)
        counts = shards[0].weight.new_zeros(len(shards))  # PyTorch counts the steps of each tensor.
        for shard, count in zip(shards, counts, strict=True):
            adam.state[shard.weight] = shard.state | {"step": count}

        def update(step: UpdateStep) -> None:
            counts.fill_(step.number - 1)
            for group in adam.param_groups:
                group["lr"] = step.lr * group["lr_scale"]
                group["step"] = step.number - 1  # Apex counts the steps of each group.
            if isinstance(adam, torch.optim.AdamW):
                # The kernel divides the gradients by this attribute, which `torch.amp.GradScaler` would set.
                adam.grad_scale = counts.new_full((), step.divisor)  # type: ignore[attr-defined]
            else:
                torch._foreach_div_([shard.gradient for shard in shards], step.divisor)
            adam.step()

        return update


def unfused_lerp(start: "Tensor", end: "Tensor", weight: float) -> "Tensor":
    """Compute `start.lerp_(end, weight)` one rounded operation at a time."""
    return start.mul_(1 - weight).add_(end * weight)


def _unfused_update(shards: Sequence[OptimizerShard], optim: OptimConfig, step: UpdateStep) -> None:
    """Apply AdamW one rounded operation at a time. A fused kernel's rounding may depend on an element's position."""
    bias_correction1 = 1 - optim.beta1**step.number
    bias_correction2 = 1 - optim.beta2**step.number
    for shard in shards:
        lr = step.lr * shard.lr_scale
        exp_avg = unfused_lerp(shard.state["exp_avg"], shard.gradient.div_(step.divisor), 1 - optim.beta1)
        exp_avg_sq = unfused_lerp(shard.state["exp_avg_sq"], shard.gradient.square_(), 1 - optim.beta2)
        denominator = exp_avg_sq.div(bias_correction2).sqrt_().add_(optim.eps)
        shard.weight.mul_(1 - lr * shard.weight_decay).sub_(exp_avg.div(denominator).mul_(lr / bias_correction1))
