"""A model's weights under our names, whether they lie in our checkpoint, Megatron-LM's or a Hugging Face folder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

import shardwright.models.builtin  # noqa: F401
from shardwright.conf.model_schema import RETRO_OPTIONS, ModelConfig
from shardwright.conf.schema import Config, RetrievalConfig
from shardwright.convert.find import extras_of, find_weights, is_hugging_face
from shardwright.convert.hf_config import CONFIG, read_config
from shardwright.convert.hf_folder import read_weights
from shardwright.convert.megatron.folder import is_megatron, iteration_of
from shardwright.convert.megatron.read import read_megatron
from shardwright.convert.rearrange import check_tensors, from_family
from shardwright.convert.retro_release import is_retro_release, read_release_config
from shardwright.convert.tensors import Lazy
from shardwright.convert.weight_store import read_store
from shardwright.data.tokenizer import Tokenizer, has_tokenizer
from shardwright.errors import UserError
from shardwright.parallel.placement import Piece
from shardwright.registry import RECIPES, require_plugins
from shardwright.stored.checkpoint import Checkpoint, Counters
from shardwright.stored.extras import Extras


@dataclass(frozen=True)
class StoredModel:
    checkpoint: Checkpoint
    tensors: dict[str, Lazy]
    tokenizer: Tokenizer
    chosen_context: int | None = None

    @property
    def model(self) -> ModelConfig:
        return self.checkpoint.config.model

    @cached_property
    def extras(self) -> Extras:
        return extras_of(self.checkpoint)

    @property
    def context(self) -> int:
        """The length that it is made for."""
        trained = max(self.extras.context, self._least_context)
        return self.model.max_position_embeddings or self.chosen_context or trained

    @property
    def _least_context(self) -> int:
        """transformers wants more than the length that a scaling starts from, and for YaRN its factor times that."""
        model, original = self.model, self.model.rotary_original_max_positions
        least = {"llama3": original + 1, "linear": 1, "yarn": round(original * (model.rotary_scaling_factor or 1))}
        return least[model.rotary_scaling_type] if model.rotary_scaling_factor else 1

    @property
    def is_from_transformers(self) -> bool:
        """Whether its folder is one that transformers loads."""
        return self.checkpoint.family is not None and is_hugging_face(self.checkpoint.path)

    def without_mtp(self) -> "StoredModel":
        """The layers of multi-token prediction only help to train the rest."""
        config = self.checkpoint.config
        model = replace(config.model, mtp_num_layers=0, mtp_loss_scaling_factor=ModelConfig.mtp_loss_scaling_factor)
        tensors = {name: lazy for name, lazy in self.tensors.items() if not name.startswith("mtp_layers.")}
        return replace(self, checkpoint=replace(self.checkpoint, config=replace(config, model=model)), tensors=tensors)

    def with_context(self, context: int) -> "StoredModel":
        if self.model.arch == "retro":
            raise UserError("--context does not apply to a retrieval model. Leave it out, or add --base.")
        if (learned := self.model.max_position_embeddings) and context != learned:
            raise UserError(f"this model has learned {learned:,} positions, which are its context. Omit --context.")
        if context < self._least_context:
            raise UserError(f"--context must be above {self._least_context - 1}, for this model's RoPE scaling.")
        return replace(self, chosen_context=context)


def open_model(source: str, base: bool = False) -> StoredModel:
    """A run folder, a checkpoint, or a Hugging Face folder or name. All is checked, and no weights are loaded.

    With `base`, it is a retrieval model, and this is the transformer that it is with retrieval off.
    """
    checkpoint = find_weights(source)
    require_plugins(checkpoint.config, checkpoint.path)
    tensors = read_tensors(checkpoint.path)
    if base:
        from shardwright.models.language_model import tensor_shapes  # megatron-core takes seconds to import

        checkpoint = _without_retrieval(checkpoint)
        tensors = {name: tensors[name] for name in tensor_shapes(checkpoint.config.model) if name in tensors}
    if not has_tokenizer(str(checkpoint.path)):
        raise UserError(
            f"{source} has no tokenizer.json. Copy the model's into its folder; in transformers, a tokenizer's "
            "save_pretrained writes one."
        )
    tokenizer, rows = checkpoint.load_tokenizer(), checkpoint.config.model.vocab_size
    if rows is None or tokenizer.vocab_size > rows:
        raise UserError(
            f"the tokenizer of {source} has {tokenizer.vocab_size} tokens, and the model {rows}. Put the model's "
            "own tokenizer.json there."
        )
    return StoredModel(checkpoint, tensors, tokenizer)


def _without_retrieval(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config
    if config.model.arch != "retro":
        raise UserError(f"--base applies only to a retrieval model, and {checkpoint.path} is a transformer.")
    model = replace(
        config.model, **{name: getattr(ModelConfig, name) for name in ("arch", "layer_type", *RETRO_OPTIONS)}
    )
    require_plugins(config, checkpoint.path, with_recipe=True)
    counters = checkpoint.counters if RECIPES.of(config).trains_all else Counters()  # a retrofit leaves its base alone
    config = replace(config, recipe=Config.recipe, recipe_options=None, model=model, retrieval=RetrievalConfig())
    return replace(checkpoint, config=config, counters=counters)


def _read_retro_release(folder: Path) -> dict[str, Lazy]:
    from shardwright.models.language_model import tensor_shapes  # here, since megatron-core takes seconds to import

    tensors, shapes = read_weights(folder), tensor_shapes(read_release_config(folder / CONFIG).model)
    check_tensors(tensors, shapes, f"the weights in {folder} do not fit its {CONFIG}. Copy it again")
    return tensors


def read_tensors(folder: Path) -> dict[str, Lazy]:
    if is_megatron(folder):
        return read_megatron(iteration_of(folder), find_weights(str(folder)).config.model)
    if not is_hugging_face(folder):
        return read_store(folder)
    if is_retro_release(folder / CONFIG):
        return _read_retro_release(folder)
    family, model, _ = read_config(folder / CONFIG)
    return from_family(read_weights(folder), model, family, folder)


@torch.no_grad()
def fill(pieces: Iterable[Piece], tensors: Mapping[str, Lazy]) -> None:
    """Read what the pieces cover, and no more."""
    for piece in pieces:
        if piece.name not in tensors or tensors[piece.name].shape != piece.shape:
            raise UserError(f"the weights have no tensor {piece.name} of shape {piece.shape}. Copy them again.")
        (rows, *columns), done = piece.slices, 0
        for block in tensors[piece.name].rows(rows.start, rows.stop):
            piece.values[done : done + len(block)] = block[:, *columns]
            done += len(block)
