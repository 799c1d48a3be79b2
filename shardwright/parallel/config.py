"""megatron-core's config, extended with the options that only our layers read."""

import copy
from dataclasses import dataclass, field, fields

import torch
import torch.distributed as dist

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.kernels.table import KernelOptions
from shardwright.parallel.adapters import Adapters, Role
from shardwright.parallel.mcore import ModelParallelConfig, TransformerConfig


@dataclass
class ExtendedConfig(ModelParallelConfig):
    """megatron-core's parallel config with our options. Layers take a plain one too, which means these defaults."""

    kernels: KernelOptions = field(default_factory=KernelOptions)
    """The kernels that the run has asked for."""
    shard: str = "optimizer"
    """The run's `parallel.shard`."""
    adapters: Adapters | None = None
    """The LoRA adapters of the linear layers that are built with this config."""
    is_standalone: bool = False
    """Whether the module is trained without megatron-core's process groups and training loop."""
    standalone_group: dist.ProcessGroup | None = None
    """The caller's group that a standalone module is split over, in the place of the tensor-parallel group."""


@dataclass
class ExtendedTransformerConfig(TransformerConfig, ExtendedConfig):
    """The config of a training run. megatron-core's schedules and gradient buffers need a `TransformerConfig`."""


def extended(config: ModelParallelConfig) -> ExtendedConfig:
    """Return `config` if it has our options, or else a copy of it with their defaults."""
    if isinstance(config, ExtendedConfig):
        return config
    result = ExtendedConfig()
    for name in _field_names(config):
        setattr(result, name, getattr(config, name))
    return result


def changed(config: ModelParallelConfig, **settings: object) -> ModelParallelConfig:
    """Return a copy of `config` with other values in some fields, which may be megatron-core's or ours.

    Unlike `dataclasses.replace`, this does not run megatron-core's checks again.
    """
    if not _field_names(config).issuperset(settings):
        config = extended(config)
    if unknown := settings.keys() - _field_names(config):
        raise TypeError(f"the config has no field {', '.join(sorted(unknown))}")
    result = copy.copy(config)
    for name, value in settings.items():
        setattr(result, name, value)
    return result


def with_adapters(config: ModelParallelConfig, adapters: Adapters | None) -> ModelParallelConfig:
    """Return the config for a sublayer that has these adapters."""
    return changed(config, adapters=adapters) if adapters else config


def adapters_for(config: ModelParallelConfig, role: Role) -> Adapters | None:
    """Return the settings of the adapter that a linear layer in this role gets, if it gets one."""
    adapters = config.adapters if isinstance(config, ExtendedConfig) else None
    return adapters if adapters and role in adapters.roles else None


def inside_adapter(config: ModelParallelConfig) -> ModelParallelConfig:
    """Return the config for an adapter's own two layers, which are too thin to gain from fp8."""
    return changed(config, adapters=None, kernels=extended(config).kernels._replace(fp8=False))


def _field_names(config: ModelParallelConfig) -> set[str]:
    return {option.name for option in fields(config)}


def megatron_config(
    layout: ParallelConfig, model: ModelConfig, dtype: torch.dtype, kernel_options: KernelOptions
) -> ExtendedTransformerConfig:
    """Build the config that a run's layers, and megatron-core's schedules and gradient buffers, read."""
    config = ExtendedTransformerConfig(
        # megatron-core would refuse layers that do not divide evenly, and reads this for nothing else that we use.
        num_layers=layout.pipeline * layout.virtual_pipeline,
        hidden_size=model.hidden_size,
        num_attention_heads=model.num_attention_heads,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.sequence,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=virtual_pipeline_size(layout),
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
        kernels=kernel_options,
        shard=layout.shard,
    )
    # The constructor would check this against the settings of megatron-core's own MoE layer, which we do not use.
    config.expert_model_parallel_size = layout.expert
    return config


def virtual_pipeline_size(layout: ParallelConfig) -> int | None:
    """Return the virtual pipeline size as megatron-core spells it, with None for "not interleaved"."""
    return layout.virtual_pipeline if layout.virtual_pipeline > 1 else None
