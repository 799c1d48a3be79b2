"""The summary that a run prints before its first step."""

from collections.abc import Iterator

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.conf.stages import describe_stage, stage_ends
from shardwright.data.dataset import Source
from shardwright.data.tokenizer import Tokenizer
from shardwright.models.kinds import AttentionKind
from shardwright.models.spec import LayerSpec, model_spec
from shardwright.models.stages import stage_layers
from shardwright.progress import quantity
from shardwright.registry import ARCHITECTURES
from shardwright.training.kernels_in_use import describe_kernels
from shardwright.training.start import Start

MAX_LISTED_SOURCES = 10
_MAX_LISTED_CHANGES = 20


def summary(start: Start, parameters: int, device: torch.device, device_name: str) -> Iterator[str]:
    """Yield the lines that describe a stage: its model, layout, length, data, and where it starts from."""
    config = start.config
    train = config.train
    counters = start.counters
    last_step = stage_ends(config)[start.stage]
    samples_at_end = train.samples_of(last_step, after=(counters.step, counters.samples)).stop

    yield f"Run     {start.folder}"
    yield from _model_lines(config.model, parameters, start.dataset.tokenizer)
    for companion in config.companions or ():
        shape = f"{companion.model.num_layers} layers × {companion.model.hidden_size}"
        yield f"Frozen  {companion.name}, {shape}, from {companion.path}"
    if config.base:
        yield f"LoRA    trains and saves only its adapters, for the base in {config.base.path}"
    compiled = ", compiled" if train.compile else ""
    yield f"Layout  {describe_layout(config.parallel, device_name)}; {train.precision}{compiled}"
    if config.parallel.pipeline > 1:
        yield f"Stages  of {', '.join(str(len(layers)) for layers in stage_layers(config))} layers"
    yield f"Kernels {describe_kernels(config, device)}"
    yield from _length_lines(start, last_step, samples_at_end)
    yield from _data_lines(start, samples_at_end)
    yield from ARCHITECTURES.of(config.model).describe(config, start.dataset)
    yield f"Eval    {_describe_validation(start.dataset.readable_validation)}"
    if config.optim.warmup_steps > train.steps:
        yield f"Note    the run ends within its warm-up of {config.optim.warmup_steps:,} steps, below optim.lr"
    yield from _origin_lines(start)


def _model_lines(model: ModelConfig, parameters: int, tokenizer: Tokenizer) -> Iterator[str]:
    vocabulary = f"vocabulary {model.vocab_size:,}"
    if model.vocab_size != tokenizer.vocab_size:
        vocabulary += f" (the tokenizer uses {tokenizer.vocab_size:,})"
    yield (
        f"Model   {model.arch}, {quantity(parameters)} parameters: {model.num_layers} layers × "
        f"{model.hidden_size}, {model.num_attention_heads} heads, {vocabulary}"
    )
    spec = model_spec(model)
    if model.layer_pattern or (model.transforms and not spec.has_adapters):
        for first in spec.distinct_mixers():
            count = sum(layer.mixes_like(first) for layer in spec.layers)
            yield f"        {count} layer(s) like layer {first.number}: {_describe_mixer(first, first.model)}"
    else:
        yield f"        {_describe_mixer(spec.layers[0], model)}"
    if model.mtp_num_layers:
        yield f"        MTP with {model.mtp_num_layers} layer(s), whose loss counts {model.mtp_loss_scaling_factor:g} ×"
    if spec.moe_layers:
        shared = f" and {model.moe_shared_experts} shared" if model.moe_shared_experts else ""
        yield (
            f"Experts {model.moe_top_k} of {model.num_moe_experts}{shared} a token, by {model.router} routing, in "
            f"{len(spec.moe_layers)} layers"
        )


def _length_lines(start: Start, last_step: int, samples_at_end: int) -> Iterator[str]:
    """Describe the stage's steps, tokens and learning rate."""
    config = start.config
    train = config.train
    steps_before = start.steps_before
    if config.stages:
        name = describe_stage(config.stages[start.stage], start.stage).removeprefix("stage ")
        yield f"Stage   {name} of {len(config.stages)}: steps {steps_before + 1:,} to {last_step:,}"
    samples = train.samples_through(last_step) - train.samples_through(steps_before) if start.stage else samples_at_end
    ramp = f", from {train.ramp_batch_size} over {train.ramp_steps:,} steps" if train.ramp_steps else ""
    yield (
        f"Tokens  {quantity(samples * train.seq_length)}: {last_step - steps_before:,} steps of "
        f"{train.global_batch_size} × {train.seq_length}{ramp}, in micro-batches of {train.micro_batch_size}"
    )
    yield f"Rate    {start.schedule.describe(steps_before, last_step)}"


def _data_lines(start: Start, samples_at_end: int) -> Iterator[str]:
    """Describe the training sources, with the epochs that each will have had by the end of the stage."""
    sources = start.dataset.training
    total_weight = sum(source.weight for source in sources)
    cursors = start.blend.cursors_at(samples_at_end)
    for number, (source, cursor) in enumerate(zip(sources[:MAX_LISTED_SOURCES], cursors, strict=False)):
        label = "Data" if number == 0 else ""
        line = f"{label:8}{source.name}: {quantity(source.tokens)} tokens, {cursor.epochs:,.2f} epochs"
        share = source.weight / total_weight
        if share < 1:
            line += f", {share:.1%} of samples"
        yield line + _describe_added_tokens(source, start.dataset.tokenizer)
    unlisted = cursors[MAX_LISTED_SOURCES:]
    if unlisted:
        tokens = quantity(sum(cursor.tokens for cursor in unlisted))
        epochs = max(cursor.epochs for cursor in unlisted)
        yield f"        and {len(unlisted):,} more sources: {tokens} tokens, up to {epochs:,.2f} epochs"


def _origin_lines(start: Start) -> Iterator[str]:
    """Name the checkpoint that the run starts from, and the settings that have changed since."""
    if start.checkpoint:
        if start.takes_weights_only:
            yield f"Weights from {start.checkpoint.path}"
        elif start.is_resumed:
            yield f"Resuming from {start.checkpoint.path}"
        else:
            yield f"Forking from {start.checkpoint.path}"
    for change in start.changes[:_MAX_LISTED_CHANGES]:
        yield f"Changed: {change}"
    if len(start.changes) > _MAX_LISTED_CHANGES:
        yield f"Changed: and {len(start.changes) - _MAX_LISTED_CHANGES:,} more"


def _describe_validation(sources: list[Source]) -> str:
    if len(sources) > MAX_LISTED_SOURCES:
        text = f"{sum(source.tokens for source in sources):,} tokens of {len(sources):,} sources"
    else:
        text = ", ".join(f"{source.tokens:,} tokens of {source.name}" for source in sources)
    weighted = [source for source in sources if source.weight]
    if 0 < len(weighted) < len(sources):
        text += "; val_loss is that of the first stage's sources"
    return text or "none"


def _describe_mixer(layer: LayerSpec, model: ModelConfig) -> str:
    if not isinstance(layer.mixer, AttentionKind):
        return f"the mixer {layer.mixer_name}"
    return f"{_describe_attention(model)}; {_describe_positions(model)}"


def _describe_attention(model: ModelConfig) -> str:
    text = f"{model.attention} attention"
    if model.attention == "gqa":
        text += f" with {model.query_groups} key-value heads"
    if model.sliding_window:
        text += f", in a window of {model.sliding_window:,}"
        if model.global_layer_every:
            text += f" but for one layer in {model.global_layer_every}"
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


def _describe_added_tokens(source: Source, tokenizer: Tokenizer) -> str:
    """Name the tokens that are put around a source's documents when they are read, if there are any."""
    added = dict.fromkeys(token for before, after, _ in source.frames for token in (*before, *after))
    names = " and ".join(str(tokenizer.decoder().id_to_token(token)) for token in added)
    return f"; its documents get {names} as they are read" if names else ""


def describe_layout(layout: ParallelConfig, device: str) -> str:
    """Describe a layout in one line, as in `8 × H100: data 4, tensor 2 with sequence, pipeline 1`."""
    parts = [
        f"data {layout.data}" + (f" with expert {layout.expert}" if layout.expert > 1 else ""),
        f"tensor {layout.tensor}" + (" with sequence" if layout.sequence else ""),
        f"pipeline {layout.pipeline}"
        + (f" interleaved {layout.virtual_pipeline}" if layout.virtual_pipeline > 1 else ""),
    ]
    if layout.context > 1:
        parts.append(f"context {layout.context}")
    if layout.shard == "full":
        parts.append(f"fully sharded over {layout.shards()}")
    return f"{layout.world_size} × {device}: {', '.join(parts)}"
