"""The decoder factory."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.conf.checks import model_problems
from shardwright.conf.parse import parse
from shardwright.conf.schema import ModelConfig
from shardwright.errors import refuse
from shardwright.models.block import Block
from shardwright.models.init import Initializer, InitMethod
from shardwright.models.norms import build_norm
from shardwright.models.positions import rotation
from shardwright.parallel.layers import pipeline_rank
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of


class TransformerDecoder(nn.Module):
    """A run of layers. They are named by their global number, so a name means the same on any layout."""

    def __init__(
        self,
        config: ModelParallelConfig,
        model: ModelConfig,
        layers: range,
        pre_process: bool,
        post_process: bool,
    ) -> None:
        super().__init__()
        self.model, self.pre_process = model, pre_process
        self.sequence_parts = config.tensor_model_parallel_size if config.sequence_parallel else 1
        self.layers = nn.Sequential(OrderedDict((str(number), Block(config, model)) for number in layers))
        self.final_norm = build_norm(config, model) if post_process else nn.Identity()
        self.received: Tensor | None = None

    def set_input_tensor(self, hidden: Tensor | None) -> None:
        """Hand over the previous stage's output, which is the input unless `pre_process` is set."""
        self.received = hidden

    def forward(self, hidden: Tensor | None = None) -> Tensor:
        """`[seq, batch, hidden]` to the same. With sequence parallelism, seq is this rank's slice."""
        x = hidden if self.pre_process else self.received
        if x is None:
            raise ValueError("no input: pass hidden states, or without pre_process call set_input_tensor")
        model, angles = self.model, None
        if model.position_embedding_type == "rope":
            angles = rotation(len(x) * self.sequence_parts, model.head_size, model.rotary_base, x.device)
        for block in self.layers:
            x = block(x, angles)
        return self.final_norm(x)


def stage_of(config: ModelParallelConfig, vp_stage: int = 0) -> tuple[int, int]:
    """The position of this rank's `vp_stage`-th stage in the whole pipeline, and the pipeline's length."""
    size = config.pipeline_model_parallel_size
    return vp_stage * size + pipeline_rank(config), size * (config.virtual_pipeline_model_parallel_size or 1)


def layers_of(stage: int, stages: int, layers: int) -> range:
    """An even split. The last stage also computes the loss, so it never gets a layer that is left over."""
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
    **options: Any,
) -> TransformerDecoder:
    """Build this rank's pipeline stage of a decoder stack, without embedding or output layer.

    `config` is megatron-core's parallel config, and `options` are the fields of `ModelConfig`. Without
    `pre_process` the input comes from the previous stage; with `post_process` the final norm is applied.
    The weights follow from `torch.initial_seed()` on any layout, or stay zero if
    `config.perform_initialization` is off. A wrong `arch` or option is a `ValueError`.
    """
    model = parse(ModelConfig, {"arch": arch, **options})
    sizes = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    problems = model_problems(model, *sizes, config.virtual_pipeline_model_parallel_size or 1)
    refuse("this decoder cannot be built", list(problems))
    layers = layers_of(*stage_of(config, vp_stage), model.num_layers)
    decoder = TransformerDecoder(config, model, layers, pre_process, post_process)
    if config.perform_initialization:
        initializer = Initializer(model, torch.initial_seed(), init_method, scaled_init_method)
        initializer.fill(pieces_of(decoder, "decoder"))
    return decoder
