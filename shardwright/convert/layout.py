"""How the rows of our tensors lie in another format's. One table serves both directions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.table import Link
from shardwright.parallel.placement import Matrices, declaration_of, placed_tensors

Shape = tuple[int, ...]


class Run(NamedTuple):
    """`length` rows from `at` of the tensor `ours` are those from `their_at` of `theirs`, once that is upright."""

    ours: str
    at: int
    theirs: str
    their_at: int
    length: int


class Layout(NamedTuple):
    runs: list[Run]
    ours: dict[str, Shape]
    theirs: dict[str, Shape]  # upright
    transposed: set[str]
    exact: set[str]  # ours that are no parameters, such as a router's bias, which must keep all their bits


def _template(name: str, model: ModelConfig) -> tuple[str, int]:
    """As a link spells it, and its `{n}`. The layers of MTP are numbered on after the model's."""
    if mtp := re.match(r"mtp_layers\.(\d+)\.", name):
        rest, number = name[mtp.end() :], model.num_layers + int(mtp[1])
        return _template(rest, model)[0] if rest.startswith("decoder.layers.") else f"mtp_layers.{{n}}.{rest}", number
    layer = re.match(r"decoder\.layers\.(\d+)", name)
    return ("decoder.layers.{n}" + name[layer.end() :], int(layer[1])) if layer else (name, 0)


def lay_out(model: ModelConfig, links: Sequence[Link]) -> Layout:
    """For a model that the family of `links` can express. Of two links for one tensor, the later counts."""
    from shardwright.models.language_model import without_memory  # here, since megatron-core takes seconds to import

    layout, by_name = Layout([], {}, {}, set(), set()), {link.ours: link for link in links}
    whole = without_memory(model)
    tensors, parameters = dict(placed_tensors(whole)), dict(whole.named_parameters())
    for ours, tensor in tensors.items():
        (template, number), (rows, *columns) = _template(ours, model), declaration_of(tensor).placement.shape
        link = by_name.get(template) or by_name[template.rpartition(".")[0]]
        weight = tensors.get(f"{ours.removesuffix('.bias')}.weight", tensor)  # whose rows a bias follows
        parts, groups, experts = declaration_of(weight).matrices or Matrices()
        for expert in range(experts):
            names = [name.format(n=number, e=expert) + template[len(link.ours) :] for name in link.theirs.split()]
            sizes = (groups, parts) if len(names) > 1 else (1, (rows // experts,))
            _add_rows(layout, ours, names, *sizes, tuple(columns))
            layout.transposed.update(names if link.transposed and columns else ())
        layout.exact.update([ours] * (ours not in parameters))
    return layout


def _add_rows(layout: Layout, ours: str, names: list[str], groups: int, parts: Shape, columns: Shape) -> None:
    def append(shapes: dict[str, Shape], name: str, rows: int) -> int:
        first = shapes.get(name, (0,))[0]
        shapes[name] = (first + rows, *columns)
        return first

    firsts = [append(layout.theirs, name, groups * rows) for name, rows in zip(names, parts, strict=True)]
    for group in range(groups):
        for name, first, rows in zip(names, firsts, parts, strict=True):
            layout.runs.append(Run(ours, append(layout.ours, ours, rows), name, first + group * rows, rows))
