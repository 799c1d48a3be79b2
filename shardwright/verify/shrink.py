"""Cutting a config down to what one machine can verify, with all its options, kinds of layer and of parallelism."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig, round_up
from shardwright.models.pattern import PatternEntry, one_period
from shardwright.models.spec import model_spec

MOST_RANKS = 16
_VOCABULARY = 1003  # No tensor size divides it.
_HEAD_KEYS = ("num_attention_heads", "num_query_groups", "kv_channels")


class Limits(NamedTuple):
    """How small a config must become."""

    ranks: int
    """Above this many ranks, each parallel size shrinks to 2."""
    parameters: int
    """Above this many parameters, the model shrinks."""
    longest_sequence: int
    """A sequence up to this length is kept."""
    sequence: int
    """A longer one gets this length."""
    is_for_kernels: bool
    """Whether the heads keep their size, and attention stays as sharp as in a wide model."""


FOR_LAYOUTS = Limits(MOST_RANKS, 20_000_000, 128, 64, is_for_kernels=False)
# Four of flex attention's tiles are the fewest in which a window leaves whole, partial and hidden ones.
FOR_CUDA = Limits(4, 0, 512, 512, is_for_kernels=True)


def shrink(config: Config, gpus: int = 0, limits: Limits = FOR_LAYOUTS) -> Config:
    """Shrink `config`, to as many ranks as there are `gpus` if all its kinds of parallelism fit in that."""
    layout = _shrink_layout(config.parallel, gpus)
    if layout.world_size > gpus:
        layout = _shrink_layout(config.parallel, limits.ranks)
    has_fewer_ranks = layout.world_size < config.parallel.world_size
    model = replace(config.model, vocab_size=config.model.vocab_size or _VOCABULARY)
    companions = config.companions or []
    parameters = sum(map(_rough_parameters, [model, *(companion.model for companion in companions)]))
    is_too_large = has_fewer_ranks or parameters > limits.parameters
    if is_too_large:
        layout = replace(layout, virtual_pipeline=min(layout.virtual_pipeline, 2))

    seq_length = config.train.seq_length
    unit = layout.tensor * layout.context
    if seq_length > limits.longest_sequence or seq_length % unit:
        if model_spec(model).retrieval_layers:
            unit = round_up(limits.sequence // 4, unit)
            model = replace(model, chunk_size=unit)
        seq_length = round_up(limits.sequence, unit)

    def shrunk(model: ModelConfig) -> ModelConfig:
        small = _shrink_model(model, layout) if is_too_large else model
        if is_too_large and limits.is_for_kernels:
            small = _with_real_heads(small, model)
        return _fit_to_sequence(small, seq_length, config.train.seq_length)

    # A companion has the run's tokens, so here it has the same made-up vocabulary.
    companions = [
        replace(companion, model=shrunk(replace(companion.model, vocab_size=model.vocab_size)))
        for companion in companions
    ]
    micro_batch_size = min(config.train.micro_batch_size or 2, 2)
    train = replace(
        config.train,
        seq_length=seq_length,
        micro_batch_size=micro_batch_size,
        # With two micro-batches for each pipeline rank, gradients accumulate.
        global_batch_size=micro_batch_size * (layout.data or 1) * layout.pipeline * 2,
        ramp_batch_size=None,
        ramp_steps=None,
    )
    return replace(
        config, model=shrunk(model), companions=companions or None, parallel=layout, train=train, stages=None
    )


def _shrink_layout(layout: ParallelConfig, most_ranks: int) -> ParallelConfig:
    if layout.data is None:
        # Take the fewest data ranks that make the sharding act: two replicas, or with HSDP two groups.
        replicas = 2 * (layout.shard_size or 1) if layout.shard == "full" else 1
        layout = replace(layout, data=math.lcm(layout.expert, replicas // math.gcd(replicas, layout.context)))
    if layout.world_size <= most_ranks:
        return layout
    sizes: dict[str, Any] = {
        key: min(getattr(layout, key), 2) for key in ("tensor", "pipeline", "context", "expert", "data")
    }
    small = replace(layout, **sizes)
    is_hsdp = layout.shards() < layout.replicas()
    data = layout.data or 1
    has_replicated_shards = data > layout.expert > 1 or (is_hsdp and data >= 4)
    if has_replicated_shards and 2 * small.world_size <= most_ranks:
        small = replace(small, data=4)
    return replace(small, shard_size=small.replicas() // 2 if is_hsdp else None)


def _rough_parameters(model: ModelConfig) -> int:
    widths = 4 * model.num_attention_heads * model.head_size + 3 * model.expert_width * model.num_moe_experts
    return model.hidden_size * (model.num_layers * widths + (model.vocab_size or 0))


def _fit_to_sequence(model: ModelConfig, length: int, real_length: int) -> ModelConfig:
    """Give the model enough learned positions, and shorten each window that hides keys only at the real length."""

    def fitted(window: int | None) -> int | None:
        return length // 2 if window and length <= window < real_length else window

    if model.position_embedding_type == "learned_absolute":
        model = replace(model, max_position_embeddings=max(model.max_position_embeddings or 0, length))
    pattern: list[str | PatternEntry] = [
        entry | {"sliding_window": fitted(entry["sliding_window"])} if "sliding_window" in entry else entry
        for entry in model.pattern_entries
    ]
    return replace(model, sliding_window=fitted(model.sliding_window), layer_pattern=pattern or None)


def _with_real_heads(small: ModelConfig, real: ModelConfig) -> ModelConfig:
    """Widen a shrunk model for a test of kernels. They go by the head size, and need two groups to mix them up.

    With the usual initial weights, a narrow model would attend to all keys alike. A wrong logit would then change the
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
    # A mixer with head sizes of its own, such as MLA, refuses `kv_channels`.
    layers = model_spec(sized).distinct_mixers()
    is_refused = all(any(layer.mixer.problems(layer.model, ParallelConfig())) for layer in layers)
    return sharp if is_refused else sized


def _shrink_model(model: ModelConfig, layout: ParallelConfig) -> ModelConfig:
    """Return the smallest model that has the same options and kinds of layer, and that `layout` can split."""
    pattern = [_without_heads(entry) for entry in model.pattern_entries]
    # A recipe's transform may name layers by their numbers, so its model keeps them all.
    depth: dict[str, Any] = {"layer_pattern": pattern or None} if model.transforms else _fewest_layers(model, layout)
    heads = 2 * layout.tensor * layout.context
    head_size = 16 if model.rotary_percentage == 1 else model.head_size
    is_grouped = model.query_groups < model.num_attention_heads
    experts = round_up(min(model.num_moe_experts, 8), layout.expert) if model.has_experts else 1
    expert_groups = 2 if model.moe_groups > 1 and experts % 2 == 0 else 1
    return replace(
        model,
        **depth,
        hidden_size=heads * head_size,
        num_attention_heads=heads,
        num_query_groups=layout.tensor if is_grouped else None,
        kv_channels=model.kv_channels and head_size,
        ffn_hidden_size=48 * layout.tensor,
        moe_ffn_hidden_size=model.moe_ffn_hidden_size and 24 * layout.tensor,
        num_moe_experts=experts,
        moe_top_k=min(model.moe_top_k, 4, experts // expert_groups),
        moe_groups=expert_groups,
        moe_top_groups=1,
        vocab_size=min(model.vocab_size or _VOCABULARY, _VOCABULARY),
        max_position_embeddings=None,
    )


def _fewest_layers(model: ModelConfig, layout: ParallelConfig) -> dict[str, Any]:
    """Return the keys that leave a layer of each kind, and one for each pipeline stage."""
    pattern = _one_of_each_kind(model)
    stages = layout.pipeline * layout.virtual_pipeline
    was_uneven = model.num_layers % stages > 0
    layers = round_up(max(stages, 2) + was_uneven, len(pattern) or 1)
    return {
        "num_layers": layers,
        "layer_pattern": pattern or None,
        "global_layer_every": model.global_layer_every and 2,
        "layer_type": "encoder",
        "dec_cross_attention": sorted({(layers - 1) // 2, layers - 1}) if model_spec(model).retrieval_layers else None,
        "moe_frequency": min(model.moe_frequency, 2),
        "moe_dense_layers": model.moe_dense_layers and 1,
    }


def _without_heads(entry: PatternEntry) -> PatternEntry:
    return {key: value for key, value in entry.items() if key not in _HEAD_KEYS}


def _one_of_each_kind(model: ModelConfig) -> list[str | PatternEntry]:
    """Return the pattern without repeats. Its layers all get the heads of the shrunk model."""
    entries: list[str | PatternEntry] = []
    for entry in one_period(model) if model.layer_pattern else ():
        small = _without_heads(entry)
        if small not in entries:
            entries.append(small)
    return entries
