"""AdamW, in one fused kernel. Only `build` imports torch."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from shardwright.conf.schema import OptimConfig
from shardwright.optim.rule import Rule, Shard, Step, Update
from shardwright.registry import OPTIMIZERS

if TYPE_CHECKING:
    from torch import Tensor

    from shardwright.kernels.table import Target
    from shardwright.parallel.placement import Declaration


@OPTIMIZERS.register("adamw")
class AdamW(Rule):
    def state(self, declared: "Declaration") -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def describe(self, adamw: str) -> str:
        return adamw

    def build(self, shards: Sequence[Shard], optim: OptimConfig, at: "Target") -> Update:
        import torch

        from shardwright.kernels.table import stand_in

        if not (shards := [shard for shard in shards if len(shard.weight)]):
            return lambda step: None
        if at.exact:
            return partial(_unfused, shards, optim)
        alike: dict[tuple[float, float], list[torch.Tensor]] = {}
        for shard in shards:
            shard.weight.grad = shard.gradient
            alike.setdefault((shard.lr_scale, shard.weight_decay), []).append(shard.weight)
        groups = [{"params": each, "lr_scale": scale, "weight_decay": decay} for (scale, decay), each in alike.items()]
        build = stand_in(partial(torch.optim.AdamW, fused=True), "optimizer", at)
        adam: Any = build(groups, lr=optim.lr, betas=(optim.beta1, optim.beta2), eps=optim.eps)
        counts = shards[0].weight.new_zeros(len(shards))  # PyTorch advances one for each tensor
        for shard, count in zip(shards, counts, strict=True):
            adam.state[shard.weight] = shard.state | {"step": count}

        def update(step: Step) -> None:
            counts.fill_(step.number - 1)
            for group in adam.param_groups:
                group |= {"lr": step.lr * group["lr_scale"], "step": step.number - 1}  # where Apex counts
            if isinstance(adam, torch.optim.AdamW):
                # Its kernel divides as it reads, by the attribute that `torch.amp.GradScaler` would set.
                adam.grad_scale = counts.new_full((), step.divisor)  # type: ignore[attr-defined]
            else:
                torch._foreach_div_([shard.gradient for shard in shards], step.divisor)
            adam.step()

        return update


def unfused_lerp(start: "Tensor", end: "Tensor", weight: float) -> "Tensor":
    return start.mul_(1 - weight).add_(end * weight)


def _unfused(shards: Sequence[Shard], optim: OptimConfig, step: Step) -> None:
    """One rounded operation at a time. A fused kernel may round an element by where it lies in its shard."""
    first_debias, second_debias = 1 - optim.beta1**step.number, 1 - optim.beta2**step.number
    for weight, gradient, state, lr_scale, weight_decay, *_ in shards:
        lr = step.lr * lr_scale
        mean = unfused_lerp(state["exp_avg"], gradient.div_(step.divisor), 1 - optim.beta1)
        square = unfused_lerp(state["exp_avg_sq"], gradient.square_(), 1 - optim.beta2)
        size = square.div(second_debias).sqrt_().add_(optim.eps)
        weight.mul_(1 - lr * weight_decay).sub_(mean.div(size).mul_(lr / first_debias))
