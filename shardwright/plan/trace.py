"""The parameters and the activation memory of each part of a model, from running its real code on the meta device."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed._tools.fake_collectives  # This lets collectives take meta tensors.
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.data.batch import Batch
from shardwright.models.language_model import LanguageModel, PassOptions, tensor_shapes
from shardwright.models.loss import CHUNK_TOKENS
from shardwright.models.output import Prediction
from shardwright.models.pattern import one_period
from shardwright.models.spec import model_spec
from shardwright.optim.groups import frozen_names
from shardwright.parallel.adapters import is_adapter
from shardwright.parallel.cpu import run_megatron_on_cpu
from shardwright.parallel.fp8_weights import fp8_layers
from shardwright.parallel.gradients import give_buffer
from shardwright.parallel.layers import is_expert
from shardwright.parallel.mcore import parallel_state
from shardwright.parallel.placement import Declaration, declaration_of
from shardwright.parallel.world import make_groups
from shardwright.plan.lifetimes import Place, Recorder
from shardwright.plan.meta_kernels import FusedRmsNorm, meta_kernels
from shardwright.plan.operators import fake_default_group
from shardwright.plan.stages import Sizes, kinds_of, signatures_of
from shardwright.registry import RECIPES
from shardwright.training.building import megatron_config_for, requested_kernels
from shardwright.training.random_samples import random_batch

# The parts of a model are these three, and each kind of block under the number of its first layer.
EMBEDDING = "embedding"
MASKS = "masks"  # Every stage makes its own.
LOSS = "loss"


class Parameter(NamedTuple):
    """One rank's part of a parameter."""

    name: str
    size: int
    is_expert: bool
    is_fp8: bool  # A step keeps its cast to fp8, unless FSDP shards it.
    declared: Declaration


class Use(NamedTuple):
    """The bytes that one micro-batch uses in a part of the model."""

    saved: int
    """What is kept from the forward pass to the backward pass."""
    peak: int
    """The most in either pass, above what the parts before it have saved."""


class _Traced(NamedTuple):
    """Each part's memory. Pointwise recomputation is the compiler's work, so one trace gives both."""

    plain: dict[Hashable, Use]
    pointwise: dict[Hashable, Use]


class Traces:
    """The traces of one model on one kind of GPU. Layouts that give a rank the same blocks share a trace."""

    def __init__(self, gpu: tuple[int, int] | None, is_companion: bool = False) -> None:
        self._gpu = gpu
        self._is_companion = is_companion
        self._companions: dict[str, Traces] = {}
        self._uses: dict[str, _Traced] = {}
        self._parameters: dict[str, list[Parameter]] = {}
        self._frozen: set[str] | None = None

    def frozen(self, config: Config) -> set[str]:
        """Return the names of the parameters that are not trained. A trace saves what their gradients would need."""
        if self._frozen is None:
            self._frozen = set(tensor_shapes(config.model)) if self._is_companion else frozen_names(config)
        return self._frozen

    def of_companion(self, name: str) -> "Traces":
        """Return the traces of one of the recipe's frozen models."""
        return self._companions.setdefault(name, Traces(self._gpu, is_companion=True))

    def uses(self, config: Config) -> dict[Hashable, Use]:
        """Return each part's memory without full recomputation, which only changes what is kept of it."""
        # Once the loss has full chunks, memory grows linearly with the micro-batch, so two traces give any size.
        sizes = Sizes(config)
        unit = max(math.ceil(CHUNK_TOKENS * sizes.batch / sizes.table_tokens), 2)
        if sizes.batch <= 2 * unit:
            return self._traced(config, sizes.batch)
        one_unit = self._traced(config, unit)
        two_units = self._traced(config, 2 * unit)

        def extrapolated(at_one: int, at_two: int) -> int:
            return round(at_one + (at_two - at_one) * (sizes.batch / unit - 1))

        return {part: Use(*map(extrapolated, one_unit[part], two_units[part])) for part in one_unit}

    def _traced(self, config: Config, batch_size: int) -> dict[Hashable, Use]:
        small = _one_stage(replace(config, train=replace(config.train, micro_batch_size=batch_size)))
        key = repr((small.model, small.parallel, small.train.seq_length, batch_size))
        if key not in self._uses:
            with _fake_ranks(small.parallel):
                companions = {name: self._build(_one_stage(other)) for name, other in small.companion_configs().items()}
                self._uses[key] = _trace(self._build(small), companions, small)
        traced = self._uses[key]
        return traced.pointwise if config.model.activations_checkpoint_granularity == "pointwise" else traced.plain

    def parameters(self, config: Config) -> list[Parameter]:
        """Return a rank's parts of the parameters of a model that has one layer of each kind."""
        layout = ParallelConfig(tensor=config.parallel.tensor, expert=config.parallel.expert)
        key = repr(layout)
        if key not in self._parameters:
            small = _one_stage(replace(config, parallel=layout))
            with _fake_ranks(small.parallel):
                self._parameters[key] = _parameters_of(self._build(small))
        return self._parameters[key]

    def _build(self, config: Config) -> LanguageModel:
        # Apex, FlashAttention 4 and the compiler all need tensors with values.
        requested = requested_kernels(config.train)
        kernel_options = requested._replace(apex=False, flash4=False, compile=False, gpu=self._gpu)
        megatron = megatron_config_for(config, config.parallel, kernel_options)
        with torch.device("meta"):
            return LanguageModel(megatron, config.model, end_id=0)


@contextmanager
def _fake_ranks(layout: ParallelConfig) -> Iterator[None]:
    """Make this process rank 0 of `layout`, with process groups whose collectives send nothing."""
    run_megatron_on_cpu()
    with fake_default_group(layout.world_size):
        try:
            make_groups(layout)
            yield
        finally:
            parallel_state.destroy_model_parallel()


def _parameters_of(model: LanguageModel) -> list[Parameter]:
    in_fp8 = {layer.weight for layer in fp8_layers(model)}
    return [
        Parameter(name, parameter.numel(), is_expert(parameter), parameter in in_fp8, declaration_of(parameter))
        for name, parameter in model.named_parameters()
    ]


def _one_stage(config: Config) -> Config:
    """Cut a config down to one pipeline stage, the fewest layers and replicas, and at most selective recomputation."""
    granularity = config.model.activations_checkpoint_granularity
    model = replace(
        _with_fewest_layers(config.model),
        activations_checkpoint_granularity=granularity if granularity == "selective" else None,
        activations_checkpoint_method=None,
        activations_checkpoint_num_layers=None,
        persist_layer_norm=False,
    )
    layout = config.parallel
    layout = replace(layout, pipeline=1, virtual_pipeline=1, data=layout.expert, shard="optimizer", shard_size=None)
    return replace(config, model=model, parallel=layout)


def _with_fewest_layers(model: ModelConfig) -> ModelConfig:
    """Keep the first layers, up to where each kind has occurred."""
    if model.transforms:  # A transform may name layers by their numbers.
        return model
    kinds = kinds_of(model)
    count = 1 + max(kinds)
    if model.mtp_num_layers:  # Its layers are like the last one, so that must stay of the same kind.
        count = 1 + kinds.index(kinds[-1], max(kinds))
    entries = list(itertools.islice(itertools.cycle(one_period(model)), count))
    short = replace(
        model,
        num_layers=count,
        layer_pattern=[*entries] if model.layer_pattern else None,
        layer_type=ModelConfig.layer_type,
        dec_cross_attention=[number for number in model_spec(model).retrieval_layers if number < count] or None,
    )
    # A plugin may count its layers from the last one, and then only the whole model will do.
    return short if signatures_of(short) == signatures_of(model)[:count] else model


def _trace(model: LanguageModel, companions: dict[str, LanguageModel], config: Config) -> _Traced:
    """Run one micro-batch forward and backward, and return the memory of each part."""
    for name, parameter in model.named_parameters():
        if model.spec.has_adapters:
            parameter.requires_grad_(is_adapter(name))
        if parameter.requires_grad:
            give_buffer(parameter, torch.empty_like(parameter, dtype=torch.float32))
            parameter.register_post_accumulate_grad_hook(lambda trained: setattr(trained, "grad", None))
    samples = random_batch(config, np.zeros((1, config.train.micro_batch_size or 1), int))[0]
    batch = samples.map(lambda array: torch.from_numpy(array).to("meta"))
    recorder = Recorder(Place(EMBEDDING, False))
    _mark_parts(model, recorder, is_compiled=config.train.compile is not False)
    with meta_kernels():
        with Recorder(Place(EMBEDDING, False)):  # Its record is not used. It keeps new tensors on the meta device.
            predictions = {name: _prediction_of(companion, batch) for name, companion in companions.items()}
        options = PassOptions(
            result=RECIPES.of(config).loss,
            dropout_seeds=batch.tokens[0] if model.spec.has_dropout else None,
            companions=predictions,
        )
        with recorder:
            with FusedRmsNorm(recorder):
                loss = model(batch, options)
            backward_start = len(recorder.parts)
            loss.backward()
    return _Traced(
        plain=_uses_by_part(recorder, backward_start, recomputes_pointwise=False),
        pointwise=_uses_by_part(recorder, backward_start, recomputes_pointwise=True),
    )


def _prediction_of(companion: LanguageModel, batch: Batch[Tensor]) -> Prediction:
    hidden = companion.eval().requires_grad_(False).hidden(batch.tokens, documents=batch.documents)
    return companion.prediction(hidden, batch, PassOptions())


def _mark_parts(model: LanguageModel, recorder: Recorder, is_compiled: bool) -> None:
    """Add hooks that tell the recorder which part is running, and whether that is one compiled graph."""

    def enter(part: Hashable, is_graph: bool) -> Callable[..., None]:
        return lambda *_: setattr(recorder, "place", Place(part, is_graph and is_compiled))

    model.embedding.register_forward_hook(enter(MASKS, is_graph=False))
    layer_numbers: dict[nn.Module, int] = {block: block.spec.number for block in model.decoder.blocks()}
    for module in model.compiled_parts():
        module.register_forward_pre_hook(enter(layer_numbers.get(module, LOSS), is_graph=True))
        module.register_forward_hook(enter(LOSS, is_graph=False))


def _uses_by_part(recorder: Recorder, backward_start: int, recomputes_pointwise: bool) -> dict[Hashable, Use]:
    """Add up the recorded storages. Times count the recorded operators, and the backward pass has the later ones."""
    end_of_trace = len(recorder.parts)
    saved = dict.fromkeys(recorder.parts, 0)
    change_at = [0] * (end_of_trace + 1)
    for storage, made, freed in recorder.lifetimes(backward_start, recomputes_pointwise):
        change_at[made] += storage.size
        change_at[min(freed + 1, end_of_trace)] -= storage.size
        if made < backward_start <= freed:
            saved[storage.place.part] += storage.size
    saved_before = dict(zip(saved, itertools.accumulate(saved.values(), initial=0), strict=False))
    peaks = dict(saved)
    for part, live in zip(recorder.parts, itertools.accumulate(change_at), strict=False):
        peaks[part] = max(peaks[part], live - saved_before[part])
    return {part: Use(saved[part], peaks[part]) for part in saved}
