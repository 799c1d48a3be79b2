"""Changing the tensors that llama.cpp uses in another way than we do, so that it computes the same function."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.table import Tensors
from shardwright.convert.gguf_limits import delta_net_of, has_built_in_yarn, mla_of
from shardwright.convert.tensors import LazyTensor, Shape
from shardwright.models.mixers.linear_attention import DeltaNetShape
from shardwright.models.mixers.mla import Mla

Change = Callable[[Tensor], Tensor]


def as_llama_cpp_computes(tensors: Tensors, model: ModelConfig, architecture: str) -> Tensors:
    """Adapt the tensors of a canonical model, which have llama.cpp's names already. Nothing is loaded."""
    if architecture == "llama":
        return _for_llama(tensors, model)
    if mla := mla_of(model):
        return _for_deepseek(tensors, model, mla)
    if shape := delta_net_of(model):
        return _for_qwen3_5(tensors, shape)
    return tensors


def _changed(tensors: Tensors, endings: tuple[str, ...], change: Change, shape: Shape | None = None) -> Tensors:
    """Apply `change`, in fp32, to the tensors whose names have one of the endings. `shape` is theirs afterwards."""

    def load(lazy: LazyTensor) -> Tensor:
        return change(lazy.load().float())

    return tensors | {
        name: LazyTensor(shape or lazy.shape, torch.float32, partial(load, lazy))
        for name, lazy in tensors.items()
        if name.endswith(endings)
    }


def _for_llama(tensors: Tensors, model: ModelConfig) -> Tensors:
    rotated = (".attn_q.weight", ".attn_q.bias", ".attn_k.weight", ".attn_k.bias")
    tensors = _changed(tensors, rotated, partial(_interleave_rope_pairs, model.head_size, model.head_size))
    if model.rotary_scaling_factor and not has_built_in_yarn(model):
        tensors["rope_freqs.weight"] = LazyTensor(
            (model.head_size // 2,), torch.float32, partial(_rope_divisors, model)
        )
    return tensors


def _interleave_rope_pairs(head_size: int, rope_size: int, rows: Tensor) -> Tensor:
    """Reorder the last `rope_size` rows of each head of a query or key projection.

    Our RoPE pairs feature i with feature i + rope_size / 2. llama.cpp's Llama and DeepSeek pair 2i with 2i + 1.
    """
    plain, rotated = rows.unflatten(0, (-1, head_size)).split([head_size - rope_size, rope_size], 1)
    interleaved = rotated.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.cat([plain, interleaved], 1).flatten(0, 1)


def _rope_divisors(model: ModelConfig) -> Tensor:
    """Return the factors by which the RoPE scaling divides the rotary frequencies, as `[head_size / 2]`."""
    from shardwright.models.rope import rotary_frequencies, scaled_frequencies  # This takes seconds to import.

    unscaled = rotary_frequencies(model.head_size, model.rotary_base, torch.device("cpu"))
    return unscaled / scaled_frequencies(unscaled, model)


def _for_deepseek(tensors: Tensors, model: ModelConfig, mla: Mla) -> Tensors:
    heads = model.num_attention_heads
    rope_size = mla.qk_rope_head_dim
    if not mla.rope_interleave:
        for_queries = partial(_interleave_rope_pairs, mla.qk_nope_head_dim + rope_size, rope_size)
        for_shared_key = partial(_interleave_rope_pairs, mla.kv_lora_rank + rope_size, rope_size)
        tensors = _changed(tensors, (".attn_q.weight", ".attn_q_b.weight"), for_queries)
        tensors = _changed(tensors, (".attn_kv_a_mqa.weight",), for_shared_key)
    tensors = _for_one_norm_epsilon(tensors, model, mla)

    # llama.cpp has a matrix for each head, and applies that of the keys to the query, so it needs it transposed.
    key_shape = (heads, mla.kv_lora_rank, mla.qk_nope_head_dim)
    value_shape = (heads, mla.v_head_dim, mla.kv_lora_rank)
    tensors = _changed(tensors, (".attn_k_b.weight",), lambda rows: rows.unflatten(0, (heads, -1)).mT, key_shape)
    return _changed(tensors, (".attn_v_b.weight",), lambda rows: rows.unflatten(0, (heads, -1)), value_shape)


def _for_one_norm_epsilon(tensors: Tensors, model: ModelConfig, mla: Mla) -> Tensors:
    """Scale the latent vectors, whose norms have an epsilon of their own here, and the model's in llama.cpp.

    An RMSNorm gives the same result if its input is multiplied by c and its epsilon by c².
    """
    from shardwright.models.mixers.latent_attention import LATENT_NORM_EPSILON  # This takes seconds to import.

    scale = math.sqrt(model.layernorm_epsilon / LATENT_NORM_EPSILON)

    def scale_latent(rows: Tensor) -> Tensor:
        latent, shared_key = rows.tensor_split([mla.kv_lora_rank])
        return torch.cat([scale * latent, shared_key])

    tensors = _changed(tensors, (".attn_q_a.weight",), lambda rows: scale * rows)
    return _changed(tensors, (".attn_kv_a_mqa.weight",), scale_latent)


def _for_qwen3_5(tensors: Tensors, shape: DeltaNetShape) -> Tensors:
    # Our norms add 1 to their weights, except for that of Gated DeltaNet.
    norms = ("output_norm", ".attn_norm", ".post_attention_norm", ".attn_q_norm", ".attn_k_norm")
    tensors = _changed(tensors, tuple(f"{norm}.weight" for norm in norms), lambda weight: weight + 1)
    tensors = _changed(tensors, (".ssm_a",), lambda log_rate: -log_rate.exp())

    def tile_after_keys(rows: Tensor) -> Tensor:
        queries_and_keys, values = rows.tensor_split([2 * shape.key_width])
        return torch.cat([queries_and_keys, _tile_value_heads(shape, values)])

    by_value_head = (".attn_gate.weight", ".ssm_alpha.weight", ".ssm_beta.weight", ".ssm_a", ".ssm_dt.bias")
    tensors = _changed(tensors, by_value_head, partial(_tile_value_heads, shape))
    tensors = _changed(tensors, (".attn_qkv.weight", ".ssm_conv1d.weight"), tile_after_keys)
    return _changed(tensors, (".ssm_out.weight",), lambda weight: _tile_value_heads(shape, weight.T).T)


def _tile_value_heads(shape: DeltaNetShape, rows: Tensor) -> Tensor:
    """Reorder rows that go value head by value head.

    Here consecutive value heads share a key head. In llama.cpp, value head i has key head i modulo their number.
    """
    return rows.unflatten(0, (shape.key_heads, shape.values_per_key, -1)).transpose(0, 1).flatten(0, 2)
