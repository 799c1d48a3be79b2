"""A pipeline stage of the transformer decoder."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright.conf.model_schema import ModelConfig
from shardwright.errors import UserError
from shardwright.models.attention import CrossAttention
from shardwright.models.attention_mask import AttentionMask, cross_attention_mask, self_attention_mask
from shardwright.models.block import Block
from shardwright.models.embedding import Embedding
from shardwright.models.gauge import Gauge
from shardwright.models.moe.layer import MoE
from shardwright.models.moe.router import Routing
from shardwright.models.norms import build_norm
from shardwright.models.positions import Positions
from shardwright.models.scope import KeyValueCache
from shardwright.parallel.fsdp import until_sharded
from shardwright.parallel.groups import context_group, own_part, sequence_group, size_of
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.randomness import Keys, forked


class TransformerDecoder(nn.Module):
    """A run of layers. They are named by their global number, so a name means the same on any layout."""

    needs_documents = False  # also without `reset_attention_mask`

    def __init__(
        self, config: ModelParallelConfig, model: ModelConfig, layers: range, pre_process: bool, post_process: bool
    ) -> None:
        super().__init__()
        self.config, self.model, self.pre_process, self.post_process = config, model, pre_process, post_process
        self.sequence_parts = size_of(sequence_group(config)) * size_of(context_group(config))
        self.positions = Positions(config, model)
        self._kinds = [model.for_layers("local"), *[model.for_layers("global")] * any(map(model.is_global, layers))]
        self.layers = nn.Sequential(OrderedDict((str(n), until_sharded(config, self.build_block(n))) for n in layers))
        has_final_norm = post_process and model.transformer_block_type != "post_ln"
        self.final_norm = build_norm(config, model, model.hidden_size) if has_final_norm else nn.Identity()
        self.received: Tensor | None = None
        self.tallies: list[Tensor] = []  # of the last forward pass, one `Routing.tally` for each MoE layer

    @property
    def dtype(self) -> torch.dtype:
        return next(self.layers.parameters()).dtype

    def build_block(self, number: int) -> Block:
        has_cross = self.model.layer_types[number] == "decoder"
        return Block(self.config, self.model, number, CrossAttention if has_cross else None)

    def modules_run_by(self, block: nn.Module) -> list[nn.Module]:
        return [block]

    def moe_layers(self) -> dict[int, MoE]:
        """By their blocks' numbers."""
        return {int(name): block.mlp for name, block in self.layers.named_children() if isinstance(block.mlp, MoE)}

    def inputs_from(self, extras: Mapping[str, Tensor], embedding: Embedding | None, keys: Keys) -> dict[str, Tensor]:
        """The further arguments of `forward` that a batch's extras stand for. Only the first stage has `embedding`."""
        return {}

    def carried_length(self, extras: Mapping[str, Tensor]) -> int:
        """How many states it sends to the next stage beside the tokens'."""
        return 0

    def set_input_tensor(self, hidden: Tensor | None) -> None:
        """Hand over the previous stage's output, which is the input unless `pre_process` is set."""
        self.received = hidden

    def forward(
        self,
        hidden: Tensor | None = None,
        mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        *,
        documents: Tensor | None = None,
        cache: KeyValueCache | None = None,
        routed: Tensor | None = None,
        loss_weight: Tensor | float = 1.0,
        keys: Keys = None,
        gauge: Gauge | None = None,
    ) -> Tensor:
        """`[seq, batch, hidden]` to the same. With sequence or context parallelism, seq is this rank's slice.

        The others are whole on every rank. `mask` `[seq, batch]` is true at real tokens, and `documents` numbers
        each token's document; with a `cache`, both cover its tokens too. `context` is `[length, batch, hidden]`.
        MoE layers route only the tokens of `routed`, which is by default `mask`.
        The backward pass adds the gradient of the MoE balancing losses, times `loss_weight`.
        A run gives each sample one of `keys`, for its dropout masks.
        """
        x, dtype, model = self.input(hidden), self.dtype, self.model
        if (context is not None) != ("decoder" in model.layer_types) or (context is None and context_mask is not None):
            raise UserError("a context is needed with layer_type=decoder, and has no effect without")
        attention_mask, cross = self.attention_mask(x, mask, documents, cache, routed, gauge), None
        if context is not None:
            check_mask(context_mask, context.shape[:2])
            context = context.to(dtype)
            cross = context, cross_attention_mask(self.config, model, context, self.training, context_mask)
        return self.run_layers(x, attention_mask, cross, loss_weight, keys)[0]

    def input(self, hidden: Tensor | None) -> Tensor:
        """In the residual stream's dtype."""
        x = hidden if self.pre_process else self.received
        if x is None:
            raise UserError("no input: pass hidden states, or without pre_process call set_input_tensor")
        if x.ndim != 3 or x.shape[2] != self.model.hidden_size:
            raise UserError(f"the input must be [seq, batch, {self.model.hidden_size}], not {list(x.shape)}")
        return x.to(torch.float32 if self.model.fp32_residual_connection else self.dtype)

    def attention_mask(
        self,
        x: Tensor,
        mask: Tensor | None,
        documents: Tensor | None,
        cache: KeyValueCache | None,
        routed: Tensor | None = None,
        gauge: Gauge | None = None,
    ) -> AttentionMask:
        model, count = self.model, len(x) * self.sequence_parts
        if documents is None and model.reset_attention_mask:
            raise UserError("`documents` is needed with reset_attention_mask")
        if cache is not None and (self.sequence_parts > 1 or model.decoder_attn_mask_type != "causal"):
            raise UserError("a cache needs a causal mask, and no sequence or context parallelism")
        for each in (mask, documents, routed):
            check_mask(each, (count + (cache.length if cache else 0), x.shape[1]))
        own = None
        if (routed := mask if routed is None else routed) is not None:
            own = own_part(own_part(routed[-count:].bool(), context_group(self.config)), sequence_group(self.config))
        inputs = count, x.device, self.dtype, mask, documents, cache
        gauge = gauge and gauge._replace(documents=documents)
        local, *others = (
            self_attention_mask(self.positions, each, *inputs)._replace(padding_mask=own, gauge=gauge)
            for each in self._kinds
        )
        return local._replace(of_global_layers=others[0]) if others else local

    def run_layers(
        self, x: Tensor, attention_mask: AttentionMask, context: Any, loss_weight: Tensor | float, keys: Keys
    ) -> tuple[Tensor, Any]:
        routings: list[Routing] = []
        for blocks, is_recomputed in self._runs():
            run = partial(_run_blocks, blocks, attention_mask, context, keys)
            x, context, more = checkpoint(run, x, use_reentrant=False) if is_recomputed else run(x)
            routings += more
        if attention_mask.cache is not None:
            attention_mask.cache.length += len(x)
        self.tallies = [routing.tally for routing in routings]
        if routings and self.training and (self.model.moe_aux_loss_coeff or self.model.moe_z_loss_coeff):
            x = WithLoss.apply(x, loss_weight * sum(routing.loss for routing in routings))
        return self.final_norm(x).to(self.dtype) if self.post_process else x, context

    def _runs(self) -> list[tuple[list[nn.Module], bool]]:
        """The layers in groups, each with whether the backward pass computes it again."""
        model, blocks = self.model, list(self.layers)
        size = model.activations_checkpoint_num_layers or 1
        if model.activations_checkpoint_granularity != "full" or not torch.is_grad_enabled():
            return [(blocks, False)]
        if model.activations_checkpoint_method == "block":
            return [([block], number < size) for number, block in enumerate(blocks)]
        return [(blocks[first : first + size], True) for first in range(0, len(blocks), size)]


def check_mask(mask: Tensor | None, shape: Sequence[int]) -> None:
    if mask is not None and (mask.shape != tuple(shape) or mask.is_floating_point()):
        raise UserError(f"a mask must have the shape {list(shape)}, with the sequence first, and hold no floats")


def _run_blocks(
    blocks: list[Any], attention_mask: AttentionMask, context: Any, keys: Keys, x: Tensor
) -> tuple[Tensor, Any, list[Routing]]:
    routings = []
    for block in blocks:
        own: Any = attention_mask.of_global_layers if block.is_global else attention_mask
        own = own.with_keys(forked(keys, block.number))
        if block.cross_attention is None:  # so that these share one graph, wherever they lie
            x, _, routing = block(x, own, None)
        else:
            x, context, routing = block(x, own, context)
        routings += [] if routing is None else [routing]
    return x, context, routings


class WithLoss(torch.autograd.Function):
    """`x`, whose backward pass also starts that of `loss`. So a stage without the main loss can have one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
