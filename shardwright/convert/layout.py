"""Working out where the rows of our tensors lie in a family's tensors. The result serves both import and export."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.table import Link
from shardwright.convert.tensors import Shape
from shardwright.parallel.placement import Matrices, declaration_of, placed_tensors


class RowCopy(NamedTuple):
    """Says that `length` rows of the tensor `target`, from `target_row` on, are those of `source` from `source_row`."""

    target: str
    target_row: int
    source: str
    source_row: int
    length: int

    def reversed(self) -> "RowCopy":
        return RowCopy(self.source, self.source_row, self.target, self.target_row, self.length)


@dataclass
class RowLayout:
    """How a model's tensors are made of a family's. The family's shapes and rows are those before any transposing."""

    copies: list[RowCopy] = field(default_factory=list)
    """The copies of an import, whose targets are our tensors."""
    our_shapes: dict[str, Shape] = field(default_factory=dict)
    their_shapes: dict[str, Shape] = field(default_factory=dict)
    their_transposed: set[str] = field(default_factory=set)
    """The tensors that the family stores as `[inputs, outputs]`."""
    their_reshapes: dict[str, Callable[..., Shape]] = field(default_factory=dict)
    """For the tensors that the family stores with further dimensions of size 1, the `reshape` of their links."""
    our_buffers: set[str] = field(default_factory=set)
    """Our tensors that are not parameters, such as a router's bias. An export must not round them."""

    def append_rows(
        self, our_name: str, their_names: list[str], part_rows: Sequence[int], groups: int, row_shape: Shape
    ) -> None:
        """Append rows to our tensor that consist of `groups` groups, each with `part_rows[i]` rows of the i-th part.

        The family has a part's rows of all groups together, and they are appended to the tensor `their_names[i]`.
        """
        their_starts = [
            _grow(self.their_shapes, their_name, groups * rows, row_shape)
            for their_name, rows in zip(their_names, part_rows, strict=True)
        ]
        for group in range(groups):
            for their_name, their_start, rows in zip(their_names, their_starts, part_rows, strict=True):
                our_start = _grow(self.our_shapes, our_name, rows, row_shape)
                self.copies.append(RowCopy(our_name, our_start, their_name, their_start + group * rows, rows))


def _grow(shapes: dict[str, Shape], name: str, rows: int, row_shape: Shape) -> int:
    """Add rows to the shape of a tensor, which may be new, and return the number of the first of them."""
    first_row = shapes[name][0] if name in shapes else 0
    shapes[name] = (first_row + rows, *row_shape)
    return first_row


def lay_out(model: ModelConfig, links: Sequence[Link]) -> RowLayout:
    """Apply a family's links to a model that the family can express. Of two links for one tensor, the later counts."""
    from shardwright.models.language_model import meta_model  # megatron-core takes seconds to import.

    links_by_name = {link.ours: link for link in links}
    module = meta_model(model)
    tensors = dict(placed_tensors(module))
    parameters = dict(module.named_parameters())
    layout = RowLayout()
    for our_name, tensor in tensors.items():
        template, layer = _name_template(our_name, model)
        # A link names either the tensor or its module. In the second case the suffix is .weight or .bias.
        link = links_by_name.get(template) or links_by_name[template.rpartition(".")[0]]
        suffix = template.removeprefix(link.ours)
        rows, *row_shape = declaration_of(tensor).placement.shape
        # A bias is divided like the rows of its weight.
        weight = tensors.get(f"{our_name.removesuffix('.bias')}.weight", tensor)
        matrices = declaration_of(weight).matrices or Matrices()
        for expert in range(matrices.experts):
            their_names = [name.format(n=layer, e=expert) + suffix for name in link.theirs.split()]
            if len(their_names) > 1:
                layout.append_rows(our_name, their_names, matrices.parts, matrices.groups, tuple(row_shape))
            else:
                layout.append_rows(our_name, their_names, [rows // matrices.experts], 1, tuple(row_shape))
            if link.transposed and row_shape:
                layout.their_transposed.update(their_names)
            if link.reshape:
                layout.their_reshapes |= dict.fromkeys(their_names, link.reshape)
        if our_name not in parameters:
            layout.our_buffers.add(our_name)
    return layout


def _name_template(name: str, model: ModelConfig) -> tuple[str, int]:
    """Return a tensor's name as a link spells it, and the layer number that `{n}` stands for.

    The MTP layers continue the numbering of the model's own layers, and their blocks use the same links.
    """
    if mtp_layer := re.fullmatch(r"mtp_layers\.(\d+)\.(.*)", name):
        layer = model.num_layers + int(mtp_layer[1])
        inner_name = mtp_layer[2]
        if inner_name.startswith("decoder.layers."):
            template, _ = _name_template(inner_name, model)
            return template, layer
        return "mtp_layers.{n}." + inner_name, layer
    if decoder_layer := re.fullmatch(r"decoder\.layers\.(\d+)(.*)", name):
        return "decoder.layers.{n}" + decoder_layer[2], int(decoder_layer[1])
    return name, 0
