"""The process groups that a megatron-core config stands for. A group of one rank is None, and need not exist."""

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.conf.schema import ParallelConfig
from shardwright.parallel.config import ExtendedConfig, changed
from shardwright.parallel.mcore import ModelParallelConfig, parallel_state

Group = dist.ProcessGroup | None


def tensor_group(config: ModelParallelConfig) -> Group:
    """Return the tensor-parallel group, whose ranks split each layer."""
    if config.tensor_model_parallel_size == 1:
        return None
    if is_standalone(config):
        return config.standalone_group
    return parallel_state.get_tensor_model_parallel_group()


def context_group(config: ModelParallelConfig) -> Group:
    """Return the context-parallel group, whose ranks split each sequence."""
    return parallel_state.get_context_parallel_group() if config.context_parallel_size > 1 else None


def micro_batch_group(config: ModelParallelConfig) -> Group:
    """Return the tensor and context ranks together, in the order of their slices of the sequence."""
    is_split = config.tensor_model_parallel_size * config.context_parallel_size > 1
    return parallel_state.get_tensor_and_context_parallel_group() if is_split else None


def expert_group(config: ModelParallelConfig) -> Group:
    """Return the expert-parallel group, whose ranks split the experts of an MoE layer."""
    return parallel_state.get_expert_model_parallel_group() if config.expert_model_parallel_size > 1 else None


def pipeline_group(config: ModelParallelConfig) -> Group:
    return parallel_state.get_pipeline_model_parallel_group() if config.pipeline_model_parallel_size > 1 else None


def rank_in(group: Group) -> int:
    return group.rank() if group else 0


def size_of(group: Group) -> int:
    return group.size() if group else 1


def local_chunk(whole: Tensor, group: Group) -> Tensor:
    """Return a view of this rank's equal share of the first dimension."""
    return whole.chunk(group.size())[group.rank()] if group else whole


def tensor_rank(config: ModelParallelConfig) -> int:
    return rank_in(tensor_group(config))


def sequence_group(config: ModelParallelConfig) -> Group:
    """Return the tensor-parallel group if its ranks split the residual stream by sequence, and otherwise None."""
    return tensor_group(config) if config.sequence_parallel else None


def layout_of(config: ModelParallelConfig) -> ParallelConfig:
    """Return the model-parallel sizes of `config` in the form of a run's `parallel` section."""
    return ParallelConfig(
        tensor=config.tensor_model_parallel_size,
        pipeline=config.pipeline_model_parallel_size,
        virtual_pipeline=config.virtual_pipeline_model_parallel_size or 1,
        context=config.context_parallel_size,
        expert=config.expert_model_parallel_size,
        sequence=config.sequence_parallel,
    )


def config_for_group(group: Group, sequence_parallel: bool, dtype: torch.dtype) -> ModelParallelConfig:
    """Build the config of a module that is split over a caller's group, and trained without megatron-core's loop."""
    return changed(
        ModelParallelConfig(params_dtype=dtype),
        tensor_model_parallel_size=size_of(group),
        sequence_parallel=sequence_parallel and size_of(group) > 1,
        is_standalone=True,
        standalone_group=group,
    )


def is_standalone(config: ModelParallelConfig) -> bool:
    """Tell whether `config` comes from `config_for_group`."""
    return isinstance(config, ExtendedConfig) and config.is_standalone
