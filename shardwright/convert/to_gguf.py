"""A Llama-style model, dense or MoE, as one file for llama.cpp."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.gguf import GGUF_FAMILIES, without_idle_window
from shardwright.convert.gguf_tokenizer import add_tokenizer
from shardwright.convert.hf_config import choose_family
from shardwright.convert.rearrange import to_family
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import Lazy, byte_chunks, with_progress
from shardwright.errors import UserError

_TYPES = gguf.GGMLQuantizationType
_FILE_TYPES = {
    "float32": (_TYPES.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (_TYPES.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (_TYPES.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def write_gguf(stored: StoredModel, path: Path, dtype: str) -> str:
    """Returns the architecture."""
    model = without_idle_window(stored.model, stored.context)
    family = choose_family(model, GGUF_FAMILIES, "GGUF")
    tensors = to_family(stored.tensors, model, family, stored.checkpoint.path)
    shapes: dict[str, tuple[int, ...]] = {}
    if family.name == "llama":
        for name, lazy in tensors.items():
            if ".attn_q." in name or ".attn_k." in name:
                tensors[name] = Lazy(lazy.shape, lazy.dtype, partial(_pair_neighbours, lazy, model.head_size))
    for name in [name for name in tensors if "_exps." in name]:  # `[experts, outputs, inputs]`
        rows, columns = tensors[name].shape
        shapes[name] = model.num_moe_experts, rows // model.num_moe_experts, columns
    if model.rotary_scaling_factor:
        tensors["rope_freqs.weight"] = Lazy((model.head_size // 2,), torch.float32, partial(_slowdowns, model))

    wanted, file_type = _FILE_TYPES[dtype]
    kinds = {name: _TYPES.F32 if "_inp." in name else _kind(lazy, wanted) for name, lazy in tensors.items()}
    with closing(gguf.GGUFWriter(path, family.name)) as writer, with_progress(tensors) as shown:
        writer.add_name(path.stem)
        writer.add_file_type(file_type)
        _add_shape(writer, model, stored.context)
        add_tokenizer(writer, stored.tokenizer, stored.extras, tensors["token_embd.weight"].shape[0])
        for name, lazy in tensors.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(lazy.shape, kinds[name]))
            writer.add_tensor_info(name, shapes.get(name, lazy.shape), np.dtype(np.float32), size, kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        (file,) = writer.fout
        for name, lazy in shown.items():  # the library would want each tensor whole
            writer.write_padding(file, file.tell())
            file.writelines(_chunks(name, lazy, kinds[name]))
        writer.write_padding(file, file.tell())
    return family.name


def _add_shape(writer: gguf.GGUFWriter, model: ModelConfig, context: int) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(context)
    writer.add_block_count(model.num_layers)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(model.expert_width if model.moe_layers else model.ffn_hidden_size)
    if model.moe_layers:
        writer.add_expert_count(model.num_moe_experts)
        writer.add_expert_used_count(model.moe_top_k)
        writer.add_expert_feed_forward_length(model.expert_width)
    writer.add_head_count(model.num_attention_heads)
    writer.add_head_count_kv(model.query_groups)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(model.rotary_base)
    writer.add_layer_norm_rms_eps(model.layernorm_epsilon)


def _pair_neighbours(lazy: Lazy, head_size: int) -> torch.Tensor:
    """Our RoPE pairs a head's feature i with i + size/2, and that of llama.cpp's Llama 2i with 2i + 1."""
    return lazy.load().unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _slowdowns(model: ModelConfig) -> torch.Tensor:
    """By how much the scaling divides each rotary frequency."""
    from shardwright.models.positions import rotary_frequencies, scaled  # takes seconds

    plain = rotary_frequencies(model.head_size, model.rotary_base, torch.device("cpu"))
    return plain / scaled(plain, model)


def _kind(lazy: Lazy, wanted: gguf.GGMLQuantizationType) -> gguf.GGMLQuantizationType:
    """llama.cpp needs vectors in fp32, and quantizes only rows that are whole blocks."""
    if len(lazy.shape) == 1:
        return _TYPES.F32
    return _TYPES.F16 if lazy.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _chunks(name: str, lazy: Lazy, kind: gguf.GGMLQuantizationType) -> Iterator[memoryview]:
    is_half = kind == _TYPES.F16
    # A block of Q8_0 has its largest value over 127 as an fp16 scale.
    limit = 127 * torch.finfo(torch.float16).max if kind == _TYPES.Q8_0 else torch.finfo(torch.float32).max
    for chunk in byte_chunks(name, lazy, torch.float16 if is_half else torch.float32):
        values = torch.frombuffer(chunk, dtype=torch.float16 if is_half else torch.float32)
        for extreme in map(float, torch.aminmax(values)):
            if not math.isfinite(extreme):
                raise UserError(f"{name} holds {extreme}, so the model is broken. Export an earlier checkpoint.")
            if abs(extreme) > limit:
                raise UserError(f"{name} holds {extreme:g}, which overflows q8_0. Choose --dtype float32.")
        yield gguf.quantize(values.numpy()[None], kind).data if kind == _TYPES.Q8_0 else chunk
