"""A mixture of experts in the place of an MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of
from shardwright.models.context import LayerContext
from shardwright.models.ffn.dense import build_mlp
from shardwright.models.ffn.moe.dispatch import AllToAllDispatcher, LocalDispatcher
from shardwright.models.ffn.moe.experts import NOT_CHOSEN, Experts
from shardwright.models.ffn.moe.router import Router
from shardwright.parallel.collectives import split, unsplit
from shardwright.parallel.groups import context_group, expert_group, local_chunk, sequence_group, tensor_group
from shardwright.parallel.layers import ReplicatedLinear
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import fork_seeds, slice_number, token_seeds

# An MoE layer forks its dropout seeds by these.
_ROUTED_EXPERTS = 0
_SHARED_EXPERTS = 1


class MoE(nn.Module):
    """A router, the routed experts, and the shared experts as one wide MLP.

    Each routed expert lies whole on one rank, so tensor ranks share out the tokens, and not the experts' width.
    """

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.model = model
        self.router = Router(config, model)
        self.experts = Experts(config, model)
        shared_width = model.moe_shared_experts * model.expert_width
        self.shared = build_mlp(config, model, shared_width, model.moe_dropout) if shared_width else None
        has_gate = model.moe_shared_expert_gate
        self.shared_gate = ReplicatedLinear(config, model.hidden_size, 1, matrices=None) if has_gate else None
        group = expert_group(config)
        self.dispatcher: Any = LocalDispatcher(self.experts)
        if group is not None:
            self.dispatcher = AllToAllDispatcher(self.experts, model, group, kernel_options_of(config).compile)
        # Without sequence parallelism, the tensor ranks all arrive with the same tokens.
        self.group_with_same_tokens = None if config.sequence_parallel else tensor_group(config)
        self.sequence_slice = slice_number(context_group(config), sequence_group(config))

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        """Map `[seq, batch, hidden]` to the same shape."""
        seeds = context.feed_forward_seeds()
        tokens = x.flatten(0, 1)
        is_routed = None if context.routed_tokens is None else context.routed_tokens.flatten()
        row_seeds = None
        if self.training and self.model.moe_dropout:
            row_seeds = token_seeds(fork_seeds(seeds, _ROUTED_EXPERTS), x, self.sequence_slice).flatten()
        count = len(tokens)
        if self.group_with_same_tokens:
            tokens, is_routed, row_seeds = self._share_out(tokens, is_routed, row_seeds)

        routing = self.router(tokens, is_routed)
        context.auxiliary.statistics.update(routing.statistics)
        if self.training and self.model.has_balancing_loss:
            context.auxiliary.losses.append(routing.loss)
        started = self.dispatcher.start(tokens, routing.weights.where(routing.chosen, NOT_CHOSEN), row_seeds)
        shared = None if self.shared is None else self.shared(x, fork_seeds(seeds, _SHARED_EXPERTS))
        if shared is not None and self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        y = self.dispatcher.finish(started)

        if self.group_with_same_tokens:
            y = unsplit(y, self.group_with_same_tokens)[:count]
        y = y.view_as(x)
        return y if shared is None else y + shared

    def _share_out(
        self, tokens: Tensor, is_routed: Tensor | None, seeds: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return this tensor rank's share of all three. They are first padded with tokens that are not routed."""
        group = self.group_with_same_tokens
        assert group is not None
        padding = -len(tokens) % group.size()
        if padding:
            if is_routed is None:
                is_routed = tokens.new_ones(len(tokens), dtype=torch.bool)
            is_routed = F.pad(is_routed, (0, padding))
            tokens = F.pad(tokens, (0, 0, 0, padding))
        return (
            split(tokens, group),
            None if is_routed is None else local_chunk(is_routed, group),
            None if seeds is None else local_chunk(F.pad(seeds, (0, padding)), group),
        )
