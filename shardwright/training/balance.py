"""The load balance of MoE layers over a step: its metrics, and the update of the routers' expert biases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from shardwright.models.ffn.moe.dispatch import AllToAllDispatcher
from shardwright.models.ffn.moe.layer import MoE
from shardwright.models.ffn.moe.router import AUX_LOSS, DROPPED, TOKENS_PER_EXPERT, Z_LOSS
from shardwright.models.language_model import LanguageModel
from shardwright.models.spec import ModelSpec
from shardwright.models.statistics import StepStatistics

IMBALANCE = "moe_imbalance"
_OVERLOADED = 1.3  # The planner allows for this many times an even load on a rank.
_NEARLY_ALL = 0.995  # A router has collapsed if one expert gets this share of a step's tokens.


class Balance:
    """Reads the routers' statistics of all MoE layers, also those on other pipeline ranks."""

    def __init__(self, spec: ModelSpec, stages: Sequence[LanguageModel]) -> None:
        layers = spec.layers + spec.mtp_layers
        self._layers = {layer.logged_number: layer.model for layer in layers if layer.feed_forward.is_moe}
        blocks = [block for stage in stages for decoder in stage.decoders() for block in decoder.blocks()]
        self._local_layers = {
            block.spec.logged_number: module
            for block in blocks
            for module in block.mlp.modules()
            if isinstance(module, MoE)
        }

    def statistic_sizes(self) -> dict[str, int]:
        """Return the name and the size of each step statistic that the routers add to."""
        sizes: dict[str, int] = {}
        for number, model in self._layers.items():
            sizes |= {f"{name}/{number}": 1 for name in (AUX_LOSS, Z_LOSS, DROPPED)}
            sizes[f"{TOKENS_PER_EXPERT}/{number}"] = model.num_moe_experts
        return sizes

    def metrics(self, sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """Return each layer's metrics, from the step statistics of all ranks."""
        metrics = {}
        for number, model in self._layers.items():
            tokens_per_expert = sums[f"{TOKENS_PER_EXPERT}/{number}"]
            assignments = sum(tokens_per_expert) or 1
            tokens = assignments / model.moe_top_k
            metrics[f"{IMBALANCE}/{number}"] = max(tokens_per_expert) * len(tokens_per_expert) / assignments
            for name, count in ((DROPPED, assignments), (AUX_LOSS, tokens), (Z_LOSS, tokens)):
                metrics[f"{name}/{number}"] = sums[f"{name}/{number}"][0] / count
        return metrics

    def collapsed_layers(self, metrics: Mapping[str, float]) -> set[int]:
        """Return the layers whose busiest expert has got every token, although the router had a choice."""
        collapsed = set()
        for number, model in self._layers.items():
            highest_imbalance = model.num_moe_experts / model.moe_top_k
            if highest_imbalance > 1 and metrics[f"{IMBALANCE}/{number}"] >= _NEARLY_ALL * highest_imbalance:
                collapsed.add(number)
        return collapsed

    def update_biases(self, statistics: StepStatistics) -> None:
        """Update the expert biases of this rank's routers, from statistics that have been all-reduced."""
        for number, layer in self._local_layers.items():
            layer.router.rebalance(statistics[f"{TOKENS_PER_EXPERT}/{number}"])

    @contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Add to an out-of-memory error which layer has overloaded this rank's experts, wherever the error occurs."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            loads = {
                number: layer.dispatcher.latest_load
                for number, layer in self._local_layers.items()
                if isinstance(layer.dispatcher, AllToAllDispatcher)
            }
            number = max(loads, key=lambda number: loads[number].rows, default=None)
            if number is not None and loads[number].rows > _OVERLOADED * loads[number].even_rows:
                rows, even_rows = loads[number]
                error.add_note(
                    f"In MoE layer {number}, this rank's experts got {rows:,} rows in a micro-batch, which is "
                    f"{rows / max(even_rows, 1):.1f} times an even load. "
                    "Raise model.moe_aux_loss_coeff to even that out, or bound it with model.moe_capacity_factor."
                )
            raise
