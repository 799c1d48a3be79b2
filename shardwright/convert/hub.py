"""Downloading a model by its Hugging Face name. This module does not import torch."""

import re
from functools import cache
from pathlib import Path

from shardwright.convert.hf_config import CONFIG, read_config
from shardwright.errors import UserError
from shardwright.store.url_path import AnyPath

_SETTINGS_FILES = (
    CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# These patterns of weight files are in order of preference, each with the name of its index.
_WEIGHT_FILES = {
    "model*.safetensors": "model.safetensors.index.json",
    "pytorch_model*.bin": "pytorch_model.bin.index.json",
}


def is_hub_name(source: str) -> bool:
    """Tell whether `source` is a Hugging Face name, of the form OWNER/NAME.

    It is a path if a folder OWNER exists, so that a typo in runs/NAME does not cause a request to a server.
    """
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not Path(source).parent.exists()


def revision_of(folder: AnyPath) -> str | None:
    """Return the commit that a folder in Hugging Face's cache holds, or None for any other folder."""
    is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.name if is_snapshot else None


@cache
def download(name: str, revision: str | None = None) -> Path:
    """Download a model into Hugging Face's cache, and return its folder.

    No code is downloaded, and neither are the weights of a model whose config we refuse.
    """
    folder = download_settings(name, revision)
    if not (folder / CONFIG).exists():
        raise UserError(f"{name} on Hugging Face has no {CONFIG}. Give a model in the format of transformers.")
    read_config(folder / CONFIG)
    for pattern, index in _WEIGHT_FILES.items():
        if any(_fetch(name, [pattern, index], revision=folder.name).glob(pattern)):
            break
    return folder


@cache
def download_settings(name: str, revision: str | None = None) -> Path:
    """Download a model's config, tokenizer and other settings without its weights, and return its folder."""
    return _fetch(name, list(_SETTINGS_FILES), revision)


def _fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download the files that match `patterns`, and return the folder that they are in."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The library's errors share no base class.
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{name} is no folder here, and Hugging Face did not give it ({cause}). Check the name and the "
            "connection; a gated model needs HF_TOKEN."
        ) from None
