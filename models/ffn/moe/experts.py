"""The routed experts of one rank, computed together on rows that are sorted by expert."""

from typing import NamedTuple

from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.dropout import dropout_mask, fork
from shardwright.kernels.table import Kernel, choose, kernel_options_of, target
from shardwright.models.compiling import fused_if
from shardwright.models.ffn.dense import activation_of
from shardwright.models.ffn.moe.expert_matmul import expert_matmul
from shardwright.models.ffn.moe.permutation import Permutation, permutation_of
from shardwright.models.norms import Norm
from shardwright.parallel.adapters import Role
from shardwright.parallel.config import adapters_for, inside_adapter
from shardwright.parallel.fp8_weights import MatmulLayer
from shardwright.parallel.groups import expert_group, rank_in, size_of
from shardwright.parallel.layers import Adapter, expert_rows, first_adapter_weights
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Init, Matrices, Normal

# A token's gate for an expert is the weight of that expert's output, which is never negative, or else this.
NOT_CHOSEN = -1.0


class ExpertWeights(NamedTuple):
    """Views of the experts' two weights, through which one call's gradients reach the gradient buffers."""

    fc1: Tensor
    fc2: Tensor


class Experts(nn.Module):
    """Many MLPs like the model's dense one. Each parameter has the experts' rows one after another."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.top_k = model.moe_top_k
        self.dropout = model.moe_dropout
        activation = activation_of(model)
        self.activate = fused_if(activation.is_fused, activation.apply)
        experts = model.num_moe_experts
        self.count = experts // size_of(expert_group(config))
        self.first_expert = self.count * rank_in(expert_group(config))
        width = model.expert_width
        fc1_matrices = Matrices((width,) * activation.parts, experts=experts)
        fc2_matrices = Matrices((model.hidden_size,), experts=experts)
        is_normformer = model.transformer_block_type == "normformer"
        self.fc1 = GroupedLinear(config, fc1_matrices, model.hidden_size, model.bias, Normal(), "expert column")
        self.norm = Norm(config, model, experts * width, expert_rows) if is_normformer else None
        self.fc2 = GroupedLinear(config, fc2_matrices, width, model.bias, Normal(is_projection=True), "expert row")

    def forward(
        self, x: Tensor, gates: Tensor, row_numbers: Tensor, weights: ExpertWeights, dropout_seeds: Tensor | None = None
    ) -> Tensor:
        """Return, for each token of `[tokens, hidden]`, the weighted sum of the outputs of its experts on this rank.

        `gates` is `[tokens, this rank's experts]`. `row_numbers` is an `arange` that is at least as long as the number
        of choices among them. There is a dropout seed for each token, or no dropout.
        """
        is_chosen = gates != NOT_CHOSEN
        rows = permutation_of(is_chosen, self.top_k, row_numbers)
        gate = rows.permute_pairs(gates[..., None])

        y = self.fc1(rows.permute(x), rows.rows_per_destination, weights.fc1)
        if self.fc1.bias is not None:
            y = y + _of_each_row(self.fc1.bias, rows)
        y = self.activate(y)
        if dropout_seeds is not None:
            row_seeds = fork(dropout_seeds[rows.token_of_row], self.first_expert + rows.destination_of_row)
            y = dropout_mask(self.dropout, row_seeds, y.shape[1]).apply(y)
        if self.norm is not None:
            y = self.norm.by_expert(y, lambda vectors: _of_each_row(vectors, rows))
        # The gate is applied before the second matmul, so that the backward pass does not need that matmul's output.
        y = self.fc2((y * gate).to(x.dtype), rows.rows_per_destination, weights.fc2)
        if self.fc2.bias is not None:
            y = (y + gate * _of_each_row(self.fc2.bias, rows)).to(x.dtype)
        return rows.combine(y)


def _of_each_row(vectors: Tensor, rows: Permutation) -> Tensor:
    """Expand the experts' concatenated vectors, such as their biases, to a matrix with each row's own."""
    # This goes through fp32, since a GPU would add up the rows' gradients one by one in 16 bits.
    by_expert = vectors.float().view(len(rows.rows_per_destination), -1)
    return by_expert.index_select(0, rows.destination_of_row).to(vectors.dtype)


class GroupedLinear(MatmulLayer):
    """A linear layer with a matrix for each of this rank's experts. Its caller adds the bias."""

    def __init__(
        self, config: ModelParallelConfig, matrices: Matrices, inputs: int, bias: bool, init: Init, role: Role
    ) -> None:
        super().__init__()
        self.kernel_options = kernel_options_of(config)
        self.matrix_shape = sum(matrices.parts), inputs
        rows = matrices.experts * sum(matrices.parts)
        self.weight = expert_rows(config, rows, inputs, init=init, matrices=matrices)
        self.bias = expert_rows(config, rows, init=0) if bias else None
        self.lora: Adapter | None = None
        if adapters := adapters_for(config, role):
            inner = inside_adapter(config)
            first_a = first_adapter_weights(matrices.experts * adapters.rank, inputs)
            a = GroupedLinear(inner, Matrices((adapters.rank,), experts=matrices.experts), inputs, False, first_a, role)
            b = GroupedLinear(inner, matrices, adapters.rank, False, 0, role)
            self.lora = Adapter(a, b, adapters.scale)

    def forward(self, x: Tensor, rows_per_expert: Tensor, weight_view: Tensor | None = None) -> Tensor:
        """Multiply `[rows, inputs]`, sorted by expert, by the weight. A view of it may lead to its gradient buffer."""
        weight = self.weight if weight_view is None else weight_view
        kernel = self._kernel(x, len(x))
        matmul = expert_matmul if kernel is None else self.with_fp8_cast(kernel.function)
        y = matmul(x, weight.view(-1, *self.matrix_shape), rows_per_expert)
        return y if self.lora is None else y + self.lora(x, rows_per_expert)

    def fp8_matrices(self) -> Tensor | None:
        kernel = self._kernel(self.weight, rows=1)
        return self.weight.view(-1, *self.matrix_shape) if kernel is not None and kernel.is_fp8 else None

    def _kernel(self, like: Tensor, rows: int) -> Kernel | None:
        return choose("experts", target(self.kernel_options, like.device, like.dtype), self.matrix_shape, rows)
