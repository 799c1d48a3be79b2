"""Cutting the original's tensors down to what is kept. No data moves until rows are read."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from shardwright.convert.tensors import LazyTensor, concat_rows
from shardwright.models.kinds import Gqa
from shardwright.models.spec import LayerSpec, ModelSpec
from shardwright.prune.choice import Choice, Kept, LayerChoice
from shardwright.registry import ACTIVATIONS, NORMS

# These map a module or a tensor to the axes that its rows and its columns go by. Any other is kept whole. Where an
# axis has fewer parts than a tensor has rows or columns, each part has an equal block of them.
_Table = Mapping[str, tuple[str | None, str | None]]
_OUTSIDE_LAYERS: _Table = {
    "embedding.words": (None, "channels"),
    "embedding.positions": (None, "channels"),
    "decoder.final_norm": ("channels", None),
    "output": (None, "channels"),
}
_IN_A_LAYER: _Table = {
    "attention_norm": ("channels", None),
    "attention_output_norm": ("channels", None),
    "mlp_norm": ("channels", None),
    "mlp_output_norm": ("channels", None),
    # Attention
    "attention.qkv": ("qkv", "channels"),
    "attention.query_norm": ("normalised heads", None),
    "attention.key_norm": ("normalised groups", None),
    "attention.head_scale": ("heads", None),
    "attention.sinks": ("heads", None),
    "attention.proj": ("channels", "heads"),
    # MLA
    "attention.query": ("heads", "channels"),
    "attention.query_down": (None, "channels"),
    "attention.query_up": ("heads", None),
    "attention.kv_down": (None, "channels"),
    "attention.kv_up": ("heads", None),
    # Linear attention
    "attention.qkvz": ("heads", "channels"),
    "attention.beta_and_decay": ("heads", "channels"),
    "attention.beta": ("heads", "channels"),
    "attention.decay_down": (None, "channels"),
    "attention.decay_up": ("heads", None),
    "attention.gate_down": (None, "channels"),
    "attention.gate_up": ("heads", None),
    "attention.query_conv": ("heads", None),
    "attention.key_conv": ("heads", None),
    "attention.value_conv": ("heads", None),
    "attention.log_decay_rate": ("heads", None),
    "attention.decay_bias": ("heads", None),
    "attention.out_proj": ("channels", "heads"),
    # An MLP. The shared experts, and each routed expert, are cut like it.
    "mlp.fc1": ("branches", "channels"),
    "mlp.norm": ("neurons", None),
    "mlp.fc2": ("channels", "neurons"),
    # The rest of an MoE layer
    "mlp.router": ("experts", "channels"),
    "mlp.shared_gate": (None, "channels"),
}
_WORDS = "embedding.words.weight"
_FINAL_GAIN = "decoder.final_norm.weight"
_FINAL_BIAS = "decoder.final_norm.bias"
_Axes = Mapping[str | None, Kept | None]


def pruned_tensors(tensors: Mapping[str, LazyTensor], original: ModelSpec, choice: Choice) -> dict[str, LazyTensor]:
    """Return the tensors of the pruned model, whose layers are numbered anew."""
    places = {layer.number: place for place, layer in enumerate(choice.layers)}
    gain_offset = NORMS.of(original.model).gain_offset if choice.gain_factors else 0
    if original.model.scale_embedding and len(choice.channels.numbers) < choice.channels.total:
        tensors = _with_embedding_scale_kept(tensors, original, choice, gain_offset)
    pruned = {}
    for name, tensor in tensors.items():
        factor = choice.gain_factors.get(name.removesuffix(".weight"))
        if factor is not None:
            tensor = _with_scaled_gain(tensor, factor, gain_offset)
        in_layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)
        if not in_layer:
            pruned[name] = _cut(tensor, name, _OUTSIDE_LAYERS, {"channels": choice.channels})
        elif int(in_layer[1]) in places:
            place = places[int(in_layer[1])]
            kept = choice.layers[place]
            cut = _cut_in_layer(tensor, in_layer[2], original.layers[kept.number], kept, choice.channels)
            pruned[f"decoder.layers.{place}.{in_layer[2]}"] = cut
    return pruned


def _with_embedding_scale_kept(
    tensors: Mapping[str, LazyTensor], original: ModelSpec, choice: Choice, gain_offset: float
) -> Mapping[str, LazyTensor]:
    """Make up for the embedding's factor of √hidden_size, which shrinks. The logits of a tied table must not grow."""
    factor = math.sqrt(choice.channels.total / len(choice.channels.numbers))
    table = tensors[_WORDS]

    def read_rows(start: int, stop: int) -> Iterator[torch.Tensor]:
        return (block.float() * factor for block in table.rows(start, stop))

    changed = {_WORDS: LazyTensor.of_rows(table.shape, torch.float32, read_rows)}
    if original.model.share_embeddings_and_output_weights:
        changed[_FINAL_GAIN] = _with_scaled_gain(tensors[_FINAL_GAIN], 1 / factor, gain_offset)
        if _FINAL_BIAS in tensors:
            changed[_FINAL_BIAS] = _with_scaled_gain(tensors[_FINAL_BIAS], 1 / factor, offset=0)
    return {**tensors, **changed}


def _cut_in_layer(tensor: LazyTensor, name: str, layer: LayerSpec, kept: LayerChoice, channels: Kept) -> LazyTensor:
    if name.startswith("mlp.experts."):
        assert kept.experts is not None
        by_expert = tensor.row_chunks(kept.experts.total)
        dense_name = name.replace(".experts.", ".")
        return concat_rows(
            [
                _cut(by_expert[expert], dense_name, _IN_A_LAYER, _mlp_axes(layer, neurons, channels))
                for expert, neurons in zip(kept.experts.numbers, kept.expert_neurons, strict=True)
            ]
        )
    is_across_heads = layer.model.qk_layernorm_across_heads
    axes: _Axes = {
        **_mlp_axes(layer, kept.neurons, channels),
        "heads": kept.heads,
        "qkv": _qkv_axis(layer, kept) if isinstance(layer.mixer, Gqa) else kept.heads,
        "normalised heads": kept.heads if is_across_heads else None,
        "normalised groups": kept.groups if is_across_heads else None,
        "experts": kept.experts,
    }
    return _cut(tensor, name.replace(".shared.", "."), _IN_A_LAYER, axes)


def _mlp_axes(layer: LayerSpec, neurons: Kept | None, channels: Kept) -> _Axes:
    if neurons is None:
        return {"channels": channels}
    # The first matrix of a gated MLP has the neurons of one branch after those of the other.
    parts = ACTIVATIONS.of(layer.model).parts
    branches = np.concatenate([neurons.numbers + part * neurons.total for part in range(parts)])
    return {"channels": channels, "neurons": neurons, "branches": Kept(branches, parts * neurons.total)}


def _qkv_axis(layer: LayerSpec, kept: LayerChoice) -> Kept | None:
    """Return the blocks of a head's size that stay in a fused QKV weight. See `SelfAttention` for their order."""
    if kept.heads is None or kept.groups is None:
        return None
    is_head_kept = np.isin(np.arange(kept.heads.total), kept.heads.numbers).reshape(kept.groups.total, -1)
    is_group_kept = is_head_kept.any(1, keepdims=True)
    queries = is_head_kept.repeat(2 if layer.model.attention_output_gate else 1, axis=1)
    is_block_kept = np.concatenate([queries, is_group_kept, is_group_kept], axis=1)
    return Kept(np.flatnonzero(is_block_kept), is_block_kept.size)


def _cut(tensor: LazyTensor, name: str, table: _Table, axes: _Axes) -> LazyTensor:
    dimensions = table.get(name) or table.get(name.rpartition(".")[0])
    if dimensions is None:
        return tensor
    rows, *columns = (_indices(axes.get(axis), size) for axis, size in zip(dimensions, tensor.shape, strict=False))

    def read_rows(start: int, stop: int) -> Iterator[torch.Tensor]:
        wanted = rows[start:stop]
        first = int(wanted[0])
        for block in tensor.rows(first, int(wanted[-1]) + 1):
            in_block = wanted[(wanted >= first) & (wanted < first + len(block))]
            kept_rows = block[in_block - first]
            yield kept_rows[:, columns[0]] if columns else kept_rows
            first += len(block)

    return LazyTensor.of_rows((len(rows), *map(len, columns)), tensor.dtype, read_rows)


def _indices(kept: Kept | None, size: int) -> torch.Tensor:
    """Return the rows or columns that stay out of `size`, of which each part has an equal block."""
    every = torch.arange(size)
    return every if kept is None else every.view(kept.total, -1)[kept.numbers].flatten()


def _with_scaled_gain(weight: LazyTensor, factor: float, offset: float) -> LazyTensor:
    """Multiply the gain of a norm, which is its `weight` plus `offset`."""
    return LazyTensor(weight.shape, torch.float32, lambda: (weight.load().float() + offset) * factor - offset)
