"""The base classes of a layer's parts, and grouped-query attention as the usual mixer.

A *kind* describes a part without building it: its options, what it supports, and its FLOPs. Only its `build` method
imports torch, so that a mistake in a config is reported at once.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from shardwright.conf.advice import nearest_divisors
from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import ParallelConfig
from shardwright.registry import ATTENTIONS, Configurable

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardwright.models.context import LayerContext
    from shardwright.models.norms import NewParameter
    from shardwright.parallel.mcore import ModelParallelConfig

# The kinds of parallelism that split the inside of a layer. All others work with any mixer.
LayerParallelism = Literal["tensor", "sequence", "context"]


class PartKind(Configurable):
    """What every part of a model declares."""

    keys: ClassVar[tuple[str, ...]] = ()
    """The built-in `model` keys that this part obeys, out of those that only some parts of its registry obey."""

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterable[str]:
        """Yield a sentence, with the fix, for each reason why the part cannot be built on `layout`."""
        return ()

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        """Return the sizes that `parallel.tensor` must divide, under the names that an error message gives them."""
        return {}


class MixerKind(PartKind):
    """A kind of mixer, which is the sublayer that carries information between tokens."""

    parallelisms: ClassVar[tuple[LayerParallelism, ...]] = ()
    """The ways in which ranks may split the mixer. A layout that uses another is refused."""
    supports_retrieval: ClassVar[bool] = False
    """Whether the mixer can be part of RETRO, whose encoder runs it in both directions over padded text."""

    def build(self, config: "ModelParallelConfig", model: ModelConfig, number: int) -> "nn.Module":
        """Build the mixer of layer `number`. It is called with `[seq, batch, hidden]` and a `LayerContext`."""
        raise NotImplementedError

    def flops(self, model: ModelConfig, keys: int) -> int:
        """Return the FLOPs of one token's forward pass, in a sequence in which it can attend to `keys` tokens."""
        raise NotImplementedError

    def resolved(self, model: ModelConfig) -> Self:
        """Return the kind with the options filled in whose defaults follow from `model`."""
        return self

    def split_widths(self, model: ModelConfig) -> dict[str, int]:
        """Return the matmul widths that tensor ranks split, by name. fp8 needs a multiple of 16 on each rank."""
        return self.split_sizes(model)


class AttentionKind(MixerKind):
    """A kind of mixer that is softmax attention. A forward pass prepares an `AttentionMask` and RoPE for it."""

    parallelisms: ClassVar[tuple[LayerParallelism, ...]] = ("tensor", "sequence", "context")
    supports_retrieval: ClassVar[bool] = True

    def rotary_size(self, model: ModelConfig) -> int:
        """Return the number of a head's features that RoPE rotates."""
        return model.rotary_size

    def split_widths(self, model: ModelConfig) -> dict[str, int]:
        return {
            "the width of all heads": model.num_attention_heads * model.head_size,
            "the width of all keys and values": 2 * model.query_groups * model.head_size,
        }


@ATTENTIONS.register("gqa")
class Gqa(AttentionKind):
    """Grouped-query attention (GQA). It is multi-head attention if every query head has a group of its own."""

    keys: ClassVar[tuple[str, ...]] = (
        "num_query_groups",
        "qkv_bias",
        "qk_layernorm",
        "headscale",
        "normalize_attention_scores",
        "qk_layernorm_across_heads",
        "attention_sinks",
        "attention_output_gate",
        "attn_logit_softcapping",
        "qk_clip",
        "query_pre_attn_scalar",
        "sliding_window",
        "reset_attention_mask",
        "position_embedding_type",
        "attention_dropout",
    )

    def build(self, config: "ModelParallelConfig", model: ModelConfig, number: int) -> "nn.Module":
        from shardwright.models.attention import SelfAttention

        return SelfAttention(config, model, number)

    def flops(self, model: ModelConfig, keys: int) -> int:
        gate_flops = 2 * model.hidden_size * model.num_attention_heads * model.head_size
        return gqa_flops(model, keys) + model.attention_output_gate * gate_flops

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        sizes = {"model.num_attention_heads": model.num_attention_heads}
        if model.num_query_groups:
            sizes["model.num_query_groups"] = model.num_query_groups
        return sizes

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        heads = model.num_attention_heads
        if heads % model.query_groups:
            yield (
                f"model.num_query_groups={model.query_groups} must divide model.num_attention_heads={heads}; "
                f"{nearest_divisors(model.query_groups, heads)}"
            )
        if model.qk_clip and model.qk_layernorm:
            yield "model.qk_clip shrinks weights whose size model.qk_layernorm takes out again; use only one of the two"
        heads_per_rank, left_over = divmod(heads, layout.tensor)
        if not left_over and heads_per_rank % layout.context:
            yield (
                f"parallel.context={layout.context} must divide the {heads_per_rank} attention heads of a tensor "
                f"rank; {nearest_divisors(layout.context, heads_per_rank)}"
            )


def gqa_flops(model: ModelConfig, key_length: int, queries: int = 1, key_tokens: int = 1) -> int:
    """Return the FLOPs of `queries` tokens that each attend to `key_length` keys.

    They include the key and value projections of `key_tokens` tokens.
    """
    two_projections_per_head = 4 * model.hidden_size * model.head_size
    scores_and_sum_per_head = 4 * model.head_size * key_length
    per_query = model.num_attention_heads * (two_projections_per_head + scores_and_sum_per_head)
    return queries * per_query + key_tokens * model.query_groups * two_projections_per_head


class MlpKind(PartKind):
    """A kind of feed-forward sublayer, which acts on each token alone."""

    is_moe: ClassVar[bool] = False

    def build(self, config: "ModelParallelConfig", model: ModelConfig) -> "nn.Module":
        """Build the module of one layer."""
        raise NotImplementedError

    def run(self, module: "nn.Module", x: "Tensor", context: "LayerContext") -> "Tensor":
        """Call the module that `build` has made on `[seq, batch, hidden]`. By default it takes nothing else."""
        return module(x)

    def flops(self, model: ModelConfig) -> int:
        """Return the FLOPs of one token's forward pass."""
        raise NotImplementedError


class NormKind(PartKind):
    """A kind of normalization."""

    def build(self, config: "ModelParallelConfig", model: ModelConfig, size: int, new: "NewParameter") -> "nn.Module":
        """Build a norm over a last dimension of `size`.

        `new(config, size, init=1)` makes a parameter that is sharded as the norm's place in the layer requires.
        """
        raise NotImplementedError
