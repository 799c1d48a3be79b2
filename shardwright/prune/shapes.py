"""Which smaller shapes a model can be pruned to. Nothing here imports torch."""

from collections.abc import Iterator
from typing import NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.ffn.kinds import DenseMlp, MixtureOfExperts
from shardwright.models.kinds import Gqa
from shardwright.models.mixers.linear_attention import DeltaNetKind, GatedDeltaNet, Kda
from shardwright.models.mixers.mla import Mla
from shardwright.models.spec import LayerSpec, model_spec

# This maps each key that pruning may lower to the property that has its value, also where the key is null.
_SIZES = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "query_groups",
    "num_moe_experts": "num_moe_experts",
    "moe_ffn_hidden_size": "expert_width",
}
SHAPE_KEYS = tuple(_SIZES)
_KNOWN_PARTS = (Gqa, Mla, GatedDeltaNet, Kda, DenseMlp, MixtureOfExperts)  # cut.py knows the tensors of these.


class Heads(NamedTuple):
    """The heads of a mixer, and the groups of them that share keys and values."""

    heads: int
    groups: int


def heads_of(layer: LayerSpec) -> Heads:
    """Count a layer's heads. In linear attention, a key head counts as one together with its value heads."""
    if isinstance(layer.mixer, DeltaNetKind):
        key_heads = layer.mixer.shape(layer.model).key_heads
        return Heads(key_heads, key_heads)
    return Heads(layer.model.num_attention_heads, layer.model.query_groups)


def shape_problems(original: ModelConfig, pruned: ModelConfig) -> Iterator[str]:
    """Yield the reasons why `pruned` cannot be cut out of `original`."""
    larger = [key for key, size in _SIZES.items() if getattr(pruned, size) > getattr(original, size)]
    # A key that is null follows another. If that one is too large, it alone is named.
    for key in [key for key in larger if getattr(pruned, key) is not None] or larger:
        size = getattr(pruned, _SIZES[key])
        setting = f"model.{key}={size}" if getattr(pruned, key) else f"model.{key}=null stands for {size}, which"
        yield f"{setting} is above the {getattr(original, _SIZES[key])} of init_from, and pruning only removes"
    if larger:
        return
    if pruned.mtp_num_layers:
        yield "recipe=prune cannot measure the layers of multi-token prediction; set model.mtp_num_layers=0"
    if original.transforms:
        yield f"recipe=prune cannot cut a model that recipe={original.transforms[-1].recipe} has transformed"
        return
    if original.has_experts and not pruned.has_experts:
        yield "recipe=prune keeps the MoE layers, so model.num_moe_experts must be at least 2"
    if original.has_attention_bias and pruned.num_attention_heads != original.num_attention_heads:
        yield f"a head's {original.position_embedding_type} bias goes by its number; keep model.num_attention_heads"
    has_final_norm = not model_spec(original).layers[-1].norms.after_residual_add
    is_scaled_and_tied = original.scale_embedding and original.share_embeddings_and_output_weights
    if is_scaled_and_tied and not has_final_norm and pruned.hidden_size != original.hidden_size:
        yield "a scaled and tied embedding can lose channels only in a model with a final norm; keep model.hidden_size"
    pairs = zip(model_spec(original).layers, model_spec(pruned).layers, strict=False)
    yield from dict.fromkeys(problem for old, new in pairs for problem in _layer_problems(old, new))


def _layer_problems(old: LayerSpec, new: LayerSpec) -> Iterator[str]:
    old_heads = heads_of(old)
    new_heads = heads_of(new)
    most_in_a_group = old_heads.heads // old_heads.groups
    if new_heads.heads > most_in_a_group * new_heads.groups:
        yield (
            f"a key-value head of init_from has {most_in_a_group} query heads, so with model.num_query_groups="
            f"{new_heads.groups}, model.num_attention_heads can be at most {most_in_a_group * new_heads.groups}"
        )
    mixer = old.mixer
    if isinstance(mixer, DeltaNetKind) and len({mixer.shape(layer.model).values_per_key for layer in (old, new)}) > 1:
        yield "linear attention's key heads follow model.num_attention_heads, and its value heads do not; keep that key"
    has_same_width = all(
        getattr(old.model, key) == getattr(new.model, key) for key in SHAPE_KEYS if key != "num_layers"
    )
    for part in (old.mixer, old.feed_forward):
        if type(part) not in _KNOWN_PARTS and not has_same_width:
            yield f"recipe=prune does not know the tensors of {type(part).__name__}, so it can only remove whole layers"
