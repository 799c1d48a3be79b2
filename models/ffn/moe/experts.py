"""The routed experts of one rank, computed together on rows that are sorted by expert."""

from typing import NamedTuple

from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.dropout import dropout_mask
from shardwright.kernels.table import kernel_options_of, stand_in, target
from shardwright.models.compiling import fused_if
from shardwright.models.ffn.dense import activation_of
from shardwright.models.ffn.moe.expert_matmul import expert_matmul
from shardwright.models.norms import Norm
from shardwright.parallel.gradients import buffered
from shardwright.parallel.layers import expert_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices, Normal


class ExpertLoads(NamedTuple):
    """How many rows each of this rank's experts has, and the number of all rows."""

    rows_per_expert: Tensor
    rows: int

    def for_each_row(self, vectors: Tensor) -> Tensor:
        """Expand the experts' concatenated vectors, such as their biases, to a matrix with each row's own."""
        # This goes through fp32, since a GPU would add up the rows' gradients one by one in 16 bits.
        by_expert = vectors.float().view(len(self.rows_per_expert), -1)
        return by_expert.repeat_interleave(self.rows_per_expert, 0, output_size=self.rows).to(vectors.dtype)


class Experts(nn.Module):
    """Many MLPs like the model's dense one. Each parameter has the experts' rows one after another."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.dropout = model.moe_dropout
        activation = activation_of(model)
        self.activate = fused_if(activation.is_fused, activation.apply)
        experts = model.num_moe_experts
        width = model.expert_width
        fc1_matrices = Matrices((width,) * activation.parts, experts=experts)
        fc2_matrices = Matrices((model.hidden_size,), experts=experts)
        is_normformer = model.transformer_block_type == "normformer"
        self.fc1 = GroupedLinear(config, fc1_matrices, model.hidden_size, model.bias)
        self.norm = Norm(config, model, experts * width, expert_rows) if is_normformer else None
        self.fc2 = GroupedLinear(config, fc2_matrices, width, model.bias, is_projection=True)

    def forward(self, x: Tensor, rows_per_expert: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        """Map `[rows, hidden]` to the same shape. There is a dropout seed for each row, or no dropout."""
        loads = ExpertLoads(rows_per_expert, len(x))
        x = self.activate(self.fc1(x, loads))
        if dropout_seeds is not None:
            x = dropout_mask(self.dropout, dropout_seeds, x.shape[1]).apply(x)
        if self.norm is not None:
            x = self.norm.by_expert(x, loads.for_each_row)
        return self.fc2(x, loads)


class GroupedLinear(nn.Module):
    """A linear layer with a matrix for each of this rank's experts."""

    def __init__(
        self, config: ModelParallelConfig, matrices: Matrices, inputs: int, bias: bool, is_projection: bool = False
    ) -> None:
        super().__init__()
        self.kernel_options = kernel_options_of(config)
        rows = matrices.experts * sum(matrices.parts)
        self.weight = expert_rows(config, rows, inputs, init=Normal(is_projection), matrices=matrices)
        self.bias = expert_rows(config, rows, init=0) if bias else None

    def forward(self, x: Tensor, loads: ExpertLoads) -> Tensor:
        weights = buffered(self.weight).unflatten(0, (len(loads.rows_per_expert), -1))
        at = target(self.kernel_options, x.device, x.dtype)
        matmul = stand_in(expert_matmul, "experts", at, weights.shape[1:], len(x))
        y = matmul(x, weights, loads.rows_per_expert)
        return y if self.bias is None else y + loads.for_each_row(self.bias)
