"""Averaging the weights of several models, a few rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from shardwright.conf.identity import changes
from shardwright.conf.model_schema import TRAINING_OPTIONS
from shardwright.convert.extras import chat_templates
from shardwright.convert.lineage import history_of
from shardwright.convert.publish import is_occupied, published
from shardwright.convert.source import StoredModel, open_model
from shardwright.convert.tensors import LazyTensor, Shape, first_few
from shardwright.convert.to_shardwright import write_weights_checkpoint
from shardwright.errors import UserError, refuse
from shardwright.parallel.placement import PIECE_ELEMENTS
from shardwright.store.url_path import AnyPath


def write_average(sources: Sequence[str], destination: AnyPath) -> list[str]:
    """Write the mean of the models as a checkpoint of weights, and return the lines to print."""
    if is_occupied(destination):
        raise UserError(f"{destination} exists already. Choose another name.")
    models = [open_model(source) for source in sources]
    average = _average_models(models)
    with published(destination) as partial_folder:
        write_weights_checkpoint(average, partial_folder)
    lines = []
    if any(chat_templates(model.extras) != chat_templates(average.extras) for model in models):
        origin = _last_with_chat_template(models).checkpoint.path
        lines.append(f"The sources differ in their chat templates. It has the template and stop tokens of {origin}")
    return [*lines, f"Wrote {destination}: the mean of {len(models)} models, as a checkpoint of weights"]


def _average_models(models: Sequence[StoredModel]) -> StoredModel:
    """Return the mean of the models, in fp32.

    Its generation settings are those of the last model with a chat template, and all else is the last model's.
    """
    *earlier, last = models
    for model in earlier:
        heading = f"{model.checkpoint.path} and {last.checkpoint.path} are not the same model"
        refuse(heading, first_few(_differences(model, last)))
    tensors = {
        name: LazyTensor.of_rows(shape, torch.float32, partial(_mean_rows, [model.tensors[name] for model in models]))
        for name, shape in _shapes(last).items()
    }
    extras = replace(
        _last_with_chat_template(models).extras,
        context=last.extras.context,
        parents=[history_of(model.checkpoint) for model in models],
        is_average=True,
    )
    return replace(last, checkpoint=replace(last.checkpoint, extras=extras), tensors=tensors)


def _differences(first: StoredModel, second: StoredModel) -> list[str]:
    """List the differences that keep two models from being averaged."""
    differences = [
        description
        for key, description in changes(first.checkpoint.config, second.checkpoint.config).items()
        if key.startswith("model.") and key.removeprefix("model.") not in TRAINING_OPTIONS
    ]
    if first.tokenizer.digest != second.tokenizer.digest:
        differences.append("they have different tokenizers")
    if _shapes(first) != _shapes(second):
        differences.append("they have different tensors")
    return differences


def _shapes(model: StoredModel) -> dict[str, Shape]:
    return {name: lazy.shape for name, lazy in model.tensors.items()}


def _last_with_chat_template(models: Sequence[StoredModel]) -> StoredModel:
    """Return the last model that has a chat template, or the last model if none has one."""
    return next((model for model in reversed(models) if chat_templates(model.extras)), models[-1])


def _mean_rows(tensors: Sequence[LazyTensor], start: int, stop: int) -> Iterator[torch.Tensor]:
    """Yield the rows from `start` to `stop` of the tensors' mean. They are summed in fp64 and returned in fp32."""
    row_shape = tensors[0].shape[1:]
    rows_per_block = max(PIECE_ELEMENTS // math.prod(row_shape), 1)
    for block_start in range(start, stop, rows_per_block):
        block_stop = min(block_start + rows_per_block, stop)
        total = torch.zeros(block_stop - block_start, *row_shape, dtype=torch.float64)
        for lazy in tensors:
            total += lazy.row_slice(block_start, block_stop).load()
        yield total.div_(len(tensors)).float()
