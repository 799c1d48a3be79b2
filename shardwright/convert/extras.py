"""What a Hugging Face folder says about using its model: generation settings, special tokens and chat templates."""

import json
import re
from dataclasses import replace
from typing import Any

from shardwright.convert.hf_config import CONFIG
from shardwright.convert.hub import revision_of
from shardwright.convert.towers import text_config
from shardwright.data.storage import read_file
from shardwright.data.tokenizer import Tokenizer
from shardwright.data.tokenizer_settings import named_token
from shardwright.errors import UserError
from shardwright.files import read_json, write_whole
from shardwright.store.url_path import AnyPath, sorted_by_name
from shardwright.stored.extras import Extras

GENERATION_CONFIG = "generation_config.json"
TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKEN_KEYS = ("bos_token", "pad_token", "unk_token")
# These keys of generation_config.json say nothing about the model.
_IGNORED_KEYS = ("_from_model_config", "transformers_version", "output_attentions", "output_hidden_states", "use_cache")
_DEFAULT_TEMPLATE = "default"
_DEFAULT_TEMPLATE_FILE = "chat_template.jinja"
_TEMPLATES_FOLDER = "additional_chat_templates"


def read_extras(folder: AnyPath, hub_name: str | None, context: int) -> Extras:
    """Read the extras of a Hugging Face folder. `hub_name` is the model's name, if the user asked for it by name."""
    config = _read_settings(folder / CONFIG)
    config = {key: value for key, value in text_config(config).items() if value is not None} | config
    generation = _read_settings(folder / GENERATION_CONFIG)
    return Extras(
        base_model=hub_name or _name_of_folder(folder),
        context=context,
        ids={key: config[key] for key in TOKEN_ID_KEYS if key in config},
        generation={key: value for key, value in generation.items() if key not in _IGNORED_KEYS},
        tokenizer=_read_tokenizer_settings(folder),
        templates=_read_templates(folder),
        revision=revision_of(folder),
    )


def _read_settings(path: AnyPath) -> dict[str, Any]:
    """Read the keys of an optional JSON file that are not null."""
    if not path.is_file():
        return {}
    return {key: value for key, value in read_json(path).items() if value is not None}


def _name_of_folder(folder: AnyPath) -> str:
    """Return OWNER/NAME for a folder in Hugging Face's cache, and the folder's own name for any other."""
    in_cache = re.search(r"/models--([^/]+)--([^/]+)/snapshots/[^/]+$", str(folder))
    return "/".join(in_cache.groups()) if in_cache else folder.name


def _read_tokenizer_settings(folder: AnyPath) -> dict[str, Any]:
    """Read the settings of tokenizer_config.json that a release passes on."""
    path = folder / "tokenizer_config.json"
    settings = _read_settings(folder / "special_tokens_map.json") | _read_settings(path)
    kept: dict[str, Any] = {key: settings[key] for key in ("chat_template", "padding_side") if key in settings}
    for key in _TOKEN_KEYS:
        if token := named_token(settings, key, path):
            kept[key] = token
    return kept


def _read_templates(folder: AnyPath) -> dict[str, str]:
    """Read the chat templates that have files of their own, by name."""
    paths = {path.stem: path for path in sorted_by_name((folder / _TEMPLATES_FOLDER).glob("*.jinja"))}
    if (folder / _DEFAULT_TEMPLATE_FILE).is_file():
        paths[_DEFAULT_TEMPLATE] = folder / _DEFAULT_TEMPLATE_FILE
    return {name: read_file(str(path)).decode("utf-8-sig", "replace") for name, path in paths.items()}


def write_templates(extras: Extras, folder: AnyPath) -> None:
    """Write the chat templates that have files of their own."""
    for name, template in extras.templates.items():
        if "/" in name:
            raise UserError(f"the checkpoint names a chat template {name!r}, which is no file name. Copy it again.")
        path = folder / (_DEFAULT_TEMPLATE_FILE if name == _DEFAULT_TEMPLATE else f"{_TEMPLATES_FOLDER}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        write_whole(path, template)


def unusable_tokens(extras: Extras, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the special tokens that are not among the tokenizer's added tokens, by their keys.

    A release must not name them, because transformers would add them, which would change the token ids.
    """
    added_tokens = {token["content"] for token in json.loads(tokenizer.definition).get("added_tokens", [])}
    return {key: token for key, token in extras.tokenizer.items() if key in _TOKEN_KEYS and token not in added_tokens}


def without_unusable_tokens(extras: Extras, tokenizer: Tokenizer) -> Extras:
    unusable = unusable_tokens(extras, tokenizer)
    return replace(extras, tokenizer={key: value for key, value in extras.tokenizer.items() if key not in unusable})


def chat_templates(extras: Extras) -> list[dict[str, str]]:
    """Return the chat templates as tokenizer_config.json lists them. As in transformers, files take precedence."""
    if extras.templates:
        return [{"name": name, "template": template} for name, template in extras.templates.items()]
    in_config = extras.tokenizer.get("chat_template", [])
    if isinstance(in_config, str):
        return [{"name": _DEFAULT_TEMPLATE, "template": in_config}]
    return in_config


def start_id(tokenizer: Tokenizer) -> int:
    """Return the id to declare as the BOS token, which is the end token if the tokenizer adds no start token."""
    return tokenizer.start_ids[0] if tokenizer.start_ids else tokenizer.end_id


def stop_ids(extras: Extras, tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the tokens that end a generation, starting with the one that ends a document."""
    eos_ids = (extras.ids | extras.generation).get("eos_token_id", [])
    if not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    return list(dict.fromkeys([tokenizer.end_id, *eos_ids]))


def informative_settings(extras: Extras, tokenizer: Tokenizer) -> list[str]:
    """List the names of the extras that say more than the tokenizer does, and that a format may therefore lose."""
    implied_ids = (tokenizer.end_id, [tokenizer.end_id], *tokenizer.start_ids)
    settings = extras.ids | extras.generation
    names = [key for key, value in settings.items() if key not in TOKEN_ID_KEYS or value not in implied_ids]
    if "pad_token" in extras.tokenizer:
        names.append("pad_token")
    if chat_templates(extras):
        names.append("chat template")
    return names
