"""The experts' load over a step: counted in its forward passes, logged, and evened out by the routers' biases."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.models.language_model import LanguageModel
from shardwright.models.moe.router import Router
from shardwright.models.transformer import TransformerDecoder

IMBALANCE = "moe_imbalance"
_NEARLY_ALL = 0.995  # of a step's tokens


class Balance:
    """`sums` has a `Routing.tally` for each MoE layer of the whole model. A rank adds its share to it."""

    def __init__(self, model: ModelConfig, stages: Sequence[LanguageModel], device: torch.device) -> None:
        self._model, self._routers = model, dict[int, Router]()
        mtp = range(model.num_layers, model.num_layers + model.mtp_num_layers)  # whose layers are numbered on
        self._layers = [*model.moe_layers, *(mtp if model.num_layers - 1 in model.moe_layers else ())]
        self.sums = torch.zeros(len(self._layers), 3 + model.num_moe_experts, dtype=torch.float64, device=device)
        for depth, decoder in (each for stage in stages for each in enumerate(stage.decoders())):
            routers = {self._layers.index(number + depth): moe.router for number, moe in decoder.moe_layers().items()}
            self._routers |= routers
            if routers:  # on the decoder, which recomputation does not call again
                decoder.register_forward_hook(partial(self._count, min(routers)))

    def _count(self, first: int, decoder: TransformerDecoder, *_: Tensor) -> None:
        self.sums[first : first + len(decoder.tallies)] += torch.stack(decoder.tallies)

    def metrics(self, sums: Sequence[float]) -> dict[str, float]:
        """Per layer, from all ranks' `sums`, flattened."""
        metrics: dict[str, float] = {}
        width = self.sums.shape[1]
        for row, layer in enumerate(self._layers):
            aux_loss, z_loss, dropped, *choices = sums[row * width : (row + 1) * width]
            total = sum(choices) or 1
            tokens = total / self._model.moe_top_k
            metrics |= {
                f"{IMBALANCE}/{layer}": max(choices) * len(choices) / total,
                f"moe_dropped/{layer}": dropped / total,
                f"moe_aux_loss/{layer}": aux_loss / tokens,
                f"moe_z_loss/{layer}": z_loss / tokens,
            }
        return metrics

    def collapsed_layers(self, metrics: Mapping[str, float]) -> set[int]:
        """Return the layers whose busiest expert has got every token, though the router had a choice."""
        highest = self._model.num_moe_experts / self._model.moe_top_k
        loads = {layer: metrics[f"{IMBALANCE}/{layer}"] for layer in self._layers}
        return {layer for layer, load in loads.items() if highest > 1 and load >= _NEARLY_ALL * highest}

    def update_biases(self) -> None:
        for row, router in self._routers.items():
            router.rebalance(self.sums[row, 3:])
