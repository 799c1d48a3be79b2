"""The decoder factory."""

import math
from enum import Enum
from typing import Any

import torch

from shardwright.conf.model_schema import PRECISIONS, ModelConfig
from shardwright.conf.parse import parse
from shardwright.errors import UserError, refuse
from shardwright.models.checks import model_problems
from shardwright.models.init import Initializer, InitMethod
from shardwright.models.retro.decoder import RetroDecoder
from shardwright.models.spec import model_spec
from shardwright.models.transformer import TransformerDecoder
from shardwright.parallel.config import changed
from shardwright.parallel.groups import layout_of, pipeline_group, rank_in
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def stage_of(config: ModelParallelConfig, vp_stage: int = 0) -> tuple[int, int]:
    """Return the position of this rank's virtual stage `vp_stage` in the whole pipeline, and the number of stages."""
    ranks = config.pipeline_model_parallel_size
    stages_per_rank = config.virtual_pipeline_model_parallel_size or 1
    return vp_stage * ranks + rank_in(pipeline_group(config)), ranks * stages_per_rank


def layers_of(stage: int, stages: int, layers: int) -> range:
    """Return a stage's layers in an even split. The last stage also has the loss, so it gets none that is left over."""
    return range(math.ceil(layers * stage / stages), math.ceil(layers * (stage + 1) / stages))


def get_decoder_model(
    config: ModelParallelConfig,
    arch: str = "transformer",
    *,
    init_method: InitMethod | None = None,
    scaled_init_method: InitMethod | None = None,
    pre_process: bool = True,
    post_process: bool = True,
    vp_stage: int = 0,
    layers: range | None = None,
    **options: Any,
) -> TransformerDecoder:
    """Build this rank's pipeline stage of a decoder stack, without embedding or output layer.

    `config` is megatron-core's parallel config, and `options` are the fields of `ModelConfig`. Without
    `pre_process` the input comes from the previous stage; with `post_process` the final norm is applied.
    The stage has the `layers` of these numbers, or else an even share.
    The weights follow from `torch.initial_seed()` on any layout, or stay zero if
    `config.perform_initialization` is off. A wrong `arch` or option is a `ValueError`.
    """
    enum_names = {key: value.name for key, value in options.items() if isinstance(value, Enum)}  # NeMo passes enums.
    model = parse(ModelConfig, {"arch": arch, **options, **enum_names})
    if model.precision is not None:
        config = changed(config, params_dtype=DTYPES[PRECISIONS[model.precision]])
    _check_against_config(model, config)

    spec = model_spec(model)
    numbers = layers or layers_of(*stage_of(config, vp_stage), model.num_layers)
    decoder_class = RetroDecoder if spec.retrieval_layers else TransformerDecoder
    decoder = decoder_class(config, spec, [spec.layers[number] for number in numbers], pre_process, post_process)
    if config.perform_initialization:
        initializer = Initializer(model, torch.initial_seed(), init_method, scaled_init_method)
        initializer.fill(pieces_of(decoder, "decoder"))
    return decoder


def _check_against_config(model: ModelConfig, config: ModelParallelConfig) -> None:
    if model.sequence_parallel is not None and model.sequence_parallel != config.sequence_parallel:
        # megatron-core reads the config's setting, to size what stages exchange and to sum the norms' gradients.
        raise UserError(f"sequence_parallel={model.sequence_parallel} needs the same setting in `config`")
    problems = list(model_problems(model, layout_of(config)))
    if model.has_experts and config.expert_tensor_parallel_size != 1:
        problems.append("tensor ranks share out an MoE layer's tokens; set config.expert_tensor_parallel_size=1")
    refuse("this decoder cannot be built", problems)
