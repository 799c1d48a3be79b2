"""Renaming and rearranging tensors between our model and a family's. No data moves until rows are read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce

import torch

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families import Family
from shardwright.convert.layout import RowCopy, RowLayout, lay_out
from shardwright.convert.tensors import LazyTensor, Shape, check_tensors
from shardwright.errors import UserError
from shardwright.store.url_path import AnyPath

_ROWS_COMPARED_AT_ONCE = 1024


def to_family(
    ours: Mapping[str, LazyTensor], model: ModelConfig, family: Family, where: AnyPath
) -> dict[str, LazyTensor]:
    """Turn our tensors into those that the family's files hold. Errors name `where` as their source."""
    layout = lay_out(model, family.links)
    check_tensors(ours, layout.our_shapes, f"{where} does not hold the model that it describes. Copy it again")
    copies = [copy.reversed() for copy in layout.copies]
    their_buffers = {copy.target for copy in copies if copy.source in layout.our_buffers}
    theirs = assemble(layout.their_shapes, copies, ours, their_buffers)
    return _as_in_files(theirs, layout, model, family)


def from_family(
    theirs: Mapping[str, LazyTensor],
    model: ModelConfig,
    family: Family,
    where: AnyPath,
    config_name: str = "config.json",
) -> dict[str, LazyTensor]:
    """Turn the tensors of a family's files into ours. Errors name `where` and the `config_name` that it has."""
    layout = lay_out(model, family.links)
    output_name = _their_weight_name("output", family)
    embedding_name = _their_weight_name("embedding.words", family)
    if not any(name.startswith(family.prefix) for name in theirs):
        theirs = {name if name == output_name else family.prefix + name: lazy for name, lazy in theirs.items()}
    theirs = family.respelling(_without_ignored(theirs, family), model)
    tied_output = theirs.pop(output_name, None) if model.share_embeddings_and_output_weights else None
    check_tensors(
        theirs,
        _shapes_in_files(layout, model, family),
        f"the weights in {where} do not fit its {config_name}. Give a whole, unquantized model",
    )
    if tied_output is not None and not _are_equal(tied_output, theirs[embedding_name]):
        raise UserError(
            f"{output_name} in {where} differs from {embedding_name}, to which config.json ties it. Set "
            "tie_word_embeddings to false there, or remove the tensor."
        )
    theirs = _apply_transposes(family.unpacking(theirs, model), layout)
    theirs |= {name: theirs[name].reshaped(layout.their_shapes[name]) for name in layout.their_reshapes}
    return assemble(layout.our_shapes, layout.copies, theirs, layout.our_buffers)


def _as_in_files(
    tensors: Mapping[str, LazyTensor], layout: RowLayout, model: ModelConfig, family: Family
) -> dict[str, LazyTensor]:
    """Turn the tensors that the family's links name into those that its files hold."""
    stored = _apply_transposes(tensors, layout)
    stored |= {
        name: stored[name].reshaped(reshape(*stored[name].shape)) for name, reshape in layout.their_reshapes.items()
    }
    return family.packing(stored, model)


def _their_weight_name(our_module: str, family: Family) -> str:
    return next(f"{link.theirs}.weight" for link in family.links if link.ours == our_module)


def _without_ignored(tensors: Mapping[str, LazyTensor], family: Family) -> dict[str, LazyTensor]:
    return {name: lazy for name, lazy in tensors.items() if not re.fullmatch(family.buffers, name)}


def _apply_transposes(tensors: Mapping[str, LazyTensor], layout: RowLayout) -> dict[str, LazyTensor]:
    """Transpose those of the family's tensors that it stores transposed. Doing so again undoes it."""
    return {name: lazy.transposed() if name in layout.their_transposed else lazy for name, lazy in tensors.items()}


def _shapes_in_files(layout: RowLayout, model: ModelConfig, family: Family) -> dict[str, Shape]:
    """Return the shapes that the family's files must hold, found by exporting tensors that are never loaded."""
    packed = _as_in_files(blank_tensors(layout), layout, model, family)
    return {name: lazy.shape for name, lazy in _without_ignored(packed, family).items()}


def blank_tensors(layout: RowLayout) -> dict[str, LazyTensor]:
    """Return the tensors that the family's links name, with their shapes and without values."""
    return {
        name: LazyTensor(shape, torch.float32, partial(torch.empty, shape))
        for name, shape in layout.their_shapes.items()
    }


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Compare two tensors. They are mapped anew for every block of rows, so that little of them is in memory."""
    if first.shape != second.shape:
        return False
    for start in range(0, first.shape[0], _ROWS_COMPARED_AT_ONCE):
        rows = slice(start, start + _ROWS_COMPARED_AT_ONCE)
        if not torch.equal(first.load()[rows], second.load()[rows]):
            return False
    return True


def assemble(
    shapes: Mapping[str, Shape], copies: list[RowCopy], sources: Mapping[str, LazyTensor], buffers: set[str]
) -> dict[str, LazyTensor]:
    """Build the targets of `copies`, which have these `shapes`, from their sources. `buffers` keep their dtype."""
    copies_by_target: dict[str, list[RowCopy]] = defaultdict(list)
    for copy in sorted(copies, key=lambda copy: copy.target_row):
        copies_by_target[copy.target].append(copy)
    targets = {}
    for name, shape in shapes.items():
        dtype = reduce(torch.promote_types, {sources[copy.source].dtype for copy in copies_by_target[name]})
        lazy = LazyTensor.of_rows(shape, dtype, partial(_read_rows, copies_by_target[name], sources, dtype))
        targets[name] = replace(lazy, keeps_dtype=name in buffers)
    return targets


def _read_rows(
    copies: list[RowCopy], sources: Mapping[str, LazyTensor], dtype: torch.dtype, start: int, stop: int
) -> Iterator[torch.Tensor]:
    """Yield the rows from `start` to `stop` of the tensor that `copies` fill, in that order."""
    for copy in copies:
        overlap_start = max(start, copy.target_row)
        overlap_stop = min(stop, copy.target_row + copy.length)
        shift = copy.source_row - copy.target_row
        if overlap_start < overlap_stop:
            for block in sources[copy.source].rows(overlap_start + shift, overlap_stop + shift):
                yield block.to(dtype)
