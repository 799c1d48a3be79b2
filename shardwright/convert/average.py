"""The mean of several models' weights, a few rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from shardwright.conf.identity import changes
from shardwright.conf.model_schema import TRAINING_OPTIONS
from shardwright.convert.extras import chat_templates
from shardwright.convert.lineage import history_of
from shardwright.convert.source import StoredModel
from shardwright.convert.tensors import Lazy, first_few
from shardwright.errors import refuse
from shardwright.parallel.placement import PIECE_ELEMENTS


def averaged(models: Sequence[StoredModel]) -> StoredModel:
    """In fp32. Its settings for generation are those of `with_chat_template`, and all else is the last model's."""
    last = models[-1]
    shapes = {name: lazy.shape for name, lazy in last.tensors.items()}
    for other in models[:-1]:
        different = changes(other.checkpoint.config, last.checkpoint.config)
        problems = [
            text for key, text in different.items() if key.startswith("model.") and key[6:] not in TRAINING_OPTIONS
        ]
        problems += ["they have different tokenizers"] * (other.tokenizer.digest != last.tokenizer.digest)
        problems += ["they have different tensors"] * ({name: x.shape for name, x in other.tensors.items()} != shapes)
        refuse(f"{other.checkpoint.path} and {last.checkpoint.path} are not the same model", first_few(problems))
    tensors = {
        name: Lazy.of_rows(shape, torch.float32, partial(_mean_rows, [each.tensors[name] for each in models]))
        for name, shape in shapes.items()
    }
    parents = [history_of(model.checkpoint) for model in models]
    extras = replace(with_chat_template(models).extras, context=last.extras.context, parents=parents, is_average=True)
    return replace(last, checkpoint=replace(last.checkpoint, extras=extras), tensors=tensors)


def with_chat_template(models: Sequence[StoredModel]) -> StoredModel:
    """The last model that has one, or else the last."""
    return next((model for model in reversed(models) if chat_templates(model.extras)), models[-1])


def _mean_rows(tensors: Sequence[Lazy], start: int, stop: int) -> Iterator[torch.Tensor]:
    columns = tensors[0].shape[1:]
    at_once = max(PIECE_ELEMENTS // math.prod(columns), 1)
    for first in range(start, stop, at_once):
        total = torch.zeros(min(at_once, stop - first), *columns, dtype=torch.float64)
        for lazy in tensors:
            total += lazy.part(first, first + len(total)).load()
        yield total.div_(len(tensors)).float()
