"""Which experts a token goes to, with what weights, and the means that keep their loads even.

Every choice is made over the whole micro-batch, so it does not depend on how ranks split that.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of, stand_in, target
from shardwright.models.ffn.moe.sinkhorn import sinkhorn
from shardwright.parallel.collectives import all_gather_detached
from shardwright.parallel.groups import local_chunk, micro_batch_group, tensor_rank
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Placement, Span, declare

# These name a router's statistics. Each is a sum over tokens, so the shares of all ranks and micro-batches add up.
AUX_LOSS = "moe_aux_loss"
Z_LOSS = "moe_z_loss"
DROPPED = "moe_dropped"
TOKENS_PER_EXPERT = "moe_tokens_per_expert"


class Routing(NamedTuple):
    """A router's result for this rank's tokens."""

    chosen: Tensor
    """A `[tokens, experts]` mask of the experts that each token goes to."""
    weights: Tensor
    """The `[tokens, experts]` weights of the experts' outputs."""
    loss: Tensor
    """This rank's share of the balancing losses times their coefficients, as a mean over the micro-batch."""
    statistics: dict[str, Tensor]


class Router(nn.Module):
    """A top-k router in fp32. Every tensor rank has its whole weight, and applies it to its own share of the tokens."""

    expert_bias: Tensor | None

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.model = model
        self.kernel_options = kernel_options_of(config)
        self.group = micro_batch_group(config)
        experts = model.num_moe_experts
        self.weight = replicated(config, experts, model.hidden_size, partial_use=True, matrices=None)
        self.bias = replicated(config, experts, partial_use=True, init=0) if model.moe_router_bias else None
        self.register_buffer("expert_bias", torch.zeros(experts) if model.moe_expert_bias else None)
        if self.expert_bias is not None:
            whole = Placement((experts,), (Span(0, 0, experts),), 1, is_copy=tensor_rank(config) > 0)
            declare(self.expert_bias, whole, init=0)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Routing:
        """Route this rank's `[tokens, hidden]`. Only the tokens at which `padding_mask` is true choose experts."""
        model = self.model
        matmul = stand_in(router_logits, "router", target(self.kernel_options, x.device, x.dtype))
        logits = matmul(x, self.weight)
        if self.bias is not None:
            logits = logits + self.bias

        # Every rank makes the choices for the whole micro-batch, and then keeps those of its own tokens.
        is_real = None if padding_mask is None else all_gather_detached(padding_mask.int(), self.group).bool()[:, None]
        all_top_k = self.choose(all_gather_detached(logits, self.group), is_real)
        tokens_per_expert = all_top_k.sum(0)
        assignments = tokens_per_expert.sum().clamp(min=1)
        top_k = local_chunk(all_top_k, self.group)
        chosen = local_chunk(self._within_capacity(all_top_k, assignments), self.group)

        scores = self._scores(logits)
        is_routed = top_k.any(1)
        weights = (_normalized(scores * top_k) if model.moe_renormalize else scores) * model.moe_scaling_factor

        loads = tokens_per_expert * len(tokens_per_expert) / assignments  # In perfect balance, each is 1.
        aux_loss = ((_normalized(scores) * loads).sum(1) * is_routed).sum()
        z_loss = (logits.logsumexp(1).square() * is_routed).sum()
        loss = (model.moe_aux_loss_coeff * aux_loss + model.moe_z_loss_coeff * z_loss) * model.moe_top_k / assignments
        statistics = {
            AUX_LOSS: aux_loss.detach().double(),
            Z_LOSS: z_loss.detach().double(),
            DROPPED: (top_k & ~chosen).sum().double(),
            TOKENS_PER_EXPERT: top_k.sum(0).double(),
        }
        return Routing(chosen, weights, loss, statistics)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.model.router == "softmax" else logits.sigmoid()

    def choose(self, logits: Tensor, is_real: Tensor | None) -> Tensor:
        """Mark each token's top k experts, from the `[tokens, experts]` logits of the whole micro-batch."""
        ranking = logits  # Logits keep experts apart where their scores would saturate.
        if self.expert_bias is not None:
            ranking = self._scores(logits) + self.expert_bias
        elif self.model.router == "sinkhorn" and self.training and len(logits):
            ranking = sinkhorn(logits, is_real)
        if self.model.moe_groups > 1:
            scores = self._scores(logits) if ranking is logits else ranking
            ranking = ranking.where(self._in_best_groups(scores), -torch.inf)
        top_k = _mask_of_largest(ranking, self.model.moe_top_k)
        return top_k if is_real is None else top_k & is_real

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """Mark the experts in each token's best groups. As in DeepSeek-V3, a group counts by its two best experts."""
        by_group = scores.unflatten(1, (self.model.moe_groups, -1))
        best_groups = _mask_of_largest(by_group.topk(2).values.sum(2), self.model.moe_top_groups)
        return best_groups[..., None].expand_as(by_group).flatten(1)

    def _within_capacity(self, top_k: Tensor, assignments: Tensor) -> Tensor:
        """Drop the later positions at a full expert, so that what happens to a token never depends on later ones."""
        factor = self.model.moe_capacity_factor
        if factor is None or not self.training:
            return top_k
        capacity = (factor * assignments.double() / top_k.shape[1]).ceil()
        return top_k & (top_k.cumsum(0) <= capacity)

    def rebalance(self, choices: Tensor) -> None:
        """Update DeepSeek-V3's expert bias after a step in which each expert was chosen that many times."""
        if self.expert_bias is not None and self.weight.requires_grad:
            self.expert_bias += self.model.moe_bias_update_rate * (choices.double().mean() - choices).sign()


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T` in fp32, since rounded logits would often tie."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return F.linear(x.float(), weight.float())


def _mask_of_largest(values: Tensor, count: int) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, values.topk(count).indices, True)


def _normalized(scores: Tensor) -> Tensor:
    """Scale each row so that it sums to 1. The small addend is there because sigmoids may all be zero."""
    return scores / (scores.sum(1, keepdim=True) + 1e-20)
