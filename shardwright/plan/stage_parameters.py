"""The parameters that a rank holds of a pipeline stage, from building the real stage on the meta device.

A search tries thousands of stages. Their parameters' order, ties and FSDP buckets do not depend on the tensor or expert
size, so each kind of stage is built only once, unsplit. The sizes of a rank's parts come from the trace's model.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.models.language_model import LanguageModel
from shardwright.parallel.fsdp import group_into_buckets
from shardwright.parallel.layers import is_shared_by_stages
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Declaration, placement_of
from shardwright.plan.stages import kinds_of
from shardwright.plan.trace import Traces

_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")


class StageParameter(NamedTuple):
    """A rank's part of a parameter, before data-parallel sharding."""

    size: int
    is_expert: bool
    is_frozen: bool
    is_shared_by_stages: bool
    declared: Declaration
    is_fp8: bool


class FsdpBucket(NamedTuple):
    parameters: list[StageParameter]
    segments: tuple[int, ...]  # the numbers of the segments that read them


@dataclass(frozen=True)
class StageKind:
    """A stage as the key of a cache. Stages are equal if their parameters differ only in their layers' numbers."""

    model_text: str  # A config has lists, and cannot be hashed.
    layer_kinds: tuple[int, ...]
    frozen_in_layers: tuple[frozenset[str], ...]  # for each layer, by the names within it
    frozen: frozenset[str]  # in the whole model
    is_first: bool
    is_last: bool
    model: ModelConfig = field(compare=False)
    layers: range = field(compare=False)


class StageParameters:
    """Lists the parameters of any stage of a config's model, at the config's tensor and expert sizes."""

    def __init__(self, config: Config, traces: Traces) -> None:
        self._model = config.model.plainly_computed()
        self._model_text = repr(self._model)
        self._layer_kinds = kinds_of(self._model)
        self._frozen = frozenset(traces.frozen(config))
        self._frozen_by_layer: dict[int, set[str]] = defaultdict(set)
        for name in self._frozen:
            if match := _IN_LAYER.fullmatch(name):
                self._frozen_by_layer[int(match[1])].add(match[2])
        self._traced = {_without_mtp_layer(parameter.name): parameter for parameter in traces.parameters(config)}

    def kind_of(self, layers: range) -> StageKind:
        """Describe the stage that has these layers."""
        return StageKind(
            model_text=self._model_text,
            layer_kinds=tuple(self._layer_kinds[number] for number in layers),
            frozen_in_layers=tuple(frozenset(self._frozen_by_layer[number]) for number in layers),
            frozen=self._frozen,
            is_first=0 in layers,
            is_last=layers.stop == self._model.num_layers,
            model=self._model,
            layers=layers,
        )

    def in_order(self, stage: StageKind) -> list[StageParameter]:
        """Return the parameters in the order of `nn.Module.parameters`, which decides the padding between them."""
        return [self._split(parameter) for parameter in _build(stage).parameters]

    def fsdp_buckets(self, stage: StageKind) -> list[FsdpBucket]:
        return [
            FsdpBucket([self._split(parameter) for parameter in parameters], segments)
            for parameters, segments in _build(stage).fsdp_buckets
        ]

    def _split(self, parameter: "_UnsplitParameter") -> StageParameter:
        traced = self._traced[parameter.traced_name]
        return StageParameter(
            traced.size,
            traced.is_expert,
            parameter.is_frozen,
            parameter.is_shared_by_stages,
            traced.declared,
            traced.is_fp8,
        )


class _UnsplitParameter(NamedTuple):
    traced_name: str  # of the parameter like it in the trace's model, which has only one layer of each kind
    is_frozen: bool
    is_shared_by_stages: bool


class _BuiltStage(NamedTuple):
    parameters: list[_UnsplitParameter]
    fsdp_buckets: list[tuple[list[_UnsplitParameter], tuple[int, ...]]]  # each with the segments that read it


@cache
def _build(kind: StageKind) -> _BuiltStage:
    # Virtual stages on a single rank need no process group. There is one before this stage, or after it, as needed.
    before = 0 if kind.is_first else 1
    count = before + (1 if kind.is_last else 2)
    config = ModelParallelConfig(perform_initialization=False)
    config.virtual_pipeline_model_parallel_size = count
    with torch.device("meta"):
        stage = LanguageModel(config, kind.model, vp_stage=before, end_id=0, stages=[kind.layers] * count)

    described: dict[torch.Tensor, _UnsplitParameter] = {}
    for name, parameter in stage.named_parameters():
        name = placement_of(parameter).name or name
        parameter.requires_grad &= name not in kind.frozen
        if match := _IN_LAYER.fullmatch(name):
            name = f"decoder.layers.{kind.layer_kinds[kind.layers.index(int(match[1]))]}.{match[2]}"
        is_frozen = not parameter.requires_grad
        described[parameter] = _UnsplitParameter(_without_mtp_layer(name), is_frozen, is_shared_by_stages(parameter))
    buckets = [
        ([described[parameter] for parameter in bucket.parameters], bucket.segments)
        for bucket in group_into_buckets(stage)
    ]
    return _BuiltStage(list(described.values()), buckets)


def _without_mtp_layer(name: str) -> str:
    """Drop the number of the block in an MTP layer. It is that of the model's last layer, which the trace changes."""
    return re.sub(r"\.layers\.\d+", "", name) if name.startswith("mtp_layers.") else name
