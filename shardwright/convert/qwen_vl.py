"""Converting Qwen-VL between a Hugging Face folder and a MindSpore .ckpt."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import torch

from shardwright.convert.hf_folder import read_weights, write_weights
from shardwright.convert.mindspore_ckpt import read_ckpt, write_ckpt
from shardwright.convert.publish import published
from shardwright.convert.qwen_vl_table import NameMapping, language_mappings, vision_mappings
from shardwright.convert.tensors import LazyTensor, check_tensors, empty_mapped, with_progress
from shardwright.errors import UserError, refuse
from shardwright.files import read_json

DEFAULT_VISION_HEADS = 16
_IGNORED_BUFFERS = re.compile(r"transformer\.(h\.\d+\.attn\.)?(bias|masked_bias|rotary_emb\.inv_freq)")
# config.json may state these sizes. The names on the left are those that the table uses.
_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "vocab": "vocab_size",
    "blocks": "visual.layers",
    "width": "visual.width",
    "heads": "visual.heads",
}


class _NamedDimension(NamedTuple):
    """A dimension of a tensor in the table, which is `factor` times the size called `size_name`."""

    factor: int
    size_name: str


def folder_to_ckpt(
    folder: Path,
    path: Path,
    dtype: torch.dtype,
    vision_heads: int | None = None,
    fused_qkv: bool = False,
    vocab_multiple: int = 1,
) -> int:
    """Write or replace `path`, with the vocabulary padded to `vocab_multiple`, and return the number of tensors."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file to write.")
    stated_sizes = _read_stated_sizes(folder / "config.json")
    stated_heads = stated_sizes.get("heads")
    if vision_heads and stated_heads and vision_heads != stated_heads:
        raise UserError(
            f"--vit_num_head is {vision_heads}, but visual.heads in {folder / 'config.json'} is {stated_heads}. "
            "Leave the flag out."
        )
    vision_heads = vision_heads or stated_heads or DEFAULT_VISION_HEADS
    sources = {name: lazy for name, lazy in read_weights(folder).items() if not _IGNORED_BUFFERS.fullmatch(name)}
    mappings = _checked_mappings(folder, sources, stated_sizes, vision_heads, fused_qkv, is_mindspore=False)
    targets = to_mindspore(sources, mappings, vision_heads, vocab_multiple)
    with published(path, overwrite=True) as partial_path, with_progress(targets) as tracked:
        write_ckpt(partial_path, tracked, dtype)
    return len(targets)


def ckpt_to_folder(
    path: Path,
    folder: Path,
    dtype: torch.dtype | None = None,
    vision_heads: int | None = None,
    vocab_size: int | None = None,
) -> int:
    """Write a new folder of weights, with the vocabulary cut to `vocab_size`, and return the number of tensors."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give the .ckpt to read as --mindspore_ckpt_path.")
    targets = read_ckpt(path)
    vision_heads = vision_heads or DEFAULT_VISION_HEADS
    fused_qkv = any(name.endswith(".attention.w.weight") for name in targets)
    mappings = _checked_mappings(path, targets, {}, vision_heads, fused_qkv, is_mindspore=True)
    embedding = next(mapping for mapping in mappings if mapping.has_vocab_rows)
    stored_rows = targets[embedding.target].shape[0]
    if vocab_size and vocab_size > stored_rows:
        raise UserError(
            f"--vocab_size is {vocab_size}, but {path} has only {stored_rows} rows. Give the original model's."
        )
    sources = from_mindspore(targets, mappings, vision_heads, vocab_size)
    with published(folder) as partial_folder, with_progress(sources) as tracked:
        write_weights(partial_folder, tracked, dtype)
    return len(sources)


def to_mindspore(
    sources: Mapping[str, LazyTensor], mappings: list[NameMapping], vision_heads: int = 1, vocab_multiple: int = 1
) -> dict[str, LazyTensor]:
    """Turn Hugging Face's tensors into MindFormers'."""
    targets = {}
    for mapping in mappings:
        source = sources[mapping.source]
        rows = source.shape[0] // len(mapping.targets)
        padding = -rows % vocab_multiple if mapping.has_vocab_rows else 0
        shape = (rows + padding, *source.shape[1:])
        groups = vision_heads if mapping.by_head else 1
        for part, name in enumerate(mapping.targets):
            load = partial(_load_target, mapping, source, part, groups, padding)
            targets[name] = LazyTensor(shape[::-1] if mapping.transposed else shape, source.dtype, load)
    return targets


def _load_target(mapping: NameMapping, source: LazyTensor, part: int, groups: int, padding: int) -> torch.Tensor:
    """Load one part of a source whose rows are `[groups, parts, rows]`, and append `padding` rows of zeros."""
    tensor = source.load().unflatten(0, (groups, len(mapping.targets), -1))[:, part].flatten(0, 1)
    if padding:
        tensor = torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
    return tensor.T if mapping.transposed else tensor


def from_mindspore(
    targets: Mapping[str, LazyTensor], mappings: list[NameMapping], vision_heads: int = 1, vocab_size: int | None = None
) -> dict[str, LazyTensor]:
    """Turn MindFormers' tensors into Hugging Face's."""
    sources = {}
    for mapping in mappings:
        parts = [targets[name] for name in mapping.targets]
        part_rows, *row_shape = parts[0].shape[::-1] if mapping.transposed else parts[0].shape
        rows = vocab_size if vocab_size and mapping.has_vocab_rows else part_rows * len(parts)
        dtype = reduce(torch.promote_types, [part.dtype for part in parts])
        groups = vision_heads if mapping.by_head else 1
        load = partial(_load_source, mapping, parts, groups, rows, dtype)
        sources[mapping.source] = LazyTensor((rows, *row_shape), dtype, load)
    return sources


def _load_source(
    mapping: NameMapping, parts: list[LazyTensor], groups: int, rows: int, dtype: torch.dtype
) -> torch.Tensor:
    """Load a source of `rows` rows from its targets. This undoes `_load_target`."""
    if not mapping.parts:
        return parts[0].load().T if mapping.transposed else parts[0].load()[:rows]
    source = empty_mapped((rows, *parts[0].shape[1:]), dtype)
    part_views = source.unflatten(0, (groups, len(parts), -1)).unbind(1)
    for view, part in zip(part_views, parts, strict=True):
        view.copy_(part.load().unflatten(0, (groups, -1)))
    return source


def _read_stated_sizes(config_path: Path) -> dict[str, int]:
    """Read the sizes that config.json states, if there is such a file."""
    config = read_json(config_path) if config_path.exists() else {}
    if config.get("model_type", "qwen") != "qwen":
        raise UserError(
            f"{config_path} describes a {config['model_type']} model. "
            "This converter takes the first Qwen-VL, whose model_type is qwen."
        )
    if isinstance(config.get("visual"), dict):
        config |= {f"visual.{key}": value for key, value in config["visual"].items()}
    sizes = {size_name: config[key] for size_name, key in _CONFIG_KEYS.items() if key in config}
    problems = [
        f"{_CONFIG_KEYS[size_name]} is {size!r}"
        for size_name, size in sizes.items()
        if type(size) is not int or size < 1
    ]
    refuse(f"These must be whole numbers above 0 in {config_path}", problems)
    return sizes


def _checked_mappings(
    where: Path,
    tensors: Mapping[str, LazyTensor],
    stated_sizes: dict[str, int],
    vision_heads: int,
    fused_qkv: bool,
    is_mindspore: bool,
) -> list[NameMapping]:
    """Build the table for this model. `tensors` must be exactly its sources, or its targets if `is_mindspore`."""
    vision_prefix = "vision_encoder." if is_mindspore else "transformer.visual."
    if not any(name.startswith(vision_prefix) for name in tensors):
        raise UserError(f"{where} holds another architecture: it lacks Qwen-VL's vision encoder. Give a Qwen-VL.")
    num_layers = stated_sizes.get("layers") or _count_layers(tensors, r"transformer\.(?:h|layers)\.(\d+)\.")
    num_blocks = stated_sizes.get("blocks") or _count_layers(tensors, r"\.resblocks\.(\d+)\.")

    def table(projected: bool) -> list[NameMapping]:
        *language_model, output_layer = language_mappings(num_layers, fused_qkv)
        return [*language_model, *vision_mappings(num_blocks, projected), output_layer]

    sizes = _infer_sizes(tensors, _named_shapes(table(projected=True), is_mindspore)) | stated_sizes
    mappings = table(projected=sizes.get("width") != sizes.get("output"))
    # A size that no tensor has revealed stays a name, which equals no dimension.
    shapes = {
        name: [factor * sizes[size_name] if size_name in sizes else size_name for factor, size_name in dimensions]
        for name, dimensions in _named_shapes(mappings, is_mindspore).items()
    }
    check_tensors(tensors, shapes, f"{where} does not fit Qwen-VL. Give a whole, unquantized model")
    if sizes["width"] % vision_heads:
        raise UserError(
            f"{vision_heads} vision heads do not divide the {sizes['width']} rows of each of Q, K and V in {where}. "
            "Give the model's number of heads as --vit_num_head, or as visual.heads in config.json."
        )
    return mappings


def _count_layers(tensors: Mapping[str, LazyTensor], pattern: str) -> int:
    """Count the different layer numbers that `pattern` captures in the tensors' names."""
    matches = (re.search(pattern, name) for name in tensors)
    return len({match[1] for match in matches if match})


def _named_shapes(mappings: list[NameMapping], is_mindspore: bool) -> dict[str, list[_NamedDimension]]:
    """Return the shapes of the table's sources, or of its targets if `is_mindspore`."""
    shapes: dict[str, list[_NamedDimension]] = {}
    for mapping in mappings:
        terms = [term.rpartition("*") for term in mapping.shape.split()]
        dimensions = [_NamedDimension(int(factor or 1), size_name) for factor, _, size_name in terms]
        if is_mindspore:
            shapes |= dict.fromkeys(mapping.targets, dimensions)
        else:
            rows, *row_shape = dimensions[::-1] if mapping.transposed else dimensions
            shapes[mapping.source] = [rows._replace(factor=rows.factor * len(mapping.targets)), *row_shape]
    return shapes


def _infer_sizes(tensors: Mapping[str, LazyTensor], shapes: dict[str, list[_NamedDimension]]) -> dict[str, int]:
    """Infer the named sizes by a majority vote, so that a message blames the odd tensor and not all the others."""
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for name, dimensions in shapes.items():
        if name in tensors:
            for dimension, length in zip(dimensions, tensors[name].shape, strict=False):
                votes[dimension.size_name][length // dimension.factor] += 1
    return {size_name: max(counts, key=counts.__getitem__) for size_name, counts in votes.items()}
