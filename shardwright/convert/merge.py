"""Merging LoRA's adapters into their base. No data moves until rows are read."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.tensors import LazyTensor, concat_rows
from shardwright.parallel.adapters import A_SUFFIX, B_SUFFIX


class StoredAdapter(NamedTuple):
    """The two factors of one weight's adapter. With experts, each has the experts' rows one after another."""

    a: LazyTensor
    b: LazyTensor

    @property
    def rank(self) -> int:
        return self.b.shape[1]

    @property
    def experts(self) -> int:
        return self.a.shape[0] // self.rank


def adapters_by_weight(tensors: Mapping[str, LazyTensor]) -> dict[str, StoredAdapter]:
    """Pair the tensors of a LoRA checkpoint, under the name of the weight that they adapt."""
    layers = [name.removesuffix(A_SUFFIX) for name in tensors if name.endswith(A_SUFFIX)]
    return {f"{layer}.weight": StoredAdapter(tensors[layer + A_SUFFIX], tensors[layer + B_SUFFIX]) for layer in layers}


def alpha_of(model: ModelConfig) -> float:
    """Return LoRA's alpha, which is an option of the last transform of a model that has adapters."""
    assert model.transforms and model.transforms[-1].options
    return model.transforms[-1].options["alpha"]


def merged(
    base: Mapping[str, LazyTensor], adapter_tensors: Mapping[str, LazyTensor], model: ModelConfig
) -> dict[str, LazyTensor]:
    """Return the weights of the merged `model`. They are fp32, like those of any run."""
    adapters = adapters_by_weight(adapter_tensors)
    tensors = {}
    for name, weight in base.items():
        if name in adapters:
            tensors[name] = _with_adapter(weight, adapters[name], alpha_of(model) / adapters[name].rank)
        elif model.mtp_num_layers or not name.startswith("mtp_layers."):  # The run may have dropped the MTP layers.
            tensors[name] = _as_fp32(weight)
    return tensors


def _as_fp32(tensor: LazyTensor) -> LazyTensor:
    widened = LazyTensor.of_rows(tensor.shape, torch.float32, lambda *rows: map(torch.Tensor.float, tensor.rows(*rows)))
    return replace(widened, keeps_dtype=tensor.keeps_dtype)


def _with_adapter(weight: LazyTensor, adapter: StoredAdapter, scale: float) -> LazyTensor:
    by_expert = zip(*(tensor.row_chunks(adapter.experts) for tensor in (weight, *adapter)), strict=True)
    return concat_rows([_plus_product(matrix, a, b, scale) for matrix, a, b in by_expert])


def _plus_product(matrix: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float) -> LazyTensor:
    """Return `matrix` + `scale` · `b` `a`. It is summed in fp64, so that it does not depend on the blocks of rows."""

    def read_rows(start: int, stop: int) -> Iterator[torch.Tensor]:
        whole_a = a.load().double()
        whole_b = b.load().double()
        for block in matrix.rows(start, stop):
            yield torch.addmm(block.double(), whole_b[start : start + len(block)], whole_a, alpha=scale).float()
            start += len(block)

    return LazyTensor.of_rows(matrix.shape, torch.float32, read_rows)
