"""Fetching a model by its Hugging Face name. No torch here."""

import re
from functools import cache
from pathlib import Path

from shardwright.convert.hf_config import CONFIG, read_config
from shardwright.errors import UserError

_EXTRAS = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_WEIGHTS = (
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
)


def is_hub_name(source: str) -> bool:
    """OWNER/NAME, unless there is an OWNER here: a slip in runs/NAME is no reason to ask a server."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not Path(source).parent.exists()


def revision_of(folder: Path) -> str | None:
    """The commit that a folder in Hugging Face's cache holds."""
    is_snapshot = folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--")
    return folder.name if is_snapshot else None


@cache
def download(name: str, revision: str | None = None) -> Path:
    """The folder in Hugging Face's cache. It gets no code, and no weights of a model that we would refuse."""
    folder = download_settings(name, revision)
    if not (folder / CONFIG).exists():
        raise UserError(f"{name} on Hugging Face has no {CONFIG}. Give a model in the format of transformers.")
    read_config(folder / CONFIG)
    for patterns in _WEIGHTS:
        if any(_fetch(name, patterns, folder.name).glob(patterns[0])):
            break
    return folder


@cache
def download_settings(name: str, revision: str | None = None) -> Path:
    """The same folder, with all but the weights."""
    return _fetch(name, [CONFIG, "tokenizer.json", "tokenizer_config.json", *_EXTRAS], revision)


def _fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # its errors share no base class
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{name} is no folder here, and Hugging Face did not give it ({cause}). Check the name and the "
            "connection; a gated model needs HF_TOKEN."
        ) from None
