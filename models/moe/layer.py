"""A mixture of experts in the place of an MLP."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.dropout import dropout_mask
from shardwright.kernels.table import kernel_options_of, stand_in, target
from shardwright.models.compiling import fused_if
from shardwright.models.mlp import activation_of, build_mlp
from shardwright.models.moe.expert_matmul import expert_matmul
from shardwright.models.moe.router import Router, Routing
from shardwright.models.norms import Norm
from shardwright.parallel.collectives import split, unsplit
from shardwright.parallel.dispatch import mix
from shardwright.parallel.gradients import buffered
from shardwright.parallel.groups import context_group, expert_group, own_part, sequence_group, tensor_group
from shardwright.parallel.layers import expert_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices, Normal
from shardwright.parallel.randomness import Keys, forked, keys_of_rows, part_in


class MoE(nn.Module):
    """Tensor ranks share out the tokens, and each expert lies whole on a rank. Shared experts are one wide MLP."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.router, self.experts, self.group = Router(config, model), Experts(config, model), expert_group(config)
        width = model.moe_shared_experts * model.expert_width
        self.shared = build_mlp(config, model, width, model.moe_dropout) if width else None
        self.same_tokens = None if config.sequence_parallel else tensor_group(config)
        self.sequence_part = part_in(context_group(config), sequence_group(config))

    def forward(self, x: Tensor, padding_mask: Tensor | None = None, keys: Keys = None) -> tuple[Tensor, Routing]:
        """`[seq, batch, hidden]` to the same. Only the tokens of `padding_mask`, `[seq, batch]`, are routed."""
        drops = self.training and self.experts.dropout
        of_tokens = keys_of_rows(forked(keys, 0), x, self.sequence_part).flatten() if drops else None
        y, routing = self._routed(x.flatten(0, 1), None if padding_mask is None else padding_mask.flatten(), of_tokens)
        return y.view_as(x) if self.shared is None else y.view_as(x) + self.shared(x, forked(keys, 1)), routing

    def _routed(self, tokens: Tensor, padding_mask: Tensor | None, keys: Tensor | None) -> tuple[Tensor, Routing]:
        count, group = len(tokens), self.same_tokens
        if group:
            if missing := -count % group.size():
                padding_mask = F.pad(
                    tokens.new_ones(count, dtype=torch.bool) if padding_mask is None else padding_mask, (0, missing)
                )
                tokens = F.pad(tokens, (0, 0, 0, missing))
            tokens = split(tokens, group)
            padding_mask = None if padding_mask is None else own_part(padding_mask, group)
            keys = None if keys is None else own_part(F.pad(keys, (0, missing)), group)
        chosen, weights, routing = self.router(tokens, padding_mask)
        y = mix(tokens, chosen, weights, self.router.model.moe_top_k, self.experts, self.group, keys)
        return unsplit(y, group)[:count] if group else y, routing


class Load(NamedTuple):
    """How many rows each of this rank's experts has, in a matrix that is sorted by expert."""

    counts: Tensor
    rows: int

    def for_each_row(self, vectors: Tensor) -> Tensor:
        """From a vector for each expert, joined, to each row's own."""
        # Through fp32, since a GPU would add up the rows' gradients one by one in 16 bits.
        each = vectors.float().view(len(self.counts), -1)
        return each.repeat_interleave(self.counts, 0, output_size=self.rows).to(vectors.dtype)


class Experts(nn.Module):
    """The model's MLP, many times. Each parameter is that of one MLP, with the experts' rows one after another."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, self.dropout, activation = config, model.moe_dropout, activation_of(model)
        self.activate = fused_if(activation.is_fused, activation.apply)
        count, width = model.num_moe_experts, model.expert_width
        self.fc1 = StackedLinear(
            config, Matrices((width,) * activation.parts, experts=count), model.hidden_size, model.bias
        )
        is_normformer = model.transformer_block_type == "normformer"
        self.norm = Norm(config, model, count * width, expert_rows) if is_normformer else None
        self.fc2 = StackedLinear(
            config, Matrices((model.hidden_size,), experts=count), width, model.bias, is_projection=True
        )

    def forward(self, x: Tensor, counts: Tensor, keys: Tensor | None = None) -> Tensor:
        load = Load(counts, len(x))
        wide = self.activate(self.fc1(x, load))
        wide = wide if keys is None else dropout_mask(self.dropout, keys, wide.shape[1]).apply(wide)
        return self.fc2(wide if self.norm is None else self.norm.by_expert(wide, load.for_each_row), load)


class StackedLinear(nn.Module):
    def __init__(
        self, config: ModelParallelConfig, matrices: Matrices, inputs: int, bias: bool, is_projection: bool = False
    ) -> None:
        super().__init__()
        self.kernel_options, rows = kernel_options_of(config), matrices.experts * sum(matrices.parts)
        self.weight = expert_rows(config, rows, inputs, init=Normal(is_projection), matrices=matrices)
        self.bias = expert_rows(config, rows, init=0) if bias else None

    def forward(self, x: Tensor, load: Load) -> Tensor:
        weights = buffered(self.weight).unflatten(0, (len(load.counts), -1))
        at = target(self.kernel_options, x.device, x.dtype)
        y = stand_in(expert_matmul, "experts", at, weights.shape[1:], len(x))(x, weights, load.counts)
        return y if self.bias is None else y + load.for_each_row(self.bias)
