"""Opening a model's weights under our names, from our checkpoints, Megatron-LM's or a Hugging Face folder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from shardwright.conf.model_schema import RETRO_OPTIONS, ModelConfig
from shardwright.conf.schema import Config, RetrievalConfig
from shardwright.convert.find import checkpoint_extras, find_weights, is_hugging_face
from shardwright.convert.hf_config import CONFIG, read_config, without_mtp_layers
from shardwright.convert.hf_folder import read_weights
from shardwright.convert.megatron.folder import is_megatron, iteration_folder
from shardwright.convert.megatron.read import read_megatron
from shardwright.convert.merge import merged
from shardwright.convert.pinned import find_base
from shardwright.convert.rearrange import from_family
from shardwright.convert.retro_release import is_retro_release, read_release_config
from shardwright.convert.tensors import LazyTensor, check_tensors
from shardwright.convert.towers import has_tower, text_tensors
from shardwright.convert.weight_store import read_store
from shardwright.data.tokenizer import Tokenizer, has_any_tokenizer
from shardwright.errors import UserError
from shardwright.files import read_json
from shardwright.models.spec import ModelSpec, model_spec
from shardwright.parallel.placement import Piece
from shardwright.registry import RECIPES, require_plugins
from shardwright.store.url_path import AnyPath
from shardwright.stored.checkpoint import Checkpoint, Counters, open_checkpoint
from shardwright.stored.extras import Extras


@dataclass(frozen=True)
class StoredModel:
    """A model on disk, in any format: its description, its lazy tensors under our names, and its tokenizer."""

    checkpoint: Checkpoint
    tensors: dict[str, LazyTensor]
    tokenizer: Tokenizer
    chosen_context: int | None = None  # This is the value of --context.

    @property
    def model(self) -> ModelConfig:
        return self.checkpoint.config.model

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.model)

    @cached_property
    def extras(self) -> Extras:
        return checkpoint_extras(self.checkpoint)

    @property
    def context(self) -> int:
        """The sequence length that the model is made for."""
        trained_context = max(self.extras.context, _shortest_context(self.model))
        return self.model.max_position_embeddings or self.chosen_context or trained_context

    @property
    def is_from_transformers(self) -> bool:
        """True if transformers can load the model's folder."""
        return self.checkpoint.family is not None and is_hugging_face(self.checkpoint.path)

    def with_model(self, model: ModelConfig) -> "StoredModel":
        """Return a copy with other model options and the same tensors."""
        config = replace(self.checkpoint.config, model=model)
        return replace(self, checkpoint=replace(self.checkpoint, config=config))

    def without_mtp(self) -> "StoredModel":
        """Return a copy without the layers of multi-token prediction, which only help to train the rest."""
        tensors = {name: lazy for name, lazy in self.tensors.items() if not name.startswith("mtp_layers.")}
        return replace(self.with_model(without_mtp_layers(self.model)), tensors=tensors)

    def with_context(self, context: int) -> "StoredModel":
        """Return a copy whose exports declare this context length, or refuse one that the model cannot have."""
        if self.spec.retrieval_layers:
            raise UserError("--context does not apply to a retrieval model. Leave it out, or add --base.")
        positions = self.model.max_position_embeddings
        if positions and context != positions:
            raise UserError(f"this model has learned {positions:,} positions, which are its context. Omit --context.")
        shortest = _shortest_context(self.model)
        if context < shortest:
            raise UserError(f"--context must be above {shortest - 1}, for this model's RoPE scaling.")
        return replace(self, chosen_context=context)


def _shortest_context(model: ModelConfig) -> int:
    """Return the shortest context that transformers accepts with the model's RoPE scaling."""
    if not model.rotary_scaling_factor:
        return 1
    unscaled = model.rotary_original_max_positions
    shortest = {"llama3": unscaled + 1, "linear": 1, "yarn": round(unscaled * model.rotary_scaling_factor)}
    return shortest[model.rotary_scaling_type]


def open_model(source: str, base: bool = False) -> StoredModel:
    """Open a run folder, a checkpoint, or a Hugging Face folder or name. All is checked, and no weights are loaded.

    With `base`, the source must be a retrieval model, and the result is its transformer without the retrieval layers.
    That needs the recipe that trained it to be registered, as importing `shardwright.plugins` does for built-in ones.
    """
    checkpoint = find_weights(source)
    require_plugins(checkpoint.config, checkpoint.path)
    tensors = read_tensors(checkpoint.path)
    if base:
        checkpoint = _without_retrieval(checkpoint)
        tensors = {name: tensors[name] for name in _tensor_shapes(checkpoint.config.model) if name in tensors}
    if not has_any_tokenizer(str(checkpoint.path)):
        raise UserError(
            f"{source} has no tokenizer.json. Copy the model's into its folder; in transformers, a tokenizer's "
            "save_pretrained writes one."
        )
    tokenizer = checkpoint.load_tokenizer()
    vocab_size = checkpoint.config.model.vocab_size
    if vocab_size is None or tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"the tokenizer of {source} has {tokenizer.vocab_size} tokens, and the model {vocab_size}. Put the model's "
            "own tokenizer.json there."
        )
    return StoredModel(checkpoint, tensors, tokenizer)


def _without_retrieval(checkpoint: Checkpoint) -> Checkpoint:
    """Describe the base transformer of a retrieval model's checkpoint."""
    config = checkpoint.config
    if not model_spec(config.model).retrieval_layers:
        raise UserError(f"--base applies only to a retrieval model, and {checkpoint.path} is a transformer.")
    default_options = {name: getattr(ModelConfig, name) for name in ("arch", "layer_type", *RETRO_OPTIONS)}
    model = replace(config.model, **default_options)
    require_plugins(config, checkpoint.path, with_recipe=True)
    # A retrofit freezes its base, which has therefore had none of the run's steps.
    counters = checkpoint.counters if RECIPES.of(config).trains_all else Counters()
    config = replace(config, recipe=Config.recipe, recipe_options=None, model=model, retrieval=RetrievalConfig())
    return replace(checkpoint, config=config, counters=counters)


def _tensor_shapes(model: ModelConfig) -> Mapping[str, tuple[int, ...]]:
    from shardwright.models.language_model import tensor_shapes  # megatron-core takes seconds to import.

    return tensor_shapes(model)


def read_tensors(folder: AnyPath) -> dict[str, LazyTensor]:
    """Return the weights in a folder of any format, under our names."""
    if is_megatron(folder):
        return read_megatron(iteration_folder(folder), find_weights(str(folder)).config.model)
    if not is_hugging_face(folder):
        return _read_checkpoint(open_checkpoint(folder))
    if is_retro_release(folder / CONFIG):
        tensors = read_weights(folder)
        shapes = _tensor_shapes(read_release_config(folder / CONFIG).model)
        check_tensors(tensors, shapes, f"the weights in {folder} do not fit its {CONFIG}. Copy it again")
        return tensors
    family, model, _ = read_config(folder / CONFIG)
    tensors = read_weights(folder)
    if has_tower(read_json(folder / CONFIG)):
        tensors = text_tensors(tensors)
    return from_family(tensors, model, family, folder)


def _read_checkpoint(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """Return the weights of one of our checkpoints. LoRA's adapters are merged into their base."""
    tensors = read_store(checkpoint.path)
    if checkpoint.config.base is None:
        return tensors
    return merged(read_tensors(find_base(checkpoint)), tensors, checkpoint.config.model)


@torch.no_grad()
def fill(pieces: Iterable[Piece], tensors: Mapping[str, LazyTensor]) -> None:
    """Copy weights into a rank's pieces of them, reading only the rows that the pieces cover."""
    for piece in pieces:
        if piece.name not in tensors or tensors[piece.name].shape != piece.shape:
            raise UserError(f"the weights have no tensor {piece.name} of shape {piece.shape}. Copy them again.")
        rows, *columns = piece.slices
        row = 0
        for block in tensors[piece.name].rows(rows.start, rows.stop):
            piece.values[row : row + len(block)] = block[:, *columns]
            row += len(block)
