"""What the layers of a forward pass share beside the residual stream, and how their other results leave the pass.

A `ForwardContext` is made once for a micro-batch. Each layer gets its own view of it, a `LayerContext`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.models.attention_mask import AttentionMask
from shardwright.models.rope import Rope
from shardwright.models.scope import KeyValueCache, LayerCache
from shardwright.models.statistics import ActivationStatistics, LayerActivations
from shardwright.parallel.randomness import FEED_FORWARD, DropoutSeeds, fork_seeds


class AuxiliaryOutputs(NamedTuple):
    """What one call of a layer produces beside its hidden states. Its parts add to both collections."""

    losses: list[Tensor]
    statistics: dict[str, Tensor]


class LayerContext(NamedTuple):
    """One layer's view of a forward pass. Unless stated otherwise, its tensors cover the whole sequence on every rank.

    It is a tuple so that the compiler can trace it, and it has no layer number so that like layers share a graph.
    """

    positions: Tensor
    """The `[seq]` positions of the tokens of this pass, which follow those in the cache."""
    auxiliary: AuxiliaryOutputs
    attention_mask: AttentionMask | None = None
    rope: Rope | None = None
    documents: Tensor | None = None
    """The `[cached + seq, batch]` document numbers of the tokens, if documents must not see each other."""
    padding_mask: Tensor | None = None
    """A `[cached + seq, batch]` mask that is true at real tokens, if there is padding."""
    routed_tokens: Tensor | None = None
    """A mask over this rank's `[seq, batch]` of the tokens that an MoE layer routes, if it is not to route all."""
    cache: LayerCache | None = None
    dropout_seeds: DropoutSeeds = None
    activations: LayerActivations | None = None

    def document_starts(self) -> Tensor:
        """Return a mask that is true where a token must not depend on the one before it.

        That is so at the first token of the sequence, at that of a document, and after padding. The mask is
        `[seq, batch]`, or `[seq, 1]` if all samples are alike.
        """
        new_tokens = slice(-len(self.positions), None)
        starts = (self.positions == 0)[:, None]
        if self.documents is not None:
            starts = starts | (self.documents != self.documents.roll(1, 0))[new_tokens]
        if self.padding_mask is not None:
            starts = starts | self.padding_mask.roll(1, 0).logical_not()[new_tokens]
        return starts

    def feed_forward_seeds(self) -> DropoutSeeds:
        return fork_seeds(self.dropout_seeds, FEED_FORWARD)


@dataclass(frozen=True)
class ForwardContext:
    """The inputs that all layers of one forward pass share. `LayerContext` describes the fields that both have."""

    positions: Tensor
    attention_masks: Mapping[int, AttentionMask]
    """The mask of each kind of layer, under the number of the first layer of that kind. So is `ropes`."""
    ropes: Mapping[int, Rope | None]
    documents: Tensor | None = None
    padding_mask: Tensor | None = None
    routed_tokens: Tensor | None = None
    cache: KeyValueCache | None = None
    dropout_seeds: DropoutSeeds = None
    activations: ActivationStatistics | None = None
    loss_weight: Tensor | float = 1.0
    """The factor on the gradient of the layers' auxiliary losses."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """What the pass has to add to the step's statistics. A layer's are named `NAME/LAYER`."""

    def for_layer(self, block: nn.Module, number: int, kind: int) -> LayerContext:
        """Make the view for one call of a layer. A recomputation gets a new one, so that nothing counts twice."""
        return LayerContext(
            self.positions,
            AuxiliaryOutputs([], {}),
            self.attention_masks.get(kind),
            self.ropes.get(kind),
            self.documents,
            self.padding_mask,
            self.routed_tokens,
            cache=None if self.cache is None else self.cache.of(block),
            dropout_seeds=fork_seeds(self.dropout_seeds, number),
            activations=None if self.activations is None else self.activations.of_layer(number),
        )

    def collect(self, x: Tensor, outputs_by_layer: Mapping[int, AuxiliaryOutputs]) -> Tensor:
        """Keep the layers' statistics, and return `x` with their auxiliary losses attached to its backward pass."""
        losses = []
        for number, outputs in outputs_by_layer.items():
            losses += outputs.losses
            self.statistics.update({f"{name}/{number}": value for name, value in outputs.statistics.items()})
        return AttachLoss.apply(x, self.loss_weight * sum(losses)) if losses else x


class AttachLoss(torch.autograd.Function):
    """Return `x`, and start the backward pass of `loss` with that of `x`.

    A pipeline stage that does not compute the main loss can have an auxiliary one in this way.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
