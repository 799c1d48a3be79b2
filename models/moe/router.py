"""Which experts a token goes to, with what weights, and the means that keep their loads even.

Every choice is made over the whole micro-batch, so it does not depend on how ranks split that.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.parallel.collectives import gathered
from shardwright.parallel.groups import micro_batch_group, own_part, tensor_rank
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Placement, Span, declare

_SINKHORN_TOLERANCE = 1e-4
_SINKHORN_CHECKS = (16, 32, 64, 128, 256, 512, 1000)  # the rounds after which the host asks whether it is done


class Routing(NamedTuple):
    """This rank's share of what a router did. The shares of all ranks add up."""

    loss: Tensor  # the balancing losses times their coefficients, as a mean over the micro-batch
    tally: Tensor  # sums over tokens: the auxiliary loss, the z-loss, dropped choices, then each expert's choices


class Router(nn.Module):
    expert_bias: Tensor | None

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.model, self.group, experts = model, micro_batch_group(config), model.num_moe_experts
        self.weight = replicated(config, experts, model.hidden_size, partial_use=True, matrices=None)
        self.bias = replicated(config, experts, partial_use=True, init=0) if model.moe_router_bias else None
        self.register_buffer("expert_bias", torch.zeros(experts) if model.moe_expert_bias else None)
        if self.expert_bias is not None:
            whole = Placement((experts,), (Span(0, 0, experts),), 1, is_copy=tensor_rank(config) > 0)
            declare(self.expert_bias, whole, init=0)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor, Routing]:
        """From this rank's `[tokens, hidden]` to the choices and their weights, both `[tokens, experts]`."""
        model = self.model
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            logits = F.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        is_real = None if padding_mask is None else gathered(padding_mask.int(), self.group).bool()[:, None]
        all_wanted = self.choose(gathered(logits, self.group), is_real)
        counts = all_wanted.sum(0)
        choices = counts.sum().clamp(min=1)
        wanted = own_part(all_wanted, self.group)
        chosen = own_part(self._within_capacity(all_wanted, choices), self.group)
        scores, counted = self._scores(logits), wanted.any(1)
        weights = (_summing_to_one(scores * wanted) if model.moe_renormalize else scores) * model.moe_scaling_factor

        loads = counts * len(counts) / choices  # 1 for each, in balance
        aux_loss = ((_summing_to_one(scores) * loads).sum(1) * counted).sum()
        z_loss = (logits.logsumexp(1).square() * counted).sum()
        loss = (model.moe_aux_loss_coeff * aux_loss + model.moe_z_loss_coeff * z_loss) * model.moe_top_k / choices
        sums = torch.stack([aux_loss, z_loss, (wanted & ~chosen).sum()]).detach()
        return chosen, weights, Routing(loss, torch.cat([sums.double(), wanted.sum(0)]))

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.model.router == "softmax" else logits.sigmoid()

    def choose(self, logits: Tensor, is_real: Tensor | None) -> Tensor:
        """Mark each token's experts, from the `[tokens, experts]` logits of the whole micro-batch."""
        merit = logits  # which keeps apart what a saturated score would not
        if self.expert_bias is not None:
            merit = self._scores(logits) + self.expert_bias
        elif self.model.router == "sinkhorn" and self.training and len(logits):
            merit = sinkhorn(logits, is_real)
        if self.model.moe_groups > 1:
            merit = merit.where(self._in_best_groups(self._scores(logits) if merit is logits else merit), -torch.inf)
        best = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, merit.topk(self.model.moe_top_k).indices, True)
        return best if is_real is None else best & is_real

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """A group of experts is as good as the sum of its two best (DeepSeek-V3)."""
        grouped = scores.unflatten(1, (self.model.moe_groups, -1))
        sums = grouped.topk(2).values.sum(2)
        best = torch.zeros_like(sums, dtype=torch.bool).scatter_(1, sums.topk(self.model.moe_top_groups).indices, True)
        return best[..., None].expand_as(grouped).flatten(1)

    def _within_capacity(self, wanted: Tensor, choices: Tensor) -> Tensor:
        """A full expert turns away the later positions, so that no token's fate depends on those after it."""
        factor = self.model.moe_capacity_factor
        if factor is None or not self.training:
            return wanted
        return wanted & (wanted.cumsum(0) <= (factor * choices.double() / wanted.shape[1]).ceil())

    def rebalance(self, choices: Tensor) -> None:
        """After a step with that many `choices` of each expert, make the idler ones likelier (DeepSeek-V3)."""
        if self.expert_bias is not None and self.weight.requires_grad:
            self.expert_bias += self.model.moe_bias_update_rate * (choices.double().mean() - choices).sign()


def _summing_to_one(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)  # sigmoids may all be zero


@torch.library.custom_op("shardwright::sinkhorn", mutates_args=())  # a graph cannot hold a loop that ends by its data
def sinkhorn(logits: Tensor, is_real: Tensor | None = None) -> Tensor:
    """The log of exp(logits), scaled so that rows sum to 1 and all columns, over the real rows, to the same.

    It stays in logs, where nothing overflows. Very sharp logits converge slowly, so the rounds are limited. Those after
    convergence change nothing, so the host need not wait for the device in each.
    """
    tokens, experts = logits.shape
    logits = logits.log_softmax(1)
    log_share = math.log(tokens / experts) if is_real is None else (is_real.sum() / experts).log()
    for number in range(1, _SINKHORN_CHECKS[-1] + 1):
        excess = (logits if is_real is None else logits.where(is_real, -torch.inf)).logsumexp(0) - log_share
        goes_on = excess.abs().max() > _SINKHORN_TOLERANCE  # false for NaN
        if number in _SINKHORN_CHECKS and not goes_on:
            break
        logits = (logits - excess).log_softmax(1).where(goes_on, logits)
    return logits


sinkhorn.register_fake(lambda logits, is_real=None: logits.new_empty(logits.shape))
