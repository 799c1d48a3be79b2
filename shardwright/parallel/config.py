"""The config that megatron-core and our layers read."""

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.kernels.table import KernelOptions
from shardwright.parallel import mcore
from shardwright.parallel.groups import changed
from shardwright.parallel.world import virtual_size


def megatron_config(
    layout: ParallelConfig, model: ModelConfig, dtype: torch.dtype, kernel_options: KernelOptions
) -> mcore.TransformerConfig:
    """What megatron-core's layers, schedules and gradient buffers read."""
    config = mcore.TransformerConfig(
        # It would refuse layers that do not divide evenly, and reads this for nothing else that we use.
        num_layers=layout.pipeline * layout.virtual_pipeline,
        hidden_size=model.hidden_size,
        num_attention_heads=model.num_attention_heads,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.sequence,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=virtual_size(layout),
        context_parallel_size=layout.context,
        expert_tensor_parallel_size=1,
        params_dtype=dtype,
        pipeline_dtype=torch.float32 if model.fp32_residual_connection else dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        # Gradients are summed over all counted tokens, and divided once by their global number.
        calculate_per_token_loss=True,
        # The batched form waits for the device after every exchange.
        batch_p2p_comm=False,
        overlap_p2p_comm=layout.virtual_pipeline > 1,
    )
    # The expert size comes past the checks for its own MoE layer.
    return changed(config, expert_model_parallel_size=layout.expert, kernels=kernel_options, shard=layout.shard)
