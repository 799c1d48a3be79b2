"""Tensors from our names to a family's, and back. No data moves until rows are read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families import Family
from shardwright.convert.layout import Layout, Run, Shape, lay_out
from shardwright.convert.tensors import Lazy, first_few
from shardwright.errors import UserError, refuse

_ROWS_COMPARED = 1024


def to_family(ours: Mapping[str, Lazy], model: ModelConfig, family: Family, where: Path) -> dict[str, Lazy]:
    layout = lay_out(model, family.links)
    check_tensors(ours, layout.ours, f"{where} does not hold the model that it describes. Copy it again")
    backwards = [Run(run.theirs, run.their_at, run.ours, run.at, run.length) for run in layout.runs]
    theirs = _gathered(layout.theirs, backwards, ours, {run.theirs for run in layout.runs if run.ours in layout.exact})
    return family.packing(_turned(theirs, layout), model)


def _turned(tensors: Mapping[str, Lazy], layout: Layout) -> dict[str, Lazy]:
    return {name: lazy.transposed() if name in layout.transposed else lazy for name, lazy in tensors.items()}


def from_family(
    theirs: Mapping[str, Lazy], model: ModelConfig, family: Family, where: Path, settings: str = "config.json"
) -> dict[str, Lazy]:
    layout = lay_out(model, family.links)
    head, words = (
        f"{link.theirs}.weight" for ours in ("output", "embedding.words") for link in family.links if link.ours == ours
    )
    prefix = "" if any(name.startswith(family.prefix) for name in theirs) else family.prefix
    theirs = {name if name == head else prefix + name: lazy for name, lazy in theirs.items()}
    theirs = {name: lazy for name, lazy in theirs.items() if not re.fullmatch(family.buffers, name)}
    copy = theirs.pop(head, None) if model.share_embeddings_and_output_weights else None
    blanks = {name: Lazy(shape, torch.float32, partial(torch.empty, shape)) for name, shape in layout.theirs.items()}
    blanks = family.packing(_turned(blanks, layout), model)
    shapes = {name: lazy.shape for name, lazy in blanks.items() if not re.fullmatch(family.buffers, name)}
    check_tensors(theirs, shapes, f"the weights in {where} do not fit its {settings}. Give a whole, unquantized model")
    if copy is not None and not _are_equal(copy, theirs[words]):
        raise UserError(
            f"{head} in {where} differs from {words}, to which config.json ties it. Set tie_word_embeddings to "
            "false there, or remove the tensor."
        )
    return _gathered(layout.ours, layout.runs, _turned(family.unpacking(theirs, model), layout), layout.exact)


def check_tensors(tensors: Mapping[str, Lazy], shapes: Mapping[str, Shape], heading: str) -> None:
    misfits = []
    for name, lazy in tensors.items():
        if lazy.shape != shapes.get(name, lazy.shape):
            misfits.append(f"{name} has shape {list(lazy.shape)}, not {list(shapes[name])}")
        elif name in shapes and not lazy.dtype.is_floating_point:
            misfits.append(f"{name} is {lazy.dtype}, not floating-point")
    missing = [f"{name} is missing" for name in shapes if name not in tensors]
    unknown = [f"{name} is unknown" for name in tensors if name not in shapes]
    refuse(heading, first_few(missing) + first_few(unknown) + first_few(misfits))


def _are_equal(one: Lazy, other: Lazy) -> bool:
    parts = [slice(first, first + _ROWS_COMPARED) for first in range(0, other.shape[0], _ROWS_COMPARED)]
    return one.shape == other.shape and all(torch.equal(one.load()[part], other.load()[part]) for part in parts)


def _gathered(
    shapes: Mapping[str, Shape], runs: list[Run], sources: Mapping[str, Lazy], exact: set[str]
) -> dict[str, Lazy]:
    """The first side of `runs`, from the second."""
    by_name: dict[str, list[Run]] = defaultdict(list)
    for run in sorted(runs):
        by_name[run.ours].append(run)
    tensors = {}
    for name, shape in shapes.items():
        dtype = reduce(torch.promote_types, {sources[run.theirs].dtype for run in by_name[name]})
        tensors[name] = replace(
            Lazy.of_rows(shape, dtype, partial(_rows, by_name[name], sources, dtype)), is_exact=name in exact
        )
    return tensors


def _rows(
    runs: list[Run], sources: Mapping[str, Lazy], dtype: torch.dtype, start: int, stop: int
) -> Iterator[torch.Tensor]:
    for run in runs:
        first, last, shift = max(start, run.at), min(stop, run.at + run.length), run.their_at - run.at
        if first < last:
            yield from (block.to(dtype) for block in sources[run.theirs].rows(first + shift, last + shift))
