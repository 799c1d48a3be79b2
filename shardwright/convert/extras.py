"""What a Hugging Face folder says about using its model: generation settings, special tokens, a chat template."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwright.convert.hf_config import CONFIG
from shardwright.convert.hub import revision_of
from shardwright.data.storage import read_file
from shardwright.data.tokenizer import Tokenizer
from shardwright.data.tokenizer_settings import named_token
from shardwright.errors import UserError
from shardwright.files import read_json, write_whole
from shardwright.stored.extras import Extras

GENERATION = "generation_config.json"
IDS, _TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id"), ("bos_token", "pad_token", "unk_token")
_BOOKKEEPING = ("_from_model_config", "transformers_version", "output_attentions", "output_hidden_states", "use_cache")
_DEFAULT, _DEFAULT_FILE, _OTHERS = "default", "chat_template.jinja", "additional_chat_templates"


def read_extras(folder: Path, name: str | None, context: int) -> Extras:
    """`name` is the model's on Hugging Face, if it was asked for by that."""
    config, generation = _values(folder / CONFIG), _values(folder / GENERATION)
    settings = _values(folder / "special_tokens_map.json") | _values(folder / "tokenizer_config.json")
    tokens = {key: named_token(settings, key, folder / "tokenizer_config.json") for key in _TOKENS}
    files = {path.stem: path for path in sorted(folder.glob(f"{_OTHERS}/*.jinja"))}
    if (folder / _DEFAULT_FILE).is_file():
        files[_DEFAULT] = folder / _DEFAULT_FILE
    cached = re.search(r"/models--([^/]+)--([^/]+)/snapshots/[^/]+$", str(folder))
    return Extras(
        name or ("/".join(cached.groups()) if cached else folder.name),
        context,
        {key: config[key] for key in IDS if key in config},
        {key: value for key, value in generation.items() if key not in _BOOKKEEPING},
        {key: settings[key] for key in ("chat_template", "padding_side") if key in settings}
        | {key: token for key, token in tokens.items() if token},
        {key: read_file(str(path)).decode("utf-8-sig", "replace") for key, path in files.items()},
        revision_of(folder),
    )


def usable(extras: Extras, tokenizer: Tokenizer) -> tuple[Extras, list[str]]:
    """And what to tell. To name a token that is no added one would make transformers add it, and so change the ids."""
    added = {token["content"] for token in json.loads(tokenizer.definition).get("added_tokens", [])}
    unusable = {key: token for key, token in extras.tokenizer.items() if key in _TOKENS and token not in added}
    lines = [
        f"The source's {key} {token!r} is dropped: it is no added token of tokenizer.json"
        for key, token in unusable.items()
    ]
    return replace(extras, tokenizer={k: v for k, v in extras.tokenizer.items() if k not in unusable}), lines


def write_templates(extras: Extras, folder: Path) -> None:
    for name, template in extras.templates.items():
        if "/" in name:
            raise UserError(f"the checkpoint names a chat template {name!r}, which is no file name. Copy it again.")
        path = folder / (_DEFAULT_FILE if name == _DEFAULT else f"{_OTHERS}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        write_whole(path, template)


def chat_templates(extras: Extras) -> list[dict[str, str]]:
    """In the form of tokenizer_config.json's list. As in transformers, files of their own come first."""
    listed = extras.tokenizer.get("chat_template", [])
    own = extras.templates or ({_DEFAULT: listed} if isinstance(listed, str) else {})
    return [{"name": name, "template": template} for name, template in own.items()] or listed


def stop_ids(extras: Extras, tokenizer: Tokenizer) -> list[int]:
    """The end of a document, and then the other tokens that end a generation."""
    stops = (extras.ids | extras.generation).get("eos_token_id", [])
    return list(dict.fromkeys([tokenizer.end_id, *(stops if isinstance(stops, list) else [stops])]))


def described(extras: Extras, tokenizer: Tokenizer) -> list[str]:
    """Those that say more than the tokenizer does."""
    usual = (tokenizer.end_id, [tokenizer.end_id], *tokenizer.start_ids)
    names = [key for key, value in (extras.ids | extras.generation).items() if key not in IDS or value not in usual]
    return names + ["pad_token"] * ("pad_token" in extras.tokenizer) + ["chat template"] * bool(chat_templates(extras))


def _values(path: Path) -> dict[str, Any]:
    return {key: value for key, value in read_json(path).items() if value is not None} if path.is_file() else {}
