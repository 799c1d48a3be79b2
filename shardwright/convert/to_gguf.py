"""Writing a model as one GGUF file for llama.cpp."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from gguf.gguf_writer import WriterState

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.canonical import canonical
from shardwright.convert.gguf_hyperparameters import add_hyperparameters
from shardwright.convert.gguf_limits import choose_architecture, without_idle_window
from shardwright.convert.gguf_tensors import as_llama_cpp_computes
from shardwright.convert.gguf_tokenizer import add_tokenizer
from shardwright.convert.rearrange import to_family
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import LazyTensor, Shape, byte_chunks, with_progress
from shardwright.errors import UserError
from shardwright.files import open_to_write
from shardwright.store.url_path import AnyPath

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


class _GgufWriter(gguf.GGUFWriter):
    """The library's writer, for a file that is open already. The library itself opens only files on a disk."""

    def __init__(self, file: Any, architecture: str) -> None:
        super().__init__(None, architecture)
        self._file = file

    def open_output_file(self, path: object = None) -> None:
        self.fout = [self._file]
        self.state = WriterState.EMPTY


def write_gguf(stored: StoredModel, path: AnyPath, dtype: str) -> str:
    """Write the model and its tokenizer, and return llama.cpp's name for its architecture."""
    model = without_idle_window(stored.model, stored.context)
    family = choose_architecture(model)
    tensors = to_family(stored.tensors, model, family, stored.checkpoint.path)
    model = canonical(model)  # This moves what a layer pattern says of the attention layers into the model's own keys.
    tensors = as_llama_cpp_computes(tensors, model, family.name)
    types = {name: _tensor_type(name, lazy, _TENSOR_TYPES[dtype]) for name, lazy in tensors.items()}

    with open_to_write(path) as file, with_progress(tensors) as tracked:
        writer = _GgufWriter(file, family.name)
        writer.add_name(path.stem)
        writer.add_file_type(_FILE_TYPES[dtype])
        add_hyperparameters(writer, model, stored.context)
        add_tokenizer(writer, stored.tokenizer, stored.extras, tensors["token_embd.weight"].shape[0])
        for name, lazy in tensors.items():
            nbytes = math.prod(gguf.quant_shape_to_byte_shape(lazy.shape, types[name]))
            writer.add_tensor_info(name, _declared_shape(name, lazy, model), np.dtype(np.float32), nbytes, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        # The data is written here in chunks, because the library would need every tensor whole.
        for name, lazy in tracked.items():
            writer.write_padding(file, file.tell())
            file.writelines(_encoded_chunks(name, lazy, types[name]))
        writer.write_padding(file, file.tell())
    return family.name


def _declared_shape(name: str, lazy: LazyTensor, model: ModelConfig) -> Shape:
    """Return a tensor's shape in the file, where a layer's experts are `[experts, outputs, inputs]`."""
    if "_exps." not in name:
        return lazy.shape
    rows, columns = lazy.shape
    return model.num_moe_experts, rows // model.num_moe_experts, columns


def _tensor_type(name: str, lazy: LazyTensor, requested: GGMLQuantizationType) -> GGMLQuantizationType:
    """Choose a tensor's type.

    llama.cpp needs vectors, routers and convolutions in fp32, and quantizes only rows of whole blocks.
    """
    if len(lazy.shape) == 1 or name.endswith((".ffn_gate_inp.weight", ".ssm_conv1d.weight")):
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[requested]
    return GGMLQuantizationType.F16 if lazy.shape[-1] % block_size else requested


def _encoded_chunks(name: str, lazy: LazyTensor, tensor_type: GGMLQuantizationType) -> Iterator[memoryview]:
    """Yield a tensor's bytes in `tensor_type`, and refuse values that are not finite or that the type cannot hold."""
    dtype = torch.float16 if tensor_type == GGMLQuantizationType.F16 else torch.float32
    is_quantized = tensor_type == GGMLQuantizationType.Q8_0
    for chunk in byte_chunks(name, replace(lazy, keeps_dtype=False), dtype):  # The type is already chosen.
        values = torch.frombuffer(chunk, dtype=dtype)
        for extreme in map(float, torch.aminmax(values)):
            if not math.isfinite(extreme):
                raise UserError(f"{name} holds {extreme}, so the model is broken. Export an earlier checkpoint.")
            if is_quantized and abs(extreme) > _LARGEST_IN_Q8_0:
                raise UserError(f"{name} holds {extreme:g}, which overflows q8_0. Choose --dtype float32.")
        yield gguf.quantize(values.numpy()[None], tensor_type).data if is_quantized else chunk
