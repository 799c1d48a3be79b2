"""The config.json of a released retrieval model. This module does not import torch.

No other library has this architecture, so the release holds safetensors under our own names.
"""

from dataclasses import asdict
from typing import Any

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.errors import UserError, refuse
from shardwright.files import parse_versioned, read_json
from shardwright.models.checks import model_problems
from shardwright.registry import require_plugins
from shardwright.store.url_path import AnyPath

MODEL_TYPE = "shardwright-retro"
FORMAT = "shardwright retrieval model"
VERSION = 1


def is_retro_release(config_path: AnyPath) -> bool:
    return read_json(config_path).get("model_type") == MODEL_TYPE


def release_config(config: Config) -> dict[str, Any]:
    """Build the release's config.json, with all that the weights need and nothing of the machine that trained them."""
    kept = {
        "plugins": config.plugins,
        "model": asdict(config.model),
        "retrieval": {"neighbors": config.retrieval.neighbors},
        "train": {"seq_length": config.train.seq_length},
    }
    return {"model_type": MODEL_TYPE, "format": FORMAT, "version": VERSION, "config": kept}


def read_release_config(path: AnyPath) -> Config:
    """Read and check the config.json of a release."""
    stored = parse_versioned(path.read_bytes(), path, FORMAT, VERSION)
    try:
        config = parse(Config, stored["config"])
    except (KeyError, TypeError, AttributeError, UserError) as error:
        raise UserError(f"{path} is damaged, or from a later release: {error}") from None
    require_plugins(config, path.parent)
    refuse(f"{path} describes no valid model", list(model_problems(config.model, ParallelConfig())))
    return config
