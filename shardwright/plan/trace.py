"""The parameters and the memory of each part of the model, from running its real code on tensors without values."""

import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # which lets collectives take such tensors
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxOutput
from torch.overrides import TorchFunctionMode

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.kernels import flex
from shardwright.models.language_model import LanguageModel
from shardwright.models.loss import CHUNK_TOKENS
from shardwright.optim.groups import frozen_names
from shardwright.parallel.config import megatron_config
from shardwright.parallel.cpu import run_megatron_on_cpu
from shardwright.parallel.gradients import give_buffer
from shardwright.parallel.layers import is_expert
from shardwright.parallel.mcore import parallel_state
from shardwright.parallel.placement import Declaration, declaration_of
from shardwright.parallel.world import make_groups
from shardwright.plan.lifetimes import Place, Recorder
from shardwright.plan.operators import evenly_loaded_experts
from shardwright.plan.stages import Sizes, kinds_of, structures_of
from shardwright.registry import RECIPES
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import dtype_of, has_dropout, requested_kernels

# The parts are these, and each kind of block under the number of its first layer. Every stage has `MASKS`.
EMBEDDING, MASKS, LOSS = "embedding", "masks", "loss"


class Parameter(NamedTuple):
    name: str  # within its module
    size: int
    is_expert: bool
    declared: Declaration


class Use(NamedTuple):
    """The bytes of one micro-batch in a part."""

    saved: int  # from its forward to its backward pass
    peak: int  # in either pass, above what the parts before it have saved


class Traces:
    """Of a model on a kind of GPU. Layouts that give a rank the same blocks share a trace."""

    def __init__(self, gpu: tuple[int, int] | None) -> None:
        self._gpu = gpu
        self._uses, self._parameters = dict[str, dict[Hashable, Use]](), dict[str, dict[str, list[Parameter]]]()
        self._frozen: set[str] | None = None

    def frozen(self, config: Config) -> set[str]:
        """The names of the parameters that are not trained. A trace saves what their gradients would need too."""
        if self._frozen is None:
            self._frozen = frozen_names(config)
        return self._frozen

    def uses(self, config: Config) -> dict[Hashable, Use]:
        """Without full recomputation, which only changes which of them are kept."""
        # Once the loss has full chunks all grows evenly, and tracing more of them would only take time.
        sizes = Sizes(config)
        step = max(math.ceil(CHUNK_TOKENS * sizes.batch / sizes.table_tokens), 2)
        if sizes.batch <= 2 * step:
            return self._traced(config, sizes.batch)
        one, two, steps = self._traced(config, step), self._traced(config, 2 * step), sizes.batch / step - 1
        return {
            part: Use(*(round(a + (b - a) * steps) for a, b in zip(one[part], two[part], strict=True))) for part in one
        }

    def _traced(self, config: Config, batch: int) -> dict[Hashable, Use]:
        small = _one_stage(replace(config, train=replace(config.train, micro_batch_size=batch)))
        key = repr((small.model, small.parallel, small.train.seq_length, batch))
        if key not in self._uses:
            with self._built(small) as model:
                self._uses[key] = _trace(model, small)
        return self._uses[key]

    def parameters(self, config: Config) -> dict[str, list[Parameter]]:
        """A rank's own of each module, by its name in `LanguageModel`."""
        layout = ParallelConfig(tensor=config.parallel.tensor, expert=config.parallel.expert)
        if (key := repr(layout)) not in self._parameters:
            with self._built(_one_stage(replace(config, parallel=layout))) as model:
                self._parameters[key] = {
                    name: [_described(*each) for each in module.named_parameters()]
                    for name, module in model.named_modules()
                }
        return self._parameters[key]

    @contextmanager
    def _built(self, config: Config) -> Iterator[LanguageModel]:
        run_megatron_on_cpu()
        with patch.object(sys, "excepthook", sys.excepthook):  # which it would wrap anew each time
            dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=config.parallel.world_size)
        try:
            make_groups(config.parallel)
            kernel_options = requested_kernels(config.train)._replace(
                apex=False, compile=False, gpu=self._gpu
            )  # those need values
            megatron = megatron_config(config.parallel, config.model, dtype_of(config.train), kernel_options)
            with torch.device("meta"):
                model = LanguageModel(megatron, config.model, end_id=0, loss=RECIPES.of(config).loss)
            yield model
        finally:
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()


def _described(name: str, parameter: Tensor) -> Parameter:
    return Parameter(name, parameter.numel(), is_expert(parameter), declaration_of(parameter))


def _one_stage(config: Config) -> Config:
    """With no more layers than it takes to have each kind."""
    model, layout = config.model, config.parallel
    kinds = kinds_of(model)
    count = 1 + (kinds.index(kinds[-1], max(kinds)) if model.mtp_num_layers else max(kinds))  # MTP's are like the last
    is_selective = model.activations_checkpoint_granularity == "selective"
    retrieving = [number for number in model.retrieval_layers if number < count]
    short = replace(model, num_layers=count, layer_type=ModelConfig.layer_type, dec_cross_attention=retrieving or None)
    is_alike = structures_of(short) == structures_of(model)[:count]  # unless a plugin counts from the last layer
    model = replace(
        short if is_alike else model,
        activations_checkpoint_granularity="selective" if is_selective else None,
        activations_checkpoint_method=None,
        activations_checkpoint_num_layers=None,
        persist_layer_norm=False,
    )
    layout = replace(layout, pipeline=1, virtual_pipeline=1, data=layout.expert, shard="optimizer", shard_size=None)
    return replace(config, model=model, parallel=layout)


def _trace(model: LanguageModel, config: Config) -> dict[Hashable, Use]:
    recorder, train = Recorder(Place(EMBEDDING, False)), config.train
    _mark_parts(model, recorder, is_compiled=train.compile is not False)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        give_buffer(parameter, torch.empty_like(parameter, dtype=torch.float32))
        parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    batch = random_batch(config, np.zeros((1, train.micro_batch_size or 1), int))[0]
    batch = batch.map(lambda array: torch.from_numpy(array).to("meta"))
    with _without_a_device(), recorder:
        with _AsOnAGpu(recorder):
            loss = model(batch, keys=batch.tokens[0] if has_dropout(config.model) else None)
        turn = len(recorder.parts)
        loss.backward()

    times = len(recorder.parts)
    saved, changes = dict.fromkeys(recorder.parts, 0), [0] * (times + 1)
    for storage, end in recorder.stored():
        changes[storage.made] += storage.size
        changes[min(end + 1, times)] -= storage.size
        saved[storage.place.part] += storage.size * (storage.made < turn <= end)
    before = dict(zip(saved, itertools.accumulate(saved.values(), initial=0), strict=False))
    peaks = dict(saved)
    for part, live in zip(recorder.parts, itertools.accumulate(changes), strict=False):
        peaks[part] = max(peaks[part], live - before[part])
    return {part: Use(saved[part], peaks[part]) for part in saved}


@contextmanager
def _without_a_device() -> Iterator[None]:
    """The attention kernels that the table has chosen only allocate, and all values that the host reads are zero."""
    with (
        evenly_loaded_experts(),
        patch.object(flex, "_compiled", lambda: _flex),
        patch.object(F, "scaled_dot_product_attention", _sdpa),
        patch.object(Tensor, "tolist", lambda self: np.zeros(self.shape, int).tolist()),
    ):
        yield


def _mark_parts(model: LanguageModel, recorder: Recorder, is_compiled: bool) -> None:
    def move(part: Hashable, compiled: bool) -> Callable[..., None]:
        return lambda *_: setattr(recorder, "place", Place(part, compiled and is_compiled))

    model.decoder.register_forward_pre_hook(move(MASKS, False))
    parts: dict[nn.Module, Hashable] = {block: number for number, block in enumerate(model.decoder.layers)}
    for module in model.compiled_parts():
        module.register_forward_pre_hook(move(parts.get(module, LOSS), True))
        module.register_forward_hook(move(LOSS, False))


class _AsOnAGpu(TorchFunctionMode):
    """For the functions of PyTorch that have a fused kernel on a GPU, and none for tensors without values."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, place = kwargs or {}, self._recorder.place
        self._recorder.place = place._replace(is_compiled=place.is_compiled or function is F.rms_norm)
        try:
            return function(*args, **kwargs)
        finally:
            self._recorder.place = place


def _sdpa(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return _FusedAttention.apply(query, key, value, attn_mask)[0]


def _flex(query: Tensor, key: Tensor, value: Tensor, *_: Any, return_aux: object, **__: Any) -> Any:
    mixed, sums = _FusedAttention.apply(query, key, value, None)
    return mixed if return_aux is None else (mixed, AuxOutput(sums))


class _FusedAttention(torch.autograd.Function):
    """What flash, cuDNN and flex attention have in common: they keep their inputs, their result, and a sum a row."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        mixed, sums = _attention(query, key, value, bias)
        ctx.save_for_backward(query, key, value, bias, mixed, sums)
        ctx.set_materialize_grads(False)
        return mixed, sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = _attention_backward(grad, *ctx.saved_tensors)
        return *grads[:3], grads[4] if ctx.needs_input_grad[3] else None


@torch.library.custom_op("traced::attention", mutates_args=())
def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, heads, length, _ = query.shape
    mixed = query.new_empty(length, batch, heads, value.shape[3]).permute(1, 2, 0, 3)  # in the queries' order
    return mixed, query.new_empty(batch, heads, length, dtype=torch.float32)


@torch.library.custom_op("traced::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, mixed: Tensor, sums: Tensor
) -> list[Tensor]:
    """The gradients of the first three, a workspace in which the queries' is summed, and a learned bias's gradient."""
    scores = (*query.shape[:3], key.shape[2]) if bias is not None and bias.requires_grad else (0,)
    return [
        *map(torch.empty_like, (query, key, value)),
        torch.empty_like(query, dtype=torch.float32),
        query.new_empty(scores),
    ]


_attention.register_fake(_attention._init_fn)
_attention_backward.register_fake(_attention_backward._init_fn)
