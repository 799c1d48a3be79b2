"""A config cut down to what one machine can verify, with all its options and kinds of parallelism."""

import math
from dataclasses import replace
from typing import NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig, round_up
from shardwright.registry import ATTENTIONS

MOST_RANKS = 16
_VOCABULARY = 1003  # which no tensor size divides


class Limits(NamedTuple):
    ranks: int  # above which each parallel size shrinks to 2
    parameters: int  # above which the model shrinks
    longest_sequence: int  # that is kept
    sequence: int  # the length that a longer one gets
    is_for_kernels: bool  # the heads keep their size, and attention is as sharp as in a wide model


FOR_LAYOUTS = Limits(MOST_RANKS, 20_000_000, 128, 64, is_for_kernels=False)
# Four of flex attention's tiles are the fewest in which a window leaves whole, partial and hidden ones.
FOR_CUDA = Limits(4, 0, 512, 512, is_for_kernels=True)


def shrink(config: Config, gpus: int = 0, limits: Limits = FOR_LAYOUTS) -> Config:
    """To as many ranks as there are `gpus`, where all kinds of parallelism fit in that."""
    layout, model, train = _layout(config.parallel, gpus), config.model, config.train
    if layout.world_size > gpus:
        layout = _layout(config.parallel, limits.ranks)
    model = replace(model, vocab_size=model.vocab_size or _VOCABULARY)
    if layout.world_size < config.parallel.world_size or _rough_parameters(model) > limits.parameters:
        layout = replace(layout, virtual_pipeline=min(layout.virtual_pipeline, 2))
        model = _model(model, layout)
        if limits.is_for_kernels:
            model = _with_real_heads(model, config.model)
    seq_length, unit = train.seq_length, layout.tensor * layout.context
    if seq_length > limits.longest_sequence or seq_length % unit:
        if model.arch == "retro":
            model = replace(model, chunk_size=(unit := round_up(limits.sequence // 4, unit)))
        seq_length = round_up(limits.sequence, unit)
    if model.position_embedding_type == "learned_absolute":
        model = replace(model, max_position_embeddings=max(model.max_position_embeddings or 0, seq_length))
    if model.sliding_window and seq_length <= model.sliding_window < train.seq_length:
        model = replace(model, sliding_window=seq_length // 2)
    size = min(train.micro_batch_size or 2, 2)
    batch = size * (layout.data or 1) * layout.pipeline * 2  # so that gradients accumulate
    train = replace(train, seq_length=seq_length, micro_batch_size=size, global_batch_size=batch)
    train = replace(train, ramp_batch_size=None, ramp_steps=None)
    return replace(config, model=model, parallel=layout, train=train, stages=None)


def _layout(layout: ParallelConfig, most: int) -> ParallelConfig:
    if layout.data is None:  # as few as make the sharding act: two replicas, or with HSDP two groups
        replicas = 2 * (layout.shard_size or 1) if layout.shard == "full" else 1
        layout = replace(layout, data=math.lcm(layout.expert, replicas // math.gcd(replicas, layout.context)))
    if layout.world_size <= most:
        return layout
    sizes: dict = {key: min(getattr(layout, key), 2) for key in ("tensor", "pipeline", "context", "expert", "data")}
    small, is_hybrid = replace(layout, **sizes), layout.shards() < layout.replicas()
    data = layout.data or 1
    if (data > layout.expert > 1 or (is_hybrid and data >= 4)) and 2 * small.world_size <= most:
        small = replace(small, data=4)  # so that experts, or shards, have replicas
    return replace(small, shard_size=small.replicas() // 2 if is_hybrid else None)


def _rough_parameters(model: ModelConfig) -> int:
    widths = 4 * model.num_attention_heads * model.head_size + 3 * model.expert_width * model.num_moe_experts
    return model.hidden_size * (model.num_layers * widths + (model.vocab_size or 0))


def _with_real_heads(small: ModelConfig, real: ModelConfig) -> ModelConfig:
    """Kernels are chosen and tiled by the head size, and a GQA kernel needs two groups to mix them up.

    With the usual initial weights, a narrow model would attend to all keys alike. A wrong score would then change the
    gradients by less than rounding does.
    """
    copies = 2 if small.num_query_groups else 1
    sharp = replace(
        small,
        hidden_size=4 * small.hidden_size,
        ffn_hidden_size=4 * small.ffn_hidden_size,
        moe_ffn_hidden_size=small.moe_ffn_hidden_size and 4 * small.moe_ffn_hidden_size,
        num_attention_heads=copies * small.num_attention_heads,
        num_query_groups=small.num_query_groups and copies * small.num_query_groups,
        init_method_std=round((4 * small.hidden_size) ** -0.5, 3),
    )
    sized = replace(sharp, kv_channels=real.head_size)
    return sharp if any(ATTENTIONS.of(sized).problems(sized, ParallelConfig())) else sized  # MLA has sizes of its own


def _model(model: ModelConfig, layout: ParallelConfig) -> ModelConfig:
    is_grouped = model.query_groups < model.num_attention_heads
    heads = 2 * layout.tensor * layout.context
    head_size = 16 if model.rotary_percentage == 1 else model.head_size
    stages = layout.pipeline * layout.virtual_pipeline
    layers = max(stages, 2) + (model.num_layers % stages > 0)  # uneven, if it was
    dense, frequency = model.moe_dense_layers and 1, min(model.moe_frequency, 2)
    experts = round_up(min(model.num_moe_experts, 8), layout.expert)
    has_groups = model.moe_groups > 1 and experts % 2 == 0
    return replace(
        model,
        num_layers=layers,
        global_layer_every=model.global_layer_every and 2,
        layer_type="encoder",
        dec_cross_attention=sorted({(layers - 1) // 2, layers - 1}) if model.arch == "retro" else None,
        hidden_size=heads * head_size,
        num_attention_heads=heads,
        num_query_groups=layout.tensor if is_grouped else None,
        kv_channels=model.kv_channels and head_size,
        ffn_hidden_size=48 * layout.tensor,
        moe_ffn_hidden_size=model.moe_ffn_hidden_size and 24 * layout.tensor,
        num_moe_experts=experts,
        moe_top_k=min(model.moe_top_k, 4, experts // (1 + has_groups)),
        moe_groups=1 + has_groups,
        moe_top_groups=1,
        moe_frequency=frequency,
        moe_dense_layers=dense,
        vocab_size=min(model.vocab_size or _VOCABULARY, _VOCABULARY),
        max_position_embeddings=None,
    )
