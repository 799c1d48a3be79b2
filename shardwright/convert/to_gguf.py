"""Writing a Llama-style model, dense or MoE, as one GGUF file for llama.cpp."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.gguf import GGUF_FAMILIES, without_idle_window
from shardwright.convert.gguf_tokenizer import add_tokenizer
from shardwright.convert.hf_config import choose_family
from shardwright.convert.rearrange import to_family
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import LazyTensor, Shape, byte_chunks, with_progress
from shardwright.errors import UserError
from shardwright.files import writing
from shardwright.models.spec import model_spec

_TENSOR_TYPES = {
    "float32": GGMLQuantizationType.F32,
    "float16": GGMLQuantizationType.F16,
    "q8_0": GGMLQuantizationType.Q8_0,
}
_FILE_TYPES = {
    "float32": gguf.LlamaFileType.ALL_F32,
    "float16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
# A block of Q8_0 stores its largest magnitude, divided by 127, as an fp16 scale.
_LARGEST_IN_Q8_0 = 127 * torch.finfo(torch.float16).max


def write_gguf(stored: StoredModel, path: Path, dtype: str) -> str:
    """Write the model and its tokenizer, and return llama.cpp's name for its architecture."""
    model = without_idle_window(stored.model, stored.context)
    family = choose_family(model, GGUF_FAMILIES, "GGUF")
    tensors = to_family(stored.tensors, model, family, stored.checkpoint.path)
    if family.name == "llama":
        for name, lazy in tensors.items():
            if ".attn_q." in name or ".attn_k." in name:
                tensors[name] = LazyTensor(
                    lazy.shape, lazy.dtype, partial(_interleave_rope_pairs, lazy, model.head_size)
                )
    if model.rotary_scaling_factor:
        tensors["rope_freqs.weight"] = LazyTensor(
            (model.head_size // 2,), torch.float32, partial(_rope_divisors, model)
        )
    types = {name: _tensor_type(name, lazy, _TENSOR_TYPES[dtype]) for name, lazy in tensors.items()}

    with writing(path), closing(gguf.GGUFWriter(path, family.name)) as writer, with_progress(tensors) as tracked:
        writer.add_name(path.stem)
        writer.add_file_type(_FILE_TYPES[dtype])
        _add_hyperparameters(writer, model, stored.context)
        add_tokenizer(writer, stored.tokenizer, stored.extras, tensors["token_embd.weight"].shape[0])
        for name, lazy in tensors.items():
            nbytes = math.prod(gguf.quant_shape_to_byte_shape(lazy.shape, types[name]))
            writer.add_tensor_info(name, _declared_shape(name, lazy, model), np.dtype(np.float32), nbytes, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # The data is written here in chunks, because the library would need every tensor whole.
        assert writer.fout is not None
        (file,) = writer.fout
        for name, lazy in tracked.items():
            writer.write_padding(file, file.tell())
            file.writelines(_encoded_chunks(name, lazy, types[name]))
        writer.write_padding(file, file.tell())
    return family.name


def _add_hyperparameters(writer: gguf.GGUFWriter, model: ModelConfig, context: int) -> None:
    is_moe = bool(model_spec(model).moe_layers)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(context)
    writer.add_block_count(model.num_layers)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(model.expert_width if is_moe else model.ffn_hidden_size)
    if is_moe:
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


def _interleave_rope_pairs(lazy: LazyTensor, head_size: int) -> torch.Tensor:
    """Reorder the rows of a query or key projection for llama.cpp's Llama.

    Our RoPE pairs a head's feature i with feature i + head_size / 2, and theirs pairs 2i with 2i + 1.
    """
    return lazy.load().unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _rope_divisors(model: ModelConfig) -> torch.Tensor:
    """Return the factors by which the RoPE scaling divides the rotary frequencies, as `[head_size / 2]`."""
    from shardwright.models.rope import rotary_frequencies, scaled_frequencies  # This takes seconds to import.

    unscaled = rotary_frequencies(model.head_size, model.rotary_base, torch.device("cpu"))
    return unscaled / scaled_frequencies(unscaled, model)


def _declared_shape(name: str, lazy: LazyTensor, model: ModelConfig) -> Shape:
    """Return a tensor's shape in the file, where a layer's experts are `[experts, outputs, inputs]`."""
    if "_exps." not in name:
        return lazy.shape
    rows, columns = lazy.shape
    return model.num_moe_experts, rows // model.num_moe_experts, columns


def _tensor_type(name: str, lazy: LazyTensor, requested: GGMLQuantizationType) -> GGMLQuantizationType:
    """Choose a tensor's type. llama.cpp needs vectors and routers in fp32, and quantizes only rows of whole blocks."""
    is_router = "_inp." in name
    if len(lazy.shape) == 1 or is_router:
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[requested]
    return GGMLQuantizationType.F16 if lazy.shape[1] % block_size else requested


def _encoded_chunks(name: str, lazy: LazyTensor, tensor_type: GGMLQuantizationType) -> Iterator[memoryview]:
    """Yield a tensor's bytes in `tensor_type`, and refuse values that are not finite or that the type cannot hold."""
    dtype = torch.float16 if tensor_type == GGMLQuantizationType.F16 else torch.float32
    is_quantized = tensor_type == GGMLQuantizationType.Q8_0
    for chunk in byte_chunks(name, lazy, dtype):
        values = torch.frombuffer(chunk, dtype=dtype)
        for extreme in map(float, torch.aminmax(values)):
            if not math.isfinite(extreme):
                raise UserError(f"{name} holds {extreme}, so the model is broken. Export an earlier checkpoint.")
            if is_quantized and abs(extreme) > _LARGEST_IN_Q8_0:
                raise UserError(f"{name} holds {extreme:g}, which overflows q8_0. Choose --dtype float32.")
        yield gguf.quantize(values.numpy()[None], tensor_type).data if is_quantized else chunk
