"""One pipeline stage of the transformer decoder."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright.errors import UserError
from shardwright.models.attention_mask import cross_attention_mask, self_attention_mask
from shardwright.models.block import Block
from shardwright.models.context import AuxiliaryOutputs, ForwardContext
from shardwright.models.cross_attention import Memory
from shardwright.models.embedding import Embedding
from shardwright.models.ffn.moe.router import TOKENS_PER_EXPERT
from shardwright.models.kinds import AttentionKind
from shardwright.models.norms import build_norm
from shardwright.models.position_bias import PositionBias
from shardwright.models.rope import layer_rope
from shardwright.models.scope import KeyValueCache
from shardwright.models.spec import LayerSpec, ModelSpec
from shardwright.parallel.fsdp import free_until_sharded
from shardwright.parallel.groups import context_group, expert_group, local_chunk, sequence_group, size_of
from shardwright.parallel.mcore import ModelParallelConfig


class _BlockGroup(NamedTuple):
    """Consecutive blocks that activation checkpointing treats as one."""

    blocks: list[Any]
    is_recomputed: bool


class TransformerDecoder(nn.Module):
    """Some consecutive layers of a model. They are named by their global number, which is the same on any layout.

    `forward` is for use on its own. A `LanguageModel` calls the same steps itself: `new_context`, `stage_input`,
    `run_layers` and `stage_output`.
    """

    def __init__(
        self,
        config: ModelParallelConfig,
        spec: ModelSpec,
        layers: Sequence[LayerSpec],
        pre_process: bool,
        post_process: bool,
    ) -> None:
        super().__init__()
        self.config = config
        self.spec = spec
        self.model = spec.model
        self.pre_process = pre_process
        self.post_process = post_process
        self.sequence_slices = size_of(sequence_group(config)) * size_of(context_group(config))
        # Layers of one kind share their attention mask. A kind is known by the number of its first layer.
        self._kind_of = {layer.number: spec.first_mixing_like(layer).number for layer in layers}

        self.positions = PositionBias(config, spec.model)
        blocks = ((str(layer.number), free_until_sharded(config, self.build_block(layer))) for layer in layers)
        self.layers = nn.Sequential(OrderedDict(blocks))
        has_final_norm = post_process and not spec.layers[-1].norms.after_residual_add
        self.final_norm = build_norm(config, spec.model, spec.model.hidden_size) if has_final_norm else nn.Identity()

        self.received: Tensor | None = None
        self.tallies: list[Tensor] = []  # After `forward`, this has each MoE layer's token count for each expert.

    @property
    def dtype(self) -> torch.dtype:
        return next(self.layers.parameters()).dtype

    def build_block(self, layer: LayerSpec) -> Block:
        return Block(self.config, layer)

    def blocks(self) -> list[Block]:
        return [block for block in self.layers if isinstance(block, Block)]

    def modules_run_by(self, block: Block) -> list[nn.Module]:
        """Return the modules whose weights a call of `block` reads."""
        return [block]

    def set_input_tensor(self, hidden: Tensor | None) -> None:
        """Hand over the previous stage's output, which `forward` takes as its input unless `pre_process` is set."""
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
    ) -> Tensor:
        """Map `[seq, batch, hidden]` to the same shape. With sequence or context parallelism, seq is this rank's slice.

        The other tensors are whole on every rank. `mask` is `[seq, batch]` and true at real tokens, and `documents`
        numbers each token's document. With a `cache`, both cover its tokens too. MoE layers route only the tokens of
        `routed`, which is by default `mask`, and their balancing losses enter the gradient times `loss_weight`.
        `context` is the `[length, batch, hidden]` that cross-attention reads, and `context_mask` marks its real tokens.
        """
        x = self.residual_stream(hidden if self.pre_process else self.received)
        memory = self.memory_of(context, context_mask)
        shape = len(x) * self.sequence_slices, x.shape[1]
        forward_context = self.new_context(shape, x.device, mask, documents, routed, cache, loss_weight=loss_weight)
        return self.run_alone(x, forward_context, memory)

    def memory_of(self, states: Tensor | None, padding_mask: Tensor | None) -> Memory | None:
        """Wrap the states that cross-attention reads. They must be given if, and only if, some layer has it."""
        has_cross_attention = any(layer.cross_attention for layer in self.spec.layers)
        if (states is not None) != has_cross_attention or (states is None and padding_mask is not None):
            raise UserError("a context is needed with layer_type=decoder, and has no effect without")
        if states is None:
            return None
        check_mask(padding_mask, states.shape[:2])
        states = states.to(self.dtype)
        return Memory(states, cross_attention_mask(self.config, self.model, states, self.training, padding_mask))

    def run_alone(self, x: Tensor, context: ForwardContext, memory: Any) -> Tensor:
        """Run the stage for a caller that has no step statistics, and finds the experts' loads in `tallies`."""
        x, memory = self.run_layers(x, context, memory)
        self.tallies = [value for name, value in context.statistics.items() if name.startswith(TOKENS_PER_EXPERT)]
        return self.stage_output(x, memory)

    def new_context(
        self,
        shape: tuple[int, int],
        device: torch.device,
        padding_mask: Tensor | None = None,
        documents: Tensor | None = None,
        routed: Tensor | None = None,
        cache: KeyValueCache | None = None,
        **other_fields: Any,
    ) -> ForwardContext:
        """Prepare a forward pass over `shape`, which is the `(seq, batch)` of the new tokens before ranks split it."""
        length, batch_size = shape
        cached_length = None if cache is None else cache.length
        cached = cached_length or 0
        if documents is None and self.model.reset_attention_mask:
            raise UserError("`documents` is needed with reset_attention_mask")
        if cache is not None and (self.sequence_slices > 1 or self.model.decoder_attn_mask_type != "causal"):
            raise UserError("a cache needs a causal mask, and no sequence or context parallelism")
        for mask in (padding_mask, documents, routed):
            check_mask(mask, (cached + length, batch_size))

        routed = padding_mask if routed is None else routed
        if routed is not None:
            routed = local_chunk(
                local_chunk(routed[cached:].bool(), context_group(self.config)), sequence_group(self.config)
            )
        positions = torch.arange(cached, cached + length, device=device)
        masks = {}
        ropes = {}
        for kind in sorted(set(self._kind_of.values())):
            layer = self.spec.layers[kind]
            if isinstance(layer.mixer, AttentionKind):
                # RoPE is applied before the all-to-all of context parallelism, and so to this rank's slice.
                local_positions = local_chunk(positions, context_group(self.config))
                xpos_centre = length // 2 if cache is None else 0
                ropes[kind] = layer_rope(
                    layer.model, layer.mixer.rotary_size(layer.model), local_positions, xpos_centre
                )
                masks[kind] = self_attention_mask(
                    self.positions, layer.model, positions, self.dtype, padding_mask, documents, cached_length
                )
        return ForwardContext(positions, masks, ropes, documents, padding_mask, routed, cache, **other_fields)

    def residual_stream(self, x: Tensor | None) -> Tensor:
        """Check the stage's input, and return it in the dtype of the residual stream."""
        if x is None:
            raise UserError("no input: pass hidden states, or without pre_process call set_input_tensor")
        if x.ndim != 3 or x.shape[2] != self.model.hidden_size:
            raise UserError(f"the input must be [seq, batch, {self.model.hidden_size}], not {list(x.shape)}")
        return x.to(torch.float32 if self.model.fp32_residual_connection else self.dtype)

    def stage_input(
        self,
        x: Tensor | None,
        context: ForwardContext,
        extras: Mapping[str, Tensor],
        documents: Tensor | None,
        embedding: Embedding | None,
    ) -> tuple[Tensor, Any]:
        """Return the residual stream and the memory for a batch with these `extras`. A transformer has no memory.

        `x` comes from the `embedding`, which only the first stage has, or else from the previous stage.
        """
        return self.residual_stream(x), self.memory_of(None, None)

    def memory_length(self, extras: Mapping[str, Tensor]) -> int:
        """Return how many states of the memory a stage sends to the next one, beside those of the tokens."""
        return 0

    def run_layers(self, x: Tensor, context: ForwardContext, memory: Any) -> tuple[Tensor, Any]:
        """Run this stage's blocks on the residual stream, and return it with the memory."""
        auxiliary_outputs: dict[int, AuxiliaryOutputs] = {}
        for blocks, is_recomputed in self._block_groups():
            if is_recomputed:
                # Stopping the recomputation early could leave the experts' all-to-alls in flight.
                options: dict[str, Any] = {"use_reentrant": False, "early_stop": expert_group(self.config) is None}
                x, memory, outputs = checkpoint(self._run_blocks, x, blocks, context, memory, **options)
            else:
                x, memory, outputs = self._run_blocks(x, blocks, context, memory)
            auxiliary_outputs |= outputs
        if context.cache is not None:
            context.cache.length += len(x)
        return context.collect(x, auxiliary_outputs), memory

    def _run_blocks(
        self, x: Tensor, blocks: Sequence[Block], context: ForwardContext, memory: Any
    ) -> tuple[Tensor, Any, dict[int, AuxiliaryOutputs]]:
        auxiliary_outputs = {}
        for block in blocks:
            layer = block.spec
            layer_context = context.for_layer(block, layer.number, self._kind_of[layer.number])
            if layer.cross_attention:
                x, memory = block(x, layer_context, memory)
            else:  # Without the memory, these blocks share one graph, wherever they lie.
                x, _ = block(x, layer_context, None)
            auxiliary_outputs[layer.logged_number] = layer_context.auxiliary
        return x, memory, auxiliary_outputs

    def _block_groups(self) -> list[_BlockGroup]:
        blocks = self.blocks()
        if self.model.activations_checkpoint_granularity != "full" or not torch.is_grad_enabled():
            return [_BlockGroup(blocks, is_recomputed=False)]
        count = self.model.activations_checkpoint_num_layers or 1
        if self.model.activations_checkpoint_method == "block":
            return [_BlockGroup([block], is_recomputed=index < count) for index, block in enumerate(blocks)]
        return [
            _BlockGroup(blocks[first : first + count], is_recomputed=True) for first in range(0, len(blocks), count)
        ]

    def stage_output(self, x: Tensor, memory: Any) -> Tensor:
        """Return the normalised states on the last stage, and elsewhere what goes to the next stage."""
        return self.final_norm(x).to(self.dtype) if self.post_process else x


def check_mask(mask: Tensor | None, shape: Sequence[int]) -> None:
    if mask is not None and (mask.shape != tuple(shape) or mask.is_floating_point()):
        raise UserError(f"a mask must have the shape {list(shape)}, with the sequence first, and hold no floats")
