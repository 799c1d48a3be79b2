"""What a run says before its first step."""

from collections.abc import Iterator

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.conf.stages import name_of, stage_ends
from shardwright.data.dataset import Source
from shardwright.data.tokenizer import Tokenizer
from shardwright.models.stages import stage_layers
from shardwright.progress import quantity
from shardwright.registry import ARCHITECTURES
from shardwright.training.kernels_in_use import describe_kernels
from shardwright.training.start import Start

MOST_SOURCES = 10  # that are listed one by one


def summary(start: Start, parameters: int, device: torch.device, device_name: str) -> Iterator[str]:
    config, dataset = start.config, start.dataset
    model, train = config.model, config.train
    yield f"Run     {start.folder}"

    vocabulary = f"vocabulary {model.vocab_size:,}"
    if model.vocab_size != dataset.tokenizer.vocab_size:
        vocabulary += f" (the tokenizer uses {dataset.tokenizer.vocab_size:,})"
    yield (
        f"Model   {model.arch}, {quantity(parameters)} parameters: {model.num_layers} layers × "
        f"{model.hidden_size}, {model.num_attention_heads} heads, {vocabulary}"
    )
    yield f"        {_describe_attention(model)}; {_describe_positions(model)}"
    if model.mtp_num_layers:
        yield f"        MTP with {model.mtp_num_layers} layer(s), whose loss counts {model.mtp_loss_scaling_factor:g} ×"
    if model.moe_layers:
        shared = f" and {model.moe_shared_experts} shared" if model.moe_shared_experts else ""
        yield (
            f"Experts {model.moe_top_k} of {model.num_moe_experts}{shared} a token, by {model.router} routing, in "
            f"{len(model.moe_layers)} layers"
        )

    compiled = ", compiled" if train.compile else ""
    yield f"Layout  {describe_layout(config.parallel, device_name)}; {train.precision}{compiled}"
    if config.parallel.pipeline > 1:
        yield f"Stages  of {', '.join(str(len(layers)) for layers in stage_layers(config))} layers"
    yield f"Kernels {describe_kernels(config, device)}"

    counters = start.counters
    first, last = start.steps_before, stage_ends(config)[start.stage]
    samples = train.samples_of(last, after=(counters.step, counters.samples)).stop
    if config.stages:
        name = name_of(config.stages[start.stage], start.stage).removeprefix("stage ")
        yield f"Stage   {name} of {len(config.stages)}: steps {first + 1:,} to {last:,}"
    in_stage = train.samples_through(last) - train.samples_through(first) if start.stage else samples
    ramp = f", from {train.ramp_batch_size} over {train.ramp_steps:,} steps" if train.ramp_steps else ""
    yield (
        f"Tokens  {quantity(in_stage * train.seq_length)}: {last - first:,} steps of {train.global_batch_size} × "
        f"{train.seq_length}{ramp}, in micro-batches of {train.micro_batch_size}"
    )
    yield f"Rate    {start.schedule.describe(first, last)}"
    total, ends = sum(source.weight for source in dataset.training), start.blend.cursors_at(samples)
    for number, (source, end) in enumerate(zip(dataset.training[:MOST_SOURCES], ends, strict=False)):
        share = source.weight / total
        yield (
            f"{'' if number else 'Data':8}{source.name}: {quantity(source.tokens)} tokens, {end.epochs:,.2f} epochs"
            + (f", {share:.1%} of samples" if share < 1 else "")
            + _describe_frames(source, dataset.tokenizer)
        )
    if rest := ends[MOST_SOURCES:]:
        tokens, epochs = quantity(sum(end.tokens for end in rest)), max(end.epochs for end in rest)
        yield f"        and {len(rest):,} more sources: {tokens} tokens, up to {epochs:,.2f} epochs"
    validated = dataset.readable_validation
    validation = ", ".join(f"{source.tokens:,} tokens of {source.name}" for source in validated)
    if len(validated) > MOST_SOURCES:
        validation = f"{sum(source.tokens for source in validated):,} tokens of {len(validated):,} sources"
    if len({bool(source.weight) for source in validated}) > 1:
        validation += "; val_loss is that of the first stage's sources"
    yield from ARCHITECTURES.of(model).describe(config, dataset)
    yield f"Eval    {validation or 'none'}"

    if config.optim.warmup_steps > train.steps:
        yield f"Note    the run ends within its warm-up of {config.optim.warmup_steps:,} steps, below optim.lr"
    if start.checkpoint:
        what = "Weights from" if start.takes_weights_only else "Resuming from" if start.is_resumed else "Forking from"
        yield f"{what} {start.checkpoint.path}"
    for change in start.changes[: 2 * MOST_SOURCES]:
        yield f"Changed: {change}"
    if more := len(start.changes[2 * MOST_SOURCES :]):
        yield f"Changed: and {more:,} more"


def _describe_attention(model: ModelConfig) -> str:
    text = f"{model.attention} attention"
    if model.attention == "gqa":
        text += f" with {model.query_groups} key-value heads"
    if model.sliding_window:
        text += f", in a window of {model.sliding_window:,}"
        text += f" but for one layer in {model.global_layer_every}" if model.global_layer_every else ""
    return text


def _describe_positions(model: ModelConfig) -> str:
    if model.position_embedding_type != "rope":
        return f"positions {model.position_embedding_type}"
    text = f"RoPE with base {model.rotary_base:,.10g}"
    if model.local_rotary_base:
        text += f" ({model.local_rotary_base:,.10g} in local layers)"
    if not model.rotary_scaling_factor:
        return f"{text} and no scaling"
    text += f" and {model.rotary_scaling_type} scaling × {model.rotary_scaling_factor:g}"
    if model.rotary_scaling_type != "linear":
        text += f" from {model.rotary_original_max_positions:,} positions"
    return text


def _describe_frames(source: Source, tokenizer: Tokenizer) -> str:
    added = dict.fromkeys(token for before, after, _ in source.frames for token in (*before, *after))
    names = " and ".join(str(tokenizer.decoder().id_to_token(token)) for token in added)
    return f"; its documents get {names} as they are read" if names else ""


def describe_layout(layout: ParallelConfig, device: str) -> str:
    data = f"data {layout.data}" + (f" with expert {layout.expert}" if layout.expert > 1 else "")
    tensor = f"tensor {layout.tensor}" + (" with sequence" if layout.sequence else "")
    virtual = f" interleaved {layout.virtual_pipeline}" if layout.virtual_pipeline > 1 else ""
    context = f", context {layout.context}" if layout.context > 1 else ""
    full = f", fully sharded over {layout.shards()}" * (layout.shard == "full")
    return f"{layout.world_size} × {device}: {data}, {tensor}, pipeline {layout.pipeline}{virtual}{context}{full}"
