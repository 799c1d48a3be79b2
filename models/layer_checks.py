"""The rules for the keys that may differ from layer to layer: those of the mixer and its positions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardwright.conf.advice import nearest_divisors, spell, without_effect
from shardwright.conf.model_schema import (
    LAYER_OPTIONS,
    OPTIONS_BY_SCALING,
    ROTARY_OPTIONS,
    SCALING_OPTIONS,
    ModelConfig,
)
from shardwright.conf.schema import ParallelConfig
from shardwright.models.kinds import AttentionKind
from shardwright.models.norm_kinds import LayerNorm
from shardwright.models.pattern import ignored_keys, neutral_values, with_entry
from shardwright.models.spec import LayerSpec, ModelSpec
from shardwright.registry import ATTENTIONS, NORMS, ClassRegistry

# A pattern's entries may all set these, since the model's own values are required or have rules of their own.
_KEYS_OF_THE_WHOLE_MODEL = ("attention", "options", "num_attention_heads", "position_embedding_type")


class _Findings(NamedTuple):
    """The problems of one kind of layer."""

    place: str
    keys: ModelConfig
    problems: list[str]


def layer_problems(spec: ModelSpec, layout: ParallelConfig) -> Iterator[str]:
    """Yield the problems of every kind of layer."""
    model = spec.model
    by_entry = []
    for number, entry in enumerate(model.pattern_entries or [{}]):
        keys = with_entry(model, entry)
        problems = list(ignored_key_problems(keys, ATTENTIONS))
        by_entry.append(_Findings(f"model.layer_pattern.{number}", keys, problems))
    yield from _merged(model, by_entry)
    if len(by_entry) > 1 or model.transforms:
        for layer in spec.distinct_mixers():
            yield from _unshared_key_problems(model, layer)
    yield from _overridden_key_problems(model)

    by_kind = []
    for layer in spec.distinct_mixers():
        problems = [*_layout_problems(layer, layout), *layer.mixer.problems(layer.model, layout)]
        problems += [*_shape_problems(layer), *_position_problems(layer)]
        by_kind.append(_Findings(f"layer {layer.number}", layer.model, problems))
    yield from _merged(model, by_kind)


def _merged(model: ModelConfig, findings: Sequence[_Findings]) -> Iterator[str]:
    """Yield each problem once, and say where it lies unless all kinds of layer have it.

    A key of the whole model need only act in some layer: a recurrent layer ignores the RoPE that its neighbours use.
    """

    def acts_in(kind: _Findings, key: str) -> bool:
        return getattr(kind.keys, key) == getattr(model, key) and key not in map(_key_without_effect, kind.problems)

    def has_other_positions(kind: _Findings) -> bool:
        return kind.keys.position_embedding_type != model.position_embedding_type

    reported = set()
    # A key is reported once. The reason is clearest in a layer that has the positions which the user has set.
    for place, keys, problems in sorted(findings, key=has_other_positions):
        for problem in problems:
            key = _key_without_effect(problem)
            is_the_models = key and getattr(keys, key) == getattr(model, key)
            if (is_the_models and any(acts_in(kind, key) for kind in findings)) or (key or problem) in reported:
                continue
            reported.add(key or problem)
            is_everywhere = all(problem in kind.problems for kind in findings)
            yield problem if is_everywhere or not model.layer_pattern else f"in {place}, {problem}"


def _key_without_effect(problem: str) -> str:
    """Return the key if the problem is that it has no effect, and otherwise an empty string."""
    match = re.match(r"model\.(\w+) has no effect", problem)
    return match[1] if match and hasattr(ModelConfig, match[1]) else ""


def keys_without_effect(model: ModelConfig, keys: Iterable[str], cause: str) -> Iterator[str]:
    """Refuse those of `keys` that are set, although the value of the key `cause` leaves them nothing to do."""
    for key in keys:
        yield from without_effect(model, f"model.{key}", f"model.{cause}={spell(getattr(model, cause))}")


def ignored_key_problems(model: ModelConfig, registry: ClassRegistry) -> Iterator[str]:
    """Refuse the keys that only other parts of `registry` than the chosen one obey."""
    cause = f"{registry.key}={registry.name_in(model)}"
    for key in ignored_keys(model, registry):
        yield f"model.{key} has no effect with {cause}; set model.{key}={spell(neutral_values(key)[0])}"


def _overridden_key_problems(model: ModelConfig) -> Iterator[str]:
    """Refuse the model's own value of a key for which every entry of the pattern has another."""
    for key in LAYER_OPTIONS if model.layer_pattern else ():
        is_overridden = all(
            entry.get(key, getattr(model, key)) != getattr(model, key) for entry in model.pattern_entries
        )
        if is_overridden and key not in _KEYS_OF_THE_WHOLE_MODEL:
            yield from without_effect(model, f"model.{key}", "a model.layer_pattern whose entries all set it")


def _unshared_key_problems(model: ModelConfig, layer: LayerSpec) -> Iterator[str]:
    """Refuse the keys that must act in every layer, and not only in some."""
    if model.reset_attention_mask and "reset_attention_mask" not in layer.mixer.keys:
        yield (
            f"the mixer {layer.mixer_name} does not keep documents apart, so they would see each other through its "
            "layers; set model.reset_attention_mask=false"
        )
    if "position_embedding_type" not in layer.mixer.keys and model.has_learned_attention_bias:
        yield (
            f"every layer must train the {model.position_embedding_type} position bias, and the mixer "
            f"{layer.mixer_name} has none; use model.position_embedding_type=rope"
        )


def _layout_problems(layer: LayerSpec, layout: ParallelConfig) -> Iterator[str]:
    """Refuse the kinds of parallelism that the layer's mixer has not declared."""
    in_use = {"tensor": layout.tensor > 1, "sequence": layout.sequence, "context": layout.context > 1}
    supported = layer.mixer.parallelisms
    others = ", ".join(f"parallel.{name}" for name in (*supported, "pipeline"))
    for name in in_use:
        if in_use[name] and name not in supported:
            yield (
                f"the mixer {layer.mixer_name} does not support parallel.{name}; set parallel.{name}="
                f"{spell(getattr(ParallelConfig, name))}, and use {others} or parallel.data"
            )


def _shape_problems(layer: LayerSpec) -> Iterator[str]:
    model = layer.model
    heads = model.num_attention_heads
    if model.kv_channels is None and model.hidden_size % heads:
        yield (
            f"model.num_attention_heads={heads} must divide model.hidden_size={model.hidden_size}, unless "
            f"model.kv_channels is set; {nearest_divisors(heads, model.hidden_size)}"
        )
    if not model.qk_layernorm:
        yield from keys_without_effect(model, ["qk_layernorm_across_heads"], "qk_layernorm")
    if not model.normalize_attention_scores:
        yield from keys_without_effect(model, ["query_pre_attn_scalar"], "normalize_attention_scores")
    if not issubclass(NORMS[model.normalization], LayerNorm):  # Only the built-in norms can be split over ranks.
        if model.transformer_block_type == "normformer":
            yield f"normformer has a norm that tensor ranks split, which cannot be {model.normalization}; use pre_ln"
        yield from keys_without_effect(model, ["qk_layernorm_across_heads"], "normalization")


def _position_problems(layer: LayerSpec) -> Iterator[str]:
    model = layer.model
    kind = model.position_embedding_type
    if kind != "learned_absolute":
        yield from keys_without_effect(model, ["max_position_embeddings"], "position_embedding_type")
    if kind != "rope":
        idle = [key for key in ROTARY_OPTIONS if (kind, key) != ("xpos", "rotary_base")]
        yield from keys_without_effect(model, idle, "position_embedding_type")
    elif model.rotary_scaling_factor is None:
        yield from keys_without_effect(model, SCALING_OPTIONS, "rotary_scaling_factor")
    else:
        in_use = ("rotary_scaling_type", *OPTIONS_BY_SCALING[model.rotary_scaling_type])
        yield from keys_without_effect(model, [key for key in SCALING_OPTIONS if key not in in_use], in_use[0])
        if model.rotary_low_freq_factor >= model.rotary_high_freq_factor:
            yield "model.rotary_low_freq_factor must be below model.rotary_high_freq_factor"
        if model.rotary_beta_slow > model.rotary_beta_fast:  # Kimi K2 has them equal.
            yield "model.rotary_beta_slow must be at most model.rotary_beta_fast"
    if kind in ("rope", "xpos", "sandwich") and isinstance(layer.mixer, AttentionKind):
        size = layer.mixer.rotary_size(model)
        if size % 2 or not size:
            fix = "model.kv_channels" if model.rotary_percentage == 1 else "model.rotary_percentage"
            yield f"{kind} positions need an even number of a head's features, not {size}; change {fix}"
