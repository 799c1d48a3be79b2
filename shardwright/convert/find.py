"""Finding the weights that a user names. Nothing here imports torch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, TrainConfig
from shardwright.convert.extras import read_extras
from shardwright.convert.hf_config import CONFIG, model_of, read_config
from shardwright.convert.hub import download, download_settings, is_hub_name, revision_of
from shardwright.convert.megatron.family import MEGATRON
from shardwright.convert.megatron.folder import is_megatron, iteration_of, read_arguments
from shardwright.convert.retro_release import is_retro_release, read_release_config
from shardwright.data.storage import absolute
from shardwright.errors import UserError
from shardwright.files import read_json
from shardwright.stored.checkpoint import DESCRIPTION, FOLDER, Checkpoint, Counters, list_checkpoints, open_checkpoint
from shardwright.stored.extras import Extras
from shardwright.stored.stretches import read_stretches


def is_hugging_face(folder: Path) -> bool:
    is_another = (folder / DESCRIPTION).exists() or list_checkpoints(folder) or is_megatron(folder)
    return (folder / CONFIG).is_file() and not is_another


def is_foreign(folder: Path) -> bool:
    return is_megatron(folder) or is_hugging_face(folder)


def find_weights(source: str, run: Path | None = None) -> Checkpoint:
    """A run folder or a checkpoint. Megatron-LM's, or a Hugging Face folder or name, stands as one of weights only.

    A name means the revision from which the `run` in that folder has started before, if it has.
    """
    is_name = is_hub_name(source)
    path = download(source, _recorded_revision(run, source) if run else None) if is_name else Path(absolute(source))
    if is_megatron(path):
        model, context = model_of(read_arguments(iteration_of(path)), MEGATRON, str(path))
        config = Config(init_from=str(path), model=model, train=TrainConfig(seq_length=context))
        return Checkpoint(path, config, Counters(), {}, has_optimizer=False, extras=Extras(path.name, context))
    if is_hugging_face(path) and is_retro_release(path / CONFIG):
        config = replace(read_release_config(path / CONFIG), init_from=source if is_name else str(path))
        return Checkpoint(path, config, Counters(), {}, has_optimizer=False)
    if is_hugging_face(path):
        family, model, context = read_config(path / CONFIG)
        model, extras = _with_balancing(model, path), read_extras(path, source if is_name else None, context)
        config = Config(init_from=source if is_name else str(path), model=model, train=TrainConfig(seq_length=context))
        return Checkpoint(path, config, Counters(), {}, has_optimizer=False, family=family.name, extras=extras)
    if not list_checkpoints(path) and not (path / DESCRIPTION).exists():
        raise UserError(
            f"there is no checkpoint at {path}. Give a run folder, one of its {FOLDER}/step_*, a Hugging Face folder "
            f"with its {CONFIG}, a Hugging Face name as OWNER/NAME, or a checkpoint of Megatron-LM. One of NeMo comes "
            "in by way of Hugging Face: export it with its tools first."
        )
    return open_checkpoint(path)


def _recorded_revision(run: Path, name: str) -> str | None:
    first = next(iter(read_stretches(run)), {})
    is_from_there = first.get("checkpoint") and first.get("config", {}).get("init_from") == name
    return revision_of(Path(first["checkpoint"])) if is_from_there else None


def _with_balancing(model: ModelConfig, folder: Path) -> ModelConfig:
    """transformers' loss is a mean over the layers, and is the top-k when experts are even. Its default is 0.001."""
    weight = read_json(folder / CONFIG).get("router_aux_loss_coef", 0.001)
    if not model.moe_layers or model.moe_expert_bias or not isinstance(weight, int | float) or not weight > 0:
        return model
    return replace(model, moe_aux_loss_coeff=weight * model.moe_top_k / len(model.moe_layers))


def extras_of(checkpoint: Checkpoint) -> Extras:
    """With its own context. Version 1 stored none, so they come from the model that it names, if that is there."""
    extras, origin = checkpoint.extras, checkpoint.config.init_from
    if origin and extras == Extras():
        with suppress(UserError):
            name = origin if is_hub_name(origin) else None
            extras = Extras(name)
            folder = download_settings(name) if name else Path(origin)
            if is_hugging_face(folder):
                extras = read_extras(folder, name, read_config(folder / CONFIG)[2])
    return replace(extras, context=max(extras.context, checkpoint.config.train.seq_length))
