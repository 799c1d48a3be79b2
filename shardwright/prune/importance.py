"""Measuring how much each layer, head, neuron, expert and hidden channel of a model matters on some samples.

One process does this in fp32, a sample at a time, so the result does not depend on the run's layout. It has only one
layer on its device at a time, and keeps the samples' hidden states on the host.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.source import fill
from shardwright.convert.tensors import LazyTensor
from shardwright.data.batch import Batch
from shardwright.models.embedding import build_embedding
from shardwright.models.ffn.moe.experts import GroupedLinear
from shardwright.models.language_model import document_numbers
from shardwright.models.norms import Norm
from shardwright.models.spec import LayerSpec, model_spec
from shardwright.models.transformer import TransformerDecoder
from shardwright.parallel.layers import RowLinear
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of


class Importance(NamedTuple):
    """All scores are sums over the samples' tokens, in fp64. A part that changes nothing scores zero."""

    layers: list[float]
    """One less the cosine between a layer's input and its output, as in ShortGPT (arXiv:2403.03853)."""
    inputs: Mapping[str, np.ndarray]
    """For each projection into the residual stream, by name: the squared length of what each of its input features
    adds to the stream. Those are a head's features or an MLP's neurons. Routed experts have `[experts, neurons]`."""
    channels: np.ndarray
    """Each hidden channel's share of the squared inputs of the sublayers, and of those of their norms."""
    norm_shares: Mapping[str, np.ndarray]
    """For each norm over the hidden channels, by name: each channel's share of its squared input."""


@dataclass
class _Sample:
    hidden: Tensor
    """The residual stream before the next layer, as `[seq, 1, hidden]` on the host."""
    documents: Tensor | None
    is_real: Tensor
    """A `[seq, 1]` mask of the tokens that are not padding."""


class Calibration:
    """Call `measure` for each of the model's layers in turn, and then read `importance`."""

    def __init__(
        self,
        model: ModelConfig,
        tensors: Mapping[str, LazyTensor],
        samples: Iterable[Batch[np.ndarray]],
        end_id: int,
        device: torch.device,
    ) -> None:
        self._spec = model_spec(model)
        self._tensors = tensors
        self._device = device
        self._config = ModelParallelConfig(perform_initialization=False)
        self._samples = self._embedded(samples, end_id)
        self._layers: list[float] = []
        self._inputs: dict[str, np.ndarray] = {}
        self._channels = np.zeros(model.hidden_size)
        self._norm_shares: dict[str, np.ndarray] = {}

    @property
    def importance(self) -> Importance:
        return Importance(self._layers, self._inputs, self._channels, self._norm_shares)

    @torch.no_grad()
    def _embedded(self, samples: Iterable[Batch[np.ndarray]], end_id: int) -> list[_Sample]:
        with self._device:
            embedding = build_embedding(self._config, self._spec.model).eval()
        fill(pieces_of(embedding, "embedding"), self._tensors)
        embedded = []
        for sample in samples:
            batch = sample.map(lambda array: torch.as_tensor(array, device=self._device).long()[:, None])
            hidden = embedding(batch.tokens, documents=batch.documents)
            documents = batch.documents
            if documents is None and self._spec.model.reset_attention_mask:
                documents = document_numbers(batch.tokens, end_id)
            is_real = torch.ones_like(batch.tokens, dtype=torch.bool) if documents is None else documents >= 0
            embedded.append(_Sample(hidden.cpu(), documents, is_real))
        return embedded

    @torch.no_grad()
    def measure(self, layer: LayerSpec) -> None:
        """Load one layer, and pass all samples through it."""
        is_last = layer.number == len(self._spec.layers) - 1
        with self._device:
            decoder = TransformerDecoder(
                self._config, self._spec, [layer], pre_process=True, post_process=is_last
            ).eval()
        fill(pieces_of(decoder, "decoder"), self._tensors)
        recorder = _Recorder(decoder)
        influence = 0.0
        for sample in self._samples:
            x = sample.hidden.to(self._device)
            context = decoder.new_context((len(x), 1), x.device, documents=sample.documents, routed=sample.is_real)
            recorder.is_real = sample.is_real
            y, _ = decoder.run_layers(x, context, memory=None)
            decoder.stage_output(y, memory=None)  # On the last layer, this runs the final norm.
            influence += (1 - F.cosine_similarity(x.double(), y.double(), dim=2))[sample.is_real].sum().item()
            sample.hidden = y.cpu()

        self._layers.append(influence)
        self._inputs |= recorder.weighted_inputs()
        shares = recorder.channel_shares()
        self._channels += sum(shares.values())
        self._norm_shares |= {name: share for name, share in shares.items() if name in recorder.norms}


class _Recorder:
    """Sums the squared inputs of some modules of a one-layer decoder, over the tokens at which `is_real` is true."""

    def __init__(self, decoder: TransformerDecoder) -> None:
        self.is_real = torch.empty(0)
        self._sums: dict[str, Any] = defaultdict(float)
        (block,) = decoder.blocks()
        modules = dict(decoder.named_modules(prefix="decoder"))
        on_the_stream = [*block.children(), decoder.final_norm]
        self.norms = [name for name, module in modules.items() if module in on_the_stream and isinstance(module, Norm)]
        self._sublayers = [name for name, module in modules.items() if module in (block.attention, block.mlp)]
        self._projections: dict[str, Any] = {
            name: module
            for name, module in modules.items()
            if isinstance(module, RowLinear) or name.endswith("experts.fc2")
        }
        for name in (*self.norms, *self._sublayers):
            modules[name].register_forward_pre_hook(partial(self._add_shares, name))
        for name, projection in self._projections.items():
            add = self._add_squares_by_expert if isinstance(projection, GroupedLinear) else self._add_squares
            projection.register_forward_pre_hook(partial(add, name))

    def _add_shares(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Count every token alike, since a few, such as the first, are a thousand times as long as the others."""
        self._sums[name] += F.normalize(inputs[0][self.is_real], dim=1).square().sum(0, dtype=torch.float64)

    def _add_squares(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._sums[name] += inputs[0][self.is_real].square().sum(0, dtype=torch.float64)

    def _add_squares_by_expert(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """The rows are sorted by expert, and have been multiplied by the router's weights. Padding has no rows."""
        rows, rows_per_expert = inputs[:2]
        counts = rows_per_expert.tolist()
        by_expert = rows[: sum(counts)].square().split(counts)
        self._sums[name] += torch.stack([squares.sum(0, dtype=torch.float64) for squares in by_expert])

    def weighted_inputs(self) -> dict[str, np.ndarray]:
        """Multiply each projection's squared inputs by the squared lengths of the weight's columns for them."""
        scores = {}
        for name, projection in self._projections.items():
            squares = self._sums[name]
            matrices = projection.weight.view(*squares.shape[:-1], -1, squares.shape[-1])
            scores[name] = (squares * matrices.norm(dim=-2).square()).cpu().numpy()
        return scores

    def channel_shares(self) -> dict[str, np.ndarray]:
        return {name: self._sums[name].cpu().numpy() for name in (*self.norms, *self._sublayers)}
