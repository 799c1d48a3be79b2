"""Finding the weights that a user names, and describing them as a checkpoint. This module does not import torch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, TrainConfig
from shardwright.convert.extras import read_extras
from shardwright.convert.hf_config import CONFIG, parse_config, read_config
from shardwright.convert.hub import download, download_settings, is_hub_name, revision_of
from shardwright.convert.megatron.family import MEGATRON
from shardwright.convert.megatron.folder import is_megatron, iteration_folder, read_arguments
from shardwright.convert.retro_release import is_retro_release, read_release_config
from shardwright.convert.towers import text_config
from shardwright.data.storage import absolute
from shardwright.errors import UserError
from shardwright.files import read_json
from shardwright.models.spec import model_spec
from shardwright.store.url_path import AnyPath, path_of
from shardwright.stored.checkpoint import DESCRIPTION, FOLDER, Checkpoint, Counters, newest_checkpoint, open_checkpoint
from shardwright.stored.extras import Extras
from shardwright.stored.migrations.exports import stored_extras
from shardwright.stored.stretches import read_stretches

_DEFAULT_ROUTER_AUX_LOSS_COEF = 0.001  # This is the default in transformers.


def _is_shardwright(folder: AnyPath) -> bool:
    """Tell whether a folder is one of our checkpoints, or a run folder that has one."""
    return (folder / DESCRIPTION).exists() or bool(newest_checkpoint(folder))


def is_hugging_face(folder: AnyPath) -> bool:
    return (folder / CONFIG).is_file() and not _is_shardwright(folder) and not is_megatron(folder)


def is_foreign(folder: AnyPath) -> bool:
    """Tell whether a folder holds weights in Megatron-LM's or Hugging Face's format."""
    return is_megatron(folder) or is_hugging_face(folder)


def find_weights(source: str, run: AnyPath | None = None) -> Checkpoint:
    """Open a run folder, a checkpoint of ours or of Megatron-LM, or a Hugging Face folder or name.

    A model in a foreign format is described as a checkpoint without optimizer state. If the run in the folder `run`
    has started from the same Hugging Face name before, the name means the revision that it used then. A LoRA run is
    described as the model that merging its adapters gives.
    """
    hub_name = source if is_hub_name(source) else None
    path: AnyPath
    if hub_name:
        revision = _recorded_revision(run, hub_name) if run else None
        path = download(hub_name, revision)
    else:
        path = path_of(absolute(str(path_of(source))))
    if is_megatron(path):
        return _megatron_checkpoint(path)
    if is_hugging_face(path):
        return _hugging_face_checkpoint(path, hub_name)
    if not _is_shardwright(path):
        raise UserError(
            f"there is no checkpoint at {path}. Give a run folder, one of its {FOLDER}/step_*, a Hugging Face folder "
            f"with its {CONFIG}, a Hugging Face name as OWNER/NAME, or a checkpoint of Megatron-LM. One of NeMo comes "
            "in by way of Hugging Face: export it with its tools first."
        )
    checkpoint = open_checkpoint(path)
    return replace(checkpoint, config=checkpoint.config.merged())


def _recorded_revision(run: AnyPath, hub_name: str) -> str | None:
    """Return the revision of `hub_name` from which the run first started, if it did."""
    first_start = next(iter(read_stretches(run)), {})
    if first_start.get("checkpoint") and first_start.get("config", {}).get("init_from") == hub_name:
        return revision_of(Path(first_start["checkpoint"]))
    return None


def _megatron_checkpoint(folder: AnyPath) -> Checkpoint:
    _, model, context = parse_config(read_arguments(iteration_folder(folder)), MEGATRON, str(folder))
    config = Config(init_from=str(folder), model=model, train=TrainConfig(seq_length=context))
    extras = Extras(base_model=folder.name, context=context)
    return Checkpoint(folder, config, Counters(), data={}, has_optimizer=False, extras=extras)


def _hugging_face_checkpoint(folder: AnyPath, hub_name: str | None) -> Checkpoint:
    init_from = hub_name or str(folder)
    if is_retro_release(folder / CONFIG):
        config = replace(read_release_config(folder / CONFIG), init_from=init_from)
        return Checkpoint(folder, config, Counters(), data={}, has_optimizer=False)
    family, model, context = read_config(folder / CONFIG)
    config = Config(init_from=init_from, model=_with_aux_loss(model, folder), train=TrainConfig(seq_length=context))
    extras = read_extras(folder, hub_name, context)
    return Checkpoint(folder, config, Counters(), data={}, has_optimizer=False, family=family.name, extras=extras)


def _with_aux_loss(model: ModelConfig, folder: AnyPath) -> ModelConfig:
    """Give an MoE model the load-balancing loss that its config.json asks for.

    transformers' loss is a mean over the layers, and equals top-k when the experts are evenly loaded, so its
    coefficient is rescaled.
    """
    coefficient = text_config(read_json(folder / CONFIG)).get("router_aux_loss_coef", _DEFAULT_ROUTER_AUX_LOSS_COEF)
    num_moe_layers = len(model_spec(model).moe_layers)
    is_positive = isinstance(coefficient, int | float) and coefficient > 0
    if not num_moe_layers or model.moe_expert_bias or not is_positive:
        return model
    return replace(model, moe_aux_loss_coeff=coefficient * model.moe_top_k / num_moe_layers)


def checkpoint_extras(checkpoint: Checkpoint) -> Extras:
    """Return a checkpoint's extras, with a context that is at least its own sequence length."""
    extras = stored_extras(checkpoint, _extras_if_available)
    return replace(extras, context=max(extras.context, checkpoint.config.train.seq_length))


def _extras_if_available(source: str) -> Extras:
    """Read the extras of a Hugging Face folder or name, without its weights. If it is gone, keep only the name."""
    hub_name = source if is_hub_name(source) else None
    with suppress(UserError):
        folder = download_settings(hub_name) if hub_name else path_of(source)
        if is_hugging_face(folder):
            return read_extras(folder, hub_name, read_config(folder / CONFIG).context)
    return Extras(base_model=hub_name)
