"""What a parameter declares of itself, and where a rank's elements lie in the whole, layout-free tensor.

First weights, checkpoints and the gradient norm all work on `Piece`s, so none of them knows the layout.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from shardwright.errors import UserError

# A reader loads a stored piece whole, so this bounds its memory on any other layout.
PIECE_ELEMENTS = 1 << 22


class Span(NamedTuple):
    """`length` rows from row `local` of this rank's tensor are the rows from `whole` of the whole one."""

    local: int
    whole: int
    length: int


@dataclass(frozen=True)
class Placement:
    """One rank's part of a vector or matrix. A vector counts as one column. Rows in no span are padding."""

    shape: tuple[int, ...]  # of the whole tensor, without padding
    rows: tuple[Span, ...]
    columns: int  # how many this rank has
    first_column: int = 0
    is_copy: bool = False  # another tensor or pipeline rank has the same elements, and speaks for them
    name: str | None = None  # of the original, where a parameter is tied to one with another name

    def moved(self, ranks: int) -> "Placement":
        """That of the rank which comes so many later among those that split the tensor evenly."""
        if self.columns < math.prod(self.shape[1:]):
            return replace(self, first_column=self.first_column + ranks * self.columns)
        if sum(span.length for span in self.rows) < self.shape[0]:
            return replace(self, rows=tuple(s._replace(whole=s.whole + ranks * s.length) for s in self.rows))
        return self


class Normal(NamedTuple):
    """N(0, `model.init_method_std`), or for a projection into the residual stream that over √(2 × layers)."""

    is_projection: bool = False


Init = Normal | float | Callable[[], torch.Tensor]  # the last gives the whole tensor


class Matrices(NamedTuple):
    """The logical matrices in a tensor: its rows are `parts`, and then the same again for each group and expert.

    Each part of an expert, over all its groups, is one matrix. Without `parts`, an expert is one.
    """

    parts: tuple[int, ...] = ()
    groups: int = 1
    experts: int = 1

    def fill(self, rows: int) -> bool:
        each, left_over = divmod(rows, self.groups * self.experts)
        return not left_over and each == (sum(self.parts) or each)


@dataclass(frozen=True)
class Declaration:
    """All that first weights, optimizers and checkpoints know of a parameter. None of them reads its name."""

    placement: Placement
    init: Init | None = None
    decay: bool = False
    matrices: Matrices | None = None  # a vector, an embedding, the output layer and a router have none
    is_embedding: bool = False

    def reads(self, hidden_size: int) -> bool:
        """Whether it is a matrix whose inputs grow in number with the hidden size, and so one that muP scales."""
        fits = self.matrices is not None or self.placement.shape[1:] == (hidden_size,)
        return fits and isinstance(self.init, Normal) and not self.is_embedding

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """Of the whole tensor's logical matrices."""
        if self.matrices is None:
            return []
        (rows, columns), (parts, groups, experts) = self.placement.shape, self.matrices
        return [(part * groups, columns) for part in parts or [rows // (groups * experts)]] * experts


@dataclass(frozen=True)
class Piece:
    """A rectangle of the whole tensor `name`, as a view of this rank's memory."""

    name: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: torch.Tensor
    is_copy: bool
    declared: Declaration | None = None

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where `values` lie in the whole tensor."""
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))


def declare(
    tensor: Any, placement: Placement, init: Init | None = None, decay: bool | None = None, **more: Any
) -> None:
    """By default a matrix starts as `Normal`, decays, and is one logical matrix. A vector has to give its `init`."""
    is_matrix = tensor.ndim > 1
    init = Normal() if init is None and is_matrix else init
    matrices = more.setdefault("matrices", Matrices() if is_matrix else None)
    if matrices and not (is_matrix and matrices.fill(placement.shape[0])):
        raise UserError(f"{matrices} does not describe the rows of a parameter of shape {placement.shape}.")
    tensor.declaration = Declaration(placement, init, is_matrix if decay is None else decay, **more)


def redeclare(tensor: Any, **changes: Any) -> None:
    tensor.declaration = replace(declaration_of(tensor), **changes)


def declaration_of(tensor: Any) -> Declaration:
    if not hasattr(tensor, "declaration"):
        raise UserError(
            f"a parameter of shape {tuple(tensor.shape)} has no placement: build it with a layer or "
            "with `replicated` from shardwright.parallel.layers"
        )
    return tensor.declaration


def placement_of(tensor: torch.Tensor) -> Placement:
    return declaration_of(tensor).placement


def place_as_copy(parameter: torch.Tensor, original: str | None = None) -> None:
    redeclare(parameter, placement=replace(placement_of(parameter), is_copy=True, name=original))


class Rectangle(NamedTuple):
    """`rows` × `columns` elements that follow each other from `at` in a rank's flattened tensor."""

    at: int
    row: int  # in the whole tensor
    column: int
    rows: int
    columns: int


def rectangles(placement: Placement, elements: range) -> Iterator[Rectangle]:
    """Sharding splits in mid-row, so a span gives a part of a row, whole rows, and a part."""
    width = placement.columns
    for span in placement.rows:
        at, end = max(elements.start, span.local * width), min(elements.stop, (span.local + span.length) * width)
        while at < end:
            row, column = divmod(at, width)
            if column or end - at < width:
                size = 1, min(width - column, end - at)
            else:
                size = min((end - at) // width, max(PIECE_ELEMENTS // width, 1)), width
            yield Rectangle(at, span.whole + row - span.local, placement.first_column + column, *size)
            at += size[0] * size[1]


def cut(name: str, declared: Declaration, flat: torch.Tensor, start: int = 0) -> Iterator[Piece]:
    """Cut `flat`, the elements from `start` of this rank's flattened tensor, into pieces."""
    placement = declared.placement
    name, dimensions = placement.name or name, len(placement.shape)
    for at, row, column, *size in rectangles(placement, range(start, start + flat.numel())):
        values = flat[at - start :][: size[0] * size[1]].view(size[:dimensions])
        yield Piece(name, placement.shape, (row, column)[:dimensions], values, placement.is_copy, declared)


def placed_tensors(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """What a checkpoint holds of `module`: its parameters, and those buffers that have a placement."""
    yield from module.named_parameters(prefix)
    yield from ((name, buffer) for name, buffer in module.named_buffers(prefix) if hasattr(buffer, "declaration"))


def pieces_of(module: torch.nn.Module, prefix: str = "") -> Iterator[Piece]:
    """All that this rank holds of `module`."""
    for name, tensor in placed_tensors(module, prefix):
        yield from cut(name, declaration_of(tensor), tensor.detach().view(-1))
