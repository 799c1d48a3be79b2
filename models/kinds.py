"""The registry's entries for a decoder's parts: their options, checks and FLOPs. Only `build` imports torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from shardwright.conf.advice import nearest_divisors, without_effect
from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.registry import ACTIVATIONS, ARCHITECTURES, ATTENTIONS, MLPS, NORMS, Entry

if TYPE_CHECKING:
    from torch import nn

    from shardwright.data.dataset import Source
    from shardwright.data.loader import Samples
    from shardwright.data.resolve import Dataset
    from shardwright.models.norms import NewParameter
    from shardwright.models.transformer import TransformerDecoder
    from shardwright.parallel.mcore import ModelParallelConfig


class Part(Entry):
    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterable[str]:
        """What keeps it from being built on `layout`: a sentence for each, with the fix."""
        return ()

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        """What tensor ranks must split evenly, by its name in a message."""
        return {}


class AttentionKind(Part):
    def build(self, config: "ModelParallelConfig", model: ModelConfig, number: int) -> "nn.Module":
        """The self-attention of layer `number`. It is called with `[seq, batch, hidden]` and an `AttentionMask`."""
        raise NotImplementedError

    def flops(self, model: ModelConfig, keys: int) -> int:
        """Of the forward pass of one token that sees that many."""
        raise NotImplementedError

    def rotary_size(self, model: ModelConfig) -> int:
        """How many of a head's features the `rope` of its `AttentionMask` rotates."""
        return model.rotary_size

    def split_widths(self, model: ModelConfig) -> dict[str, int]:
        """Those of its matmuls that tensor ranks split, by their names in a message. fp8 needs multiples of 16."""
        heads, groups = (count * model.head_size for count in (model.num_attention_heads, model.query_groups))
        return {"the width of all heads": heads, "the width of all keys and values": 2 * groups}


@ATTENTIONS.register("gqa")
class Gqa(AttentionKind):
    """Grouped-query attention, which is multi-head attention where each head has a group of its own."""

    keys: ClassVar[tuple[str, ...]] = (
        *("num_query_groups", "qkv_bias", "qk_layernorm", "headscale", "normalize_attention_scores"),
        *("qk_layernorm_across_heads", "attention_sinks", "query_pre_attn_scalar"),
        *("sliding_window", "reset_attention_mask", "position_embedding_type", "attention_dropout"),
    )

    def build(self, config: "ModelParallelConfig", model: ModelConfig, number: int) -> "nn.Module":
        from shardwright.models.attention import SelfAttention

        return SelfAttention(config, model, number)

    def flops(self, model: ModelConfig, keys: int) -> int:
        return gqa_flops(model, keys)

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        sizes = {key: getattr(model, key) for key in ("num_attention_heads", "num_query_groups")}
        return {f"model.{key}": size for key, size in sizes.items() if size}

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        heads, groups, tensor = model.num_attention_heads, model.query_groups, layout.tensor
        if heads % groups:
            yield (
                f"model.num_query_groups={groups} must divide model.num_attention_heads={heads}; "
                f"{nearest_divisors(groups, heads)}"
            )
        if heads % tensor == 0 and heads // tensor % layout.context:
            yield (
                f"parallel.context={layout.context} must divide the {heads // tensor} attention heads of a tensor "
                f"rank; {nearest_divisors(layout.context, heads // tensor)}"
            )


def gqa_flops(model: ModelConfig, keys: int, queries: int = 1, sources: int = 1) -> int:
    """Of `queries` tokens that each see that many `keys`, and of the keys and values of `sources` tokens."""
    two_projections = 4 * model.hidden_size * model.head_size
    for_each_query = two_projections * model.num_attention_heads + score_flops(model, keys)
    return queries * for_each_query + sources * two_projections * model.query_groups


def score_flops(model: ModelConfig, keys: int) -> int:
    """Of one query's scores with that many keys, and of its sum of their values."""
    return 4 * model.num_attention_heads * model.head_size * keys


class MlpKind(Part):
    def build(self, config: "ModelParallelConfig", model: ModelConfig) -> "nn.Module":
        """The MLP of a layer that is no MoE layer. It is called with `[seq, batch, hidden]`."""
        raise NotImplementedError

    def flops(self, model: ModelConfig) -> int:
        raise NotImplementedError


@MLPS.register("dense")
class DenseMlp(MlpKind):
    keys: ClassVar[tuple[str, ...]] = ("ffn_dropout",)

    def build(self, config: "ModelParallelConfig", model: ModelConfig) -> "nn.Module":
        from shardwright.models.mlp import build_mlp

        return build_mlp(config, model, model.ffn_hidden_size, model.ffn_dropout)

    def flops(self, model: ModelConfig) -> int:
        return mlp_flops(model, model.ffn_hidden_size)

    def split_sizes(self, model: ModelConfig) -> dict[str, int]:
        return {"model.ffn_hidden_size": model.ffn_hidden_size} if model.has_dense_mlp else {}


def mlp_flops(model: ModelConfig, width: int) -> int:
    return 2 * (1 + ACTIVATIONS.of(model).parts) * model.hidden_size * width


class NormKind(Part):
    def build(self, config: "ModelParallelConfig", model: ModelConfig, size: int, new: "NewParameter") -> "nn.Module":
        """A norm over a last dimension of `size`. `new(config, size, init=1)` makes a parameter for its place."""
        raise NotImplementedError


@NORMS.register("layernorm")
class LayerNorm(NormKind):
    keys: ClassVar[tuple[str, ...]] = ("persist_layer_norm",)
    is_centred: ClassVar[bool] = True  # and has a bias
    gain_offset: ClassVar[int] = 0
    is_low_precision: ClassVar[bool] = False

    def build(self, config: "ModelParallelConfig", model: ModelConfig, size: int, new: "NewParameter") -> "nn.Module":
        from shardwright.models.norms import Norm

        return Norm(config, model, size, new)


@NORMS.register("layernorm1p")
class LayerNorm1p(LayerNorm):
    gain_offset = 1


@NORMS.register("rmsnorm")
class RmsNorm(LayerNorm):
    keys, is_centred = (), False


@NORMS.register("rmsnorm1p")
class RmsNorm1p(RmsNorm):
    gain_offset = 1


@NORMS.register("low_precision_layernorm")
class LowPrecisionLayerNorm(LayerNorm):
    is_low_precision = True


@ARCHITECTURES.register("transformer")
class Architecture(Part):
    """A kind of decoder stack, and what it reads beside the tokens. That travels in a batch's `extras`."""

    def decoder(self) -> type["TransformerDecoder"]:
        from shardwright.models.transformer import TransformerDecoder

        return TransformerDecoder

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        if "retrieval_decoder" in model.layer_types:
            yield "model.layer_type=retrieval_decoder needs model.arch=retro"

    def run_problems(self, config: Config) -> Iterator[str]:
        for key in fields(config.retrieval):
            yield from without_effect(config.retrieval, f"retrieval.{key.name}", f"model.arch={config.model.arch}")

    def extra_flops(self, config: Config, number: int) -> int:
        """Per token, of what a layer has beside self-attention and an MLP."""
        return 0

    def with_data(self, config: Config, dataset: "Dataset", say: Callable[[str], None]) -> tuple[Config, "Dataset"]:
        """Both, once it has found or built the source of its extras."""
        return config, dataset

    def describe(self, config: Config, dataset: "Dataset") -> Iterable[str]:
        return ()

    def with_extras(
        self, samples: "Samples", sources: Sequence["Source"], config: Config, dataset: "Dataset"
    ) -> "Samples":
        return samples

    def random_extras(self, config: Config, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {}
