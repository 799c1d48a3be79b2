"""Building a rank's pipeline stages as a run's config asks."""

from dataclasses import replace

import torch

from shardwright.conf.schema import Config, ParallelConfig, TrainConfig
from shardwright.kernels.table import KernelOptions
from shardwright.models.decoder import DTYPES
from shardwright.models.language_model import LanguageModel
from shardwright.models.stages import stage_layers
from shardwright.parallel.config import megatron_config
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.world import World


def dtype_of(train: TrainConfig) -> torch.dtype:
    """Return the dtype of the weights and activations. fp8 casts only the inputs of matmuls."""
    return DTYPES["bf16" if train.precision == "fp8" else train.precision or "fp32"]


def requested_kernels(train: TrainConfig) -> KernelOptions:
    return KernelOptions(
        apex=train.kernels == "apex",
        fp8=train.precision == "fp8",
        compile=bool(train.compile),
        flash4=train.kernels == "flash4",
        exact=train.deterministic,
    )


def megatron_config_for(config: Config, layout: ParallelConfig, kernel_options: KernelOptions) -> ModelParallelConfig:
    """Return megatron-core's config for `config.model`. To a dense companion, expert ranks are plain data ranks."""
    if not config.model.has_experts:
        layout = replace(layout, expert=1)
    return megatron_config(layout, config.model, dtype_of(config.train), kernel_options)


def build_stages(
    world: World, config: Config, end_id: int | None, model_class: type[LanguageModel] = LanguageModel
) -> list[LanguageModel]:
    """Build this rank's stages of `config.model` on its device. Their weights are zero."""
    megatron = megatron_config_for(config, world.layout, requested_kernels(config.train))
    layers = stage_layers(config)
    with world.device:
        return [
            model_class(megatron, config.model, vp_stage, end_id, layers, config.optim.z_loss)
            for vp_stage in range(world.layout.virtual_pipeline)
        ]
