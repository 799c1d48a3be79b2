"""Giving a stored model's embedding and output layer rows for tokens that it never had."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.tensors import LazyTensor, concat_rows
from shardwright.models.language_model import tensor_shapes

_ROWS_AT_ONCE = 4096


def with_new_tokens(tensors: Mapping[str, LazyTensor], model: ModelConfig, new_ids: range) -> dict[str, LazyTensor]:
    """Return the tensors of `model`, in which each new token's row is the mean of the old tokens' rows.

    A new token's logit is then the mean of the others, so the model's predictions hardly change.
    """
    assert model.vocab_size
    shapes = tensor_shapes(model)
    larger_shapes = tensor_shapes(replace(model, vocab_size=model.vocab_size + 1))
    by_token = [name for name in tensors if shapes.get(name) != larger_shapes.get(name)]
    return {**tensors, **{name: _grown(tensors[name], new_ids) for name in by_token}}


def _grown(table: LazyTensor, new_ids: range) -> LazyTensor:
    old_rows = table.row_slice(0, new_ids.start)

    def read_new_rows(start: int, stop: int) -> Iterator[torch.Tensor]:
        yield _mean_row(old_rows).expand(stop - start, *table.shape[1:])

    parts = [old_rows, LazyTensor.of_rows((len(new_ids), *table.shape[1:]), table.dtype, read_new_rows)]
    if table.shape[0] > new_ids.stop:  # A published embedding may have more rows than its tokenizer has tokens.
        parts.append(table.row_slice(new_ids.stop, table.shape[0]))
    return concat_rows(parts)


def _mean_row(table: LazyTensor) -> torch.Tensor:
    """Average the rows in NumPy, whose sum does not depend on the number of threads, and so not on the layout."""
    total = np.zeros(table.shape[1:])
    for block in table.rows(0, table.shape[0]):
        for rows in block.split(_ROWS_AT_ONCE):
            total += rows.double().numpy().sum(0)
    return torch.as_tensor(total / table.shape[0]).to(table.dtype)
