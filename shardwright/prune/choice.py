"""Choosing the parts that a pruned model keeps. They stay in their order, and a tie goes to the earlier one."""

from typing import NamedTuple

import numpy as np

from shardwright.models.spec import LayerSpec, ModelSpec
from shardwright.prune.importance import Importance
from shardwright.prune.shapes import heads_of


class Kept(NamedTuple):
    """The ascending numbers of the parts that are kept, out of `total`."""

    numbers: np.ndarray
    total: int


class LayerChoice(NamedTuple):
    """What is kept of one layer of the original. A part that the layer lacks is None."""

    number: int
    heads: Kept | None
    groups: Kept | None
    """The key-value heads."""
    neurons: Kept | None
    """Those of the dense MLP, or of the shared experts."""
    experts: Kept | None
    expert_neurons: list[Kept]
    """Those of each expert that is kept."""


class Choice(NamedTuple):
    """What is kept of the original model."""

    layers: list[LayerChoice]
    channels: Kept
    gain_factors: dict[str, float]
    """For each norm, by its name in the original: the factor on its gain that makes up for the lost channels."""


def choose(importance: Importance, original: ModelSpec, pruned: ModelSpec) -> Choice:
    """Keep the most important parts that fit the shape of `pruned`."""
    numbers = _best_layers(importance.layers, original, len(pruned.layers))
    layers = [
        _choose_in_layer(importance, original.layers[number], new)
        for number, new in zip(numbers, pruned.layers, strict=True)
    ]
    channels = _best(importance.channels, pruned.model.hidden_size)
    gain_factors = {}
    if len(channels.numbers) < channels.total:
        # A norm divides by the root mean square of the channels that are left, which is this many times the old one.
        for name, shares in importance.norm_shares.items():
            if shares.any():
                gain_factors[name] = np.sqrt(shares[channels.numbers].mean() / shares.mean()).item()
    return Choice(layers, channels, gain_factors)


def _best_layers(influences: list[float], original: ModelSpec, count: int) -> list[int]:
    """Return the `count` layers with the most influence in all, among those that keep the pattern of kinds."""

    def fits(layer: LayerSpec, place: int) -> bool:
        # The kind of a layer goes by its number, in the pruned model as in the original.
        usual = original.layers[place]
        return layer.mixes_like(usual) and layer.feed_forward == usual.feed_forward

    # For each number of places, this has the best sum of influences so far, and the layers that give it.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for layer, influence in zip(original.layers, influences, strict=True):
        for place, (total, numbers) in list(best.items()):
            is_better = place + 1 not in best or total + influence > best[place + 1][0]
            if place < count and fits(layer, place) and is_better:
                best[place + 1] = total + influence, [*numbers, layer.number]
    return best[count][1]


def _choose_in_layer(importance: Importance, old: LayerSpec, new: LayerSpec) -> LayerChoice:
    def scores_of(*projections: str) -> np.ndarray | None:
        names = (f"decoder.layers.{old.number}.{projection}" for projection in projections)
        return next((importance.inputs[name] for name in names if name in importance.inputs), None)

    heads = groups = neurons = experts = None
    expert_neurons = []
    model = new.model
    if heads_of(new) != heads_of(old):
        by_feature = scores_of("attention.proj", "attention.out_proj")
        assert by_feature is not None
        by_head = by_feature.reshape(heads_of(old).heads, -1).sum(1)
        heads, groups = _best_in_groups(by_head.reshape(heads_of(old).groups, -1), *heads_of(new))
    by_neuron = scores_of("mlp.fc2", "mlp.shared.fc2")
    if by_neuron is not None:
        width = model.moe_shared_experts * model.expert_width if new.feed_forward.is_moe else model.ffn_hidden_size
        neurons = _best(by_neuron, width)
    by_expert_and_neuron = scores_of("mlp.experts.fc2")
    if by_expert_and_neuron is not None:
        # With group-limited routing, all groups stay, and each keeps as many experts.
        by_expert = by_expert_and_neuron.sum(1).reshape(model.moe_groups, -1)
        experts, _ = _best_in_groups(by_expert, model.num_moe_experts, model.moe_groups)
        expert_neurons = [_best(by_expert_and_neuron[expert], model.expert_width) for expert in experts.numbers]
    return LayerChoice(old.number, heads, groups, neurons, experts, expert_neurons)


def _best(scores: np.ndarray, count: int) -> Kept:
    return Kept(np.sort(np.argsort(-scores, kind="stable")[:count]), len(scores))


def _best_in_groups(scores: np.ndarray, members: int, groups: int) -> tuple[Kept, Kept]:
    """From `[groups, members of a group]`, keep so many members in all, evenly in so many groups. Return both."""
    within_groups = np.stack([_best(group, members // groups).numbers for group in scores])
    kept_groups = _best(np.take_along_axis(scores, within_groups, 1).sum(1), groups)
    numbers = kept_groups.numbers[:, None] * scores.shape[1] + within_groups[kept_groups.numbers]
    return Kept(numbers.ravel(), scores.size), kept_groups
