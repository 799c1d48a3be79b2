"""Attention from the residual stream to other states, which are called the memory, as in PyTorch's decoder layer."""

from typing import NamedTuple

from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.attention import Attention
from shardwright.models.attention_mask import AttentionMask
from shardwright.parallel.config import changed
from shardwright.parallel.groups import context_group, rank_in, tensor_group
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import DropoutSeeds


class Memory(NamedTuple):
    """The states `[length, batch, hidden]` that cross-attention reads, and the mask over them."""

    states: Tensor
    mask: AttentionMask


class CrossAttention(Attention):
    """Grouped-query cross-attention. The rows of `kv` go group by group: the key, and then the value."""

    memory_is_sequence_parallel = False
    """Whether sequence parallelism splits the memory as it does the input. Otherwise every rank has all of it."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, number: int) -> None:
        super().__init__(config, model, number)
        self.query = self.build_projection(config, self.queries_per_group)
        memory_config = config if self.memory_is_sequence_parallel else changed(config, sequence_parallel=False)
        self.kv = self.build_projection(memory_config, 1, 1)

    def _slices_of_this_rank(self) -> tuple[int, int]:
        """Context ranks keep their slices of the queries, since each has all keys."""
        return rank_in(context_group(self.config)), rank_in(tensor_group(self.config))

    def forward(self, x: Tensor, memory: Memory, dropout_seeds: DropoutSeeds) -> Tensor:
        """Map `[seq, batch, hidden]` to the same shape."""
        query, key, value = self.project(x, memory.states)
        return self.output(self.core_attention(query, key, value, memory.mask, dropout_seeds))

    def project(self, x: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries of `x`, and the keys and values of `states`, each as `[length, batch, heads, size]`."""
        query = self.query(x).unflatten(-1, (-1, self.head_size))
        key, value = self.kv(states).unflatten(-1, (-1, 2, self.head_size)).unbind(3)
        query, key = self.apply_qk_norm(query, key)
        return query, key, value
