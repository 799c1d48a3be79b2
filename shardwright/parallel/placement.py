"""The metadata of a parameter, and where a rank's elements lie in the whole tensor that a single process would have.

A layer gives each parameter a `Declaration`, whose `Placement` says which rows and columns this rank has under tensor
or expert parallelism. ZeRO-1 and FSDP shard that local tensor further, into flat ranges. `cut` turns such a range into
`Piece`s, which are rectangles of the whole tensor, like megatron-core's `ShardedTensor`s.

Initialization, checkpoints and the gradient norm all work on pieces, so none of them knows the parallel layout.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from shardwright.errors import UserError

# A piece has at most this many elements, or else one row. A rank that needs any part of a stored piece loads all of
# it, so this bounds the memory that it takes to load a checkpoint on another layout.
PIECE_ELEMENTS = 1 << 22


class Span(NamedTuple):
    """A run of `length` rows, which starts at row `local` of this rank's tensor and at row `whole` of the whole one."""

    local: int
    whole: int
    length: int


@dataclass(frozen=True)
class Placement:
    """One rank's part of a vector or matrix. A vector counts as one column. Rows that lie in no span are padding."""

    shape: tuple[int, ...]  # This is the shape of the whole tensor, without padding.
    rows: tuple[Span, ...]
    columns: int  # This rank has this many columns, from `first_column` on.
    first_column: int = 0
    # A copy repeats the elements of another tensor- or pipeline-parallel rank, and must not be counted a second time.
    is_copy: bool = False
    name: str | None = None  # A parameter that is tied to one with another name has the original's name here.

    def of_peer(self, distance: int) -> "Placement":
        """Return the placement on the rank that comes `distance` later among those that split the tensor evenly.

        `distance` may be negative. If the tensor is not split, this returns `self`, which a caller can test with `is`.
        """
        if self.columns < math.prod(self.shape[1:]):
            return replace(self, first_column=self.first_column + distance * self.columns)
        if sum(span.length for span in self.rows) < self.shape[0]:
            rows = tuple(span._replace(whole=span.whole + distance * span.length) for span in self.rows)
            return replace(self, rows=rows)
        return self


class Normal(NamedTuple):
    """Initial values from a normal distribution with a standard deviation of `model.init_method_std`.

    For a projection into the residual stream, that is divided by √(2 × layers).
    """

    is_projection: bool = False


# A parameter starts as random values, as a constant, or as the whole tensor that a function returns.
Init = Normal | float | Callable[[], torch.Tensor]


class Matrices(NamedTuple):
    """The logical matrices that a tensor stacks, such as the query, key and value projections.

    The tensor's rows are blocks of the sizes in `parts`, repeated for each group and each expert. One part of one
    expert, over all its groups, is one matrix. Without `parts`, each expert is one matrix.

    For example, a fused QKV weight has a group for each key-value head. Its parts are the rows of that group's query
    heads, of its key head and of its value head. Muon orthogonalizes the three matrices separately.
    """

    parts: tuple[int, ...] = ()
    groups: int = 1
    experts: int = 1

    def matches(self, rows: int) -> bool:
        """Tell whether these matrices add up to a tensor with that many rows."""
        rows_per_group, left_over = divmod(rows, self.groups * self.experts)
        return not left_over and sum(self.parts) in (0, rows_per_group)


@dataclass(frozen=True)
class Declaration:
    """All that initialization, optimizers and checkpoints know of a parameter. None of them interprets its name."""

    placement: Placement
    init: Init | None = None
    decay: bool = False
    matrices: Matrices | None = None  # A vector, an embedding, the output layer and a router have none.
    is_embedding: bool = False

    def scales_with_width(self, hidden_size: int) -> bool:
        """Tell whether this is a matrix whose fan-in grows with the hidden size, and so one that muP scales."""
        fan_in_grows = self.matrices is not None or self.placement.shape[1:] == (hidden_size,)
        return fan_in_grows and isinstance(self.init, Normal) and not self.is_embedding

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """The shapes of the whole tensor's logical matrices."""
        if self.matrices is None:
            return []
        rows, columns = self.placement.shape
        parts, groups, experts = self.matrices
        parts = parts or (rows // (groups * experts),)
        return [(part * groups, columns) for part in parts] * experts


@dataclass
class ParameterInfo:
    """Everything that we attach to a parameter. It is the tensor's attribute `shardwright`."""

    declaration: Declaration
    # If this is true, every tensor-parallel rank computes the whole gradient, so it needs no all-reduce. The ranks'
    # kernels may round differently, so `Pipeline` broadcasts the first rank's gradient.
    is_computed_alike: bool = False
    # The layers accumulate the gradient here, as in Megatron's `main_grad`, and give autograd none. See gradients.py.
    gradient_buffer: torch.Tensor | None = None
    # If this is true, the gradient comes from a linear layer's matmul, which can overwrite the buffer.
    has_matmul_gradient: bool = False
    # FSDP does not clear such a buffer. This flag, on the host, is true until the matmul has written it.
    is_unwritten: torch.Tensor | None = None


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
        """The index at which `values` lie in the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))


def declare(
    tensor: Any, placement: Placement, init: Init | None = None, decay: bool | None = None, **more_fields: Any
) -> None:
    """Attach a `Declaration` to a new parameter or buffer.

    By default a matrix starts as `Normal`, has weight decay, and is one logical matrix. A vector must give its `init`.
    """
    is_matrix = tensor.ndim > 1
    if init is None and is_matrix:
        init = Normal()
    if decay is None:
        decay = is_matrix
    matrices = more_fields.setdefault("matrices", Matrices() if is_matrix else None)
    if matrices and not (is_matrix and matrices.matches(placement.shape[0])):
        raise UserError(f"{matrices} does not describe the rows of a parameter of shape {placement.shape}.")
    tensor.shardwright = ParameterInfo(Declaration(placement, init, decay, **more_fields))


def redeclare(tensor: torch.Tensor, **changes: Any) -> None:
    """Change some fields of a tensor's declaration."""
    info = info_of(tensor)
    info.declaration = replace(info.declaration, **changes)


def find_info(tensor: torch.Tensor) -> ParameterInfo | None:
    """Return what we have attached to a tensor, or None if it has not been declared."""
    return getattr(tensor, "shardwright", None)


def info_of(tensor: torch.Tensor) -> ParameterInfo:
    """Return what we have attached to a parameter. It is a `UserError` if it has not been declared."""
    info = find_info(tensor)
    if info is None:
        raise UserError(
            f"a parameter of shape {tuple(tensor.shape)} has no placement: build it with a layer or "
            "with `replicated` from shardwright.parallel.layers"
        )
    return info


def declaration_of(tensor: torch.Tensor) -> Declaration:
    return info_of(tensor).declaration


def placement_of(tensor: torch.Tensor) -> Placement:
    return declaration_of(tensor).placement


def place_as_copy(parameter: torch.Tensor, original: str | None = None) -> None:
    """Declare that another rank holds the same elements, under the name `original` if that is given."""
    redeclare(parameter, placement=replace(placement_of(parameter), is_copy=True, name=original))


class Rectangle(NamedTuple):
    """A block of `rows` × `columns` elements that are contiguous in a rank's flattened tensor."""

    start: int  # This is an offset into the rank's flattened tensor.
    row: int  # This and `column` are offsets into the whole tensor.
    column: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


def rectangles(placement: Placement, elements: range) -> Iterator[Rectangle]:
    """Cover a range of a rank's flattened tensor with rectangles, leaving out the padding.

    A shard may begin and end in mid-row, so a span gives a part of a row, whole rows, and another part of a row.
    """
    width = placement.columns
    for span in placement.rows:
        start = max(elements.start, span.local * width)
        stop = min(elements.stop, (span.local + span.length) * width)
        while start < stop:
            row, column = divmod(start, width)
            if column or stop - start < width:
                rows = 1
                columns = min(width - column, stop - start)
            else:
                rows = min((stop - start) // width, max(PIECE_ELEMENTS // width, 1))
                columns = width
            yield Rectangle(start, span.whole + row - span.local, placement.first_column + column, rows, columns)
            start += rows * columns


def cut(name: str, declared: Declaration, flat: torch.Tensor, start: int = 0) -> Iterator[Piece]:
    """Cut `flat` into pieces, which are views of it. It is this rank's flattened tensor from element `start` on."""
    placement = declared.placement
    dimensions = len(placement.shape)
    for rectangle in rectangles(placement, range(start, start + flat.numel())):
        shape = (rectangle.rows, rectangle.columns)[:dimensions]
        offsets = (rectangle.row, rectangle.column)[:dimensions]
        first = rectangle.start - start
        values = flat[first : first + rectangle.size].view(shape)
        yield Piece(placement.name or name, placement.shape, offsets, values, placement.is_copy, declared)


def placed_tensors(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield by name what a checkpoint holds of `module`: its parameters, and those buffers that have been declared."""
    yield from module.named_parameters(prefix)
    for name, buffer in module.named_buffers(prefix):
        if find_info(buffer) is not None:
            yield name, buffer


def pieces_of(module: torch.nn.Module, prefix: str = "") -> Iterator[Piece]:
    """Yield the pieces of all tensors that this rank holds of `module`."""
    for name, tensor in placed_tensors(module, prefix):
        yield from cut(name, declaration_of(tensor), tensor.detach().view(-1))
