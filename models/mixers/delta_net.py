"""Gated DeltaNet and Kimi Delta Attention (KDA): linear attention with the gated delta rule.

Tensor ranks split the heads. Context ranks trade their slice of the sequence for a share of those, as in attention.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.kernels.table import kernel_options_of, stand_in, target
from shardwright.models.context import LayerContext
from shardwright.models.mixers.delta_net_shape import DeltaNetShape
from shardwright.models.mixers.delta_rule import gated_delta_rule
from shardwright.models.mixers.short_convolution import history_after, short_convolution
from shardwright.models.norms import Norm
from shardwright.parallel.collectives import (
    all_gather,
    scatter_heads_gather_sequence,
    scatter_sequence_gather_heads,
    sum_gradients,
)
from shardwright.parallel.config import changed
from shardwright.parallel.groups import context_group, local_chunk, tensor_group
from shardwright.parallel.layers import ColumnLinear, ReplicatedLinear, RowLinear, replicated, split_rows
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices

_L2_EPSILON = 1e-6


class Projected(NamedTuple):
    """What a layer computes from each token alone. All are `[seq, batch, this tensor rank's heads, size]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    """The strength of a token's write to the state, with a size of 1."""
    decay_logit: Tensor
    """Its size is 1, or with a decay for each channel that of the keys."""
    output_gate: Tensor
    """It is before its activation, and may have the values of a key head together."""


class DeltaNet(nn.Module):
    """The steps from a token's projections to the output projection. A subclass computes those projections."""

    def __init__(
        self, config: ModelParallelConfig, model: ModelConfig, shape: DeltaNetShape, decays_per_head: int
    ) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.shape = shape
        self.kernel_options = kernel_options_of(config)
        self.tensor_group = tensor_group(config)
        self.context_group = context_group(config)

        def convolution(channels: int) -> nn.Parameter:
            init = partial(_first_taps, channels, shape.taps)
            return split_rows(config, channels, shape.taps, init=init, decay=False, matrices=None)

        self.query_conv = convolution(shape.key_width)
        self.key_conv = convolution(shape.key_width)
        self.value_conv = convolution(shape.value_width)
        decays = shape.value_heads * decays_per_head
        self.log_decay_rate = split_rows(config, shape.value_heads, init=partial(_first_log_rates, shape.value_heads))
        self.decay_bias = split_rows(config, decays, init=partial(_first_decay_biases, decays))
        norm_keys = replace(model, normalization="rmsnorm", persist_layer_norm=False)
        self.norm = Norm(config, norm_keys, shape.value_size, partial(replicated, partial_use=True))
        self.out_proj = RowLinear(config, shape.value_width, model.hidden_size, bias=False)

    def project(self, x: Tensor) -> Projected:
        raise NotImplementedError

    def activate_gate(self, output_gate: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        """Map `[seq, batch, hidden]` to the same shape. A cache keeps the convolutions' last inputs, and the state."""
        cache = context.cache
        *histories, state = cache.state if cache is not None and cache.state else (None,) * 4
        starts = context.document_starts()
        inputs, output_gate, new_histories = self._prepare(x, starts, histories, keeps_history=cache is not None)
        output, state = self._delta_rule(*inputs, starts, state)
        if cache is not None:
            cache.state = *new_histories, state
        output = self.norm(scatter_sequence_gather_heads(output, self.context_group))
        return self.out_proj((output * self.activate_gate(output_gate).reshape(output.shape)).flatten(2))

    def _prepare(
        self, x: Tensor, starts: Tensor, histories: Sequence[Tensor | None], keeps_history: bool
    ) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Return the five inputs of the delta rule, the output gate, and if asked the convolutions' new histories."""
        *projected, output_gate = self.project(x)
        *vectors, beta, decay_logit = (scatter_heads_gather_sequence(part, self.context_group) for part in projected)
        wide = torch.promote_types(x.dtype, torch.float32)

        convolved = []
        new_histories = []
        weights = self.query_conv, self.key_conv, self.value_conv
        for vector, weight, history in zip(vectors, weights, histories, strict=True):
            taps = local_chunk(weight, self.context_group).unflatten(0, vector.shape[2:])
            convolved.append(F.silu(short_convolution(vector, taps, starts, history).to(wide)))
            if keeps_history:
                new_histories.append(history_after(vector, self.shape.taps, starts, history))
        query, key, value = convolved
        query = _unit_length(query) * self.shape.key_size**-0.5
        key = _unit_length(key)

        rate = local_chunk(self.log_decay_rate, self.context_group).to(wide).exp()[:, None]
        bias = local_chunk(self.decay_bias, self.context_group).view(decay_logit.shape[2:])
        log_decay = -rate * F.softplus(decay_logit.to(wide) + bias)
        inputs = query.to(x.dtype), key.to(x.dtype), value.to(x.dtype), log_decay, beta[..., 0]
        return [_sample_by_sample(part) for part in inputs], output_gate, new_histories

    @torch.compiler.disable  # The definition is a loop over the chunks, and fla's kernels cannot be traced.
    def _delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, *rest: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        at = target(self.kernel_options, value.device, value.dtype)
        rule = stand_in(gated_delta_rule, "delta rule", at, self.model, log_decay.shape[3] > 1, key.shape[3])
        return rule(query, key, value, log_decay, *rest)

    def _own_heads(self, by_key_head: Tensor) -> Tensor:
        """From a replicated layer's `[seq, batch, key heads, ...]`, take this tensor rank's heads for all tokens."""
        if self.config.sequence_parallel:
            by_key_head = all_gather(by_key_head, self.tensor_group)
        else:
            by_key_head = sum_gradients(by_key_head, self.tensor_group)
        return local_chunk(by_key_head.movedim(2, 0), self.tensor_group).movedim(0, 2)


class GatedDeltaNet(DeltaNet):
    """It has one decay for each head, and a SiLU gate on its output. As in Qwen3-Next, rows go key head by key head.

    With negative eigenvalues, beta goes up to 2, so that a write can reflect the state as well as erase it.
    """

    def __init__(
        self, config: ModelParallelConfig, model: ModelConfig, shape: DeltaNetShape, has_negative_eigenvalues: bool
    ) -> None:
        super().__init__(config, model, shape, decays_per_head=1)
        self.largest_beta = 2.0 if has_negative_eigenvalues else 1.0
        value_rows = shape.values_per_key * shape.value_size
        self.parts = shape.key_size, shape.key_size, value_rows, value_rows
        rows = shape.key_heads * sum(self.parts)
        self.qkvz = ColumnLinear(config, model.hidden_size, rows, False, matrices=Matrices(self.parts, shape.key_heads))
        scalars = Matrices((shape.values_per_key,) * 2, shape.key_heads)
        self.beta_and_decay = ReplicatedLinear(config, model.hidden_size, 2 * shape.value_heads, matrices=scalars)

    def project(self, x: Tensor) -> Projected:
        query, key, value, gate = self.qkvz(x).unflatten(2, (-1, sum(self.parts))).split(self.parts, 3)
        scalars = self._own_heads(self.beta_and_decay(x).unflatten(2, (self.shape.key_heads, 2, -1)))
        beta, decay_logit = (part.flatten(2)[..., None] for part in scalars.unbind(3))
        by_value_head = (*value.shape[:2], -1, self.shape.value_size)
        return Projected(
            query,
            key,
            value.reshape(by_value_head),
            self.largest_beta * beta.sigmoid(),
            decay_logit,
            gate,
        )

    def activate_gate(self, output_gate: Tensor) -> Tensor:
        return F.silu(output_gate)


class KimiDeltaAttention(DeltaNet):
    """It has a decay for each channel of a key, and a sigmoid gate on its output. Both come through a low rank."""

    def __init__(self, config: ModelParallelConfig, model: ModelConfig, shape: DeltaNetShape) -> None:
        super().__init__(config, model, shape, decays_per_head=shape.key_size)
        hidden = model.hidden_size
        heads = shape.key_heads
        size = shape.key_size
        self.qkv = ColumnLinear(config, hidden, 3 * heads * size, bias=False, matrices=Matrices((size,) * 3, heads))
        self.beta = ReplicatedLinear(config, hidden, heads)
        # These matmuls are small, and the decay is sensitive to rounding.
        without_fp8 = changed(config, kernels=self.kernel_options._replace(fp8=False))
        self.decay_down = ReplicatedLinear(config, hidden, size)
        self.decay_up = ColumnLinear(without_fp8, size, heads * size, bias=False)
        self.gate_down = ReplicatedLinear(config, hidden, size)
        self.gate_up = ColumnLinear(without_fp8, size, heads * size, bias=False)

    def project(self, x: Tensor) -> Projected:
        by_head = -1, self.shape.key_size
        query, key, value = self.qkv(x).unflatten(2, (-1, 3, self.shape.key_size)).unbind(3)
        beta = self._own_heads(self.beta(x)[..., None]).sigmoid()
        decay_logit = self.decay_up(self.decay_down(x)).unflatten(2, by_head)
        gate = self.gate_up(self.gate_down(x)).unflatten(2, by_head)
        return Projected(query, key, value, beta, decay_logit, gate)

    def activate_gate(self, output_gate: Tensor) -> Tensor:
        return output_gate.sigmoid()


def _sample_by_sample(x: Tensor) -> Tensor:
    """Lay out `[seq, batch, ...]` in memory as the kernels need it. The compiler does that while it computes `x`."""
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()


# These initial values are Mamba-2's, which the papers of both layers adopt.


def _first_taps(channels: int, taps: int) -> Tensor:
    return torch.empty(channels, taps).uniform_(-(taps**-0.5), taps**-0.5)


def _first_log_rates(heads: int) -> Tensor:
    return torch.empty(heads).uniform_(1, 16).log()


def _first_decay_biases(count: int) -> Tensor:
    """Draw biases whose softplus is log-uniform between 0.001 and 0.1."""
    return torch.empty(count).uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
