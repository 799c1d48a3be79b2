"""A retrieval model as safetensors under our own names. No other library has this architecture. No torch here."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.errors import UserError, refuse
from shardwright.files import parse_versioned, read_json
from shardwright.models.checks import model_problems
from shardwright.registry import require_plugins

MODEL_TYPE, FORMAT, VERSION = "shardwright-retro", "shardwright retrieval model", 1


def is_retro_release(path: Path) -> bool:
    return read_json(path).get("model_type") == MODEL_TYPE


def release_config(config: Config) -> dict[str, Any]:
    """All that the weights need, and nothing of the machine that trained them."""
    kept = {
        "plugins": config.plugins,
        "model": asdict(config.model),
        "retrieval": {"neighbors": config.retrieval.neighbors},
        "train": {"seq_length": config.train.seq_length},
    }
    return {"model_type": MODEL_TYPE, "format": FORMAT, "version": VERSION, "config": kept}


def read_release_config(path: Path) -> Config:
    stored = parse_versioned(path.read_bytes(), path, FORMAT, VERSION)
    try:
        config = parse(Config, stored["config"])
    except (KeyError, TypeError, AttributeError, UserError) as error:
        raise UserError(f"{path} is damaged, or from a later release: {error}") from None
    require_plugins(config, path.parent)
    refuse(f"{path} describes no valid model", list(model_problems(config.model, ParallelConfig())))
    return config
