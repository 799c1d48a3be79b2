"""What a tokenizer_config.json changes about the tokenizer.json beside it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers

from shardwright.errors import UserError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def named_token(settings: Mapping[str, Any], key: str, where: object) -> str | None:
    """Return the token that a setting such as `eos_token` names, as text or as an object with a `content`."""
    entry = settings.get(key)
    token = entry.get("content", entry) if isinstance(entry, dict) else entry
    if token is not None and not isinstance(token, str):
        raise UserError(f"{key} in {where} is {json.dumps(entry)}. Give the text of one token.")
    return token


def apply_settings(definition: str, settings: Mapping[str, Any], where: str) -> str:
    """Return the definition that gives transformers' ids. It is the same text, unless the settings add tokens."""
    parsed = json.loads(definition)
    adds_space = settings.get("add_prefix_space")
    if isinstance(adds_space, bool) and _adds_prefix_space(parsed) not in (None, adds_space):
        raise UserError(
            f"add_prefix_space is {json.dumps(adds_space)} in {where}, and tokenizer.json does the opposite, so the "
            "ids depend on what loads it. Make both say what the model was trained with."
        )
    present = {token["id"]: token for token in parsed.get("added_tokens", [])}
    listed = {number: present.get(number, {}) | token for number, token in _listed_tokens(settings, where).items()}
    if all(present.get(number) == token for number, token in listed.items()):
        return definition
    parsed["added_tokens"] = [
        dict.fromkeys(_FLAGS, False) | {"normalized": not token.get("special")} | token
        for _, token in sorted((present | listed).items())
    ]
    definition = json.dumps(parsed)
    backend = tokenizers.Tokenizer.from_str(definition)
    for token in (*present.values(), *listed.values()):
        if backend.token_to_id(token["content"]) != token["id"]:
            raise UserError(
                f"added_tokens_decoder in {where} does not fit tokenizer.json: {token['content']!r} cannot have the "
                f"id {token['id']}. Take both files from one model."
            )
    return definition


def _listed_tokens(settings: Mapping[str, Any], where: str) -> dict[int, dict[str, Any]]:
    """Return the settings' added tokens by id, in the form that tokenizer.json has them."""
    try:
        return {
            int(number): {"id": int(number), "content": str(token["content"])}
            | {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
            for number, token in (settings.get("added_tokens_decoder") or {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"added_tokens_decoder in {where} does not map ids to tokens. Download it again.") from None


def _adds_prefix_space(definition: Mapping[str, Any]) -> bool | None:
    """Tell whether a tokenizer puts a space before a text, or return None if it has no such choice."""
    choices = [*_prefix_choices(definition.get("normalizer")), *_prefix_choices(definition.get("pre_tokenizer"))]
    return any(choices) if choices else None


def _prefix_choices(step: Mapping[str, Any] | None) -> Iterator[bool]:
    """Yield whether a normalizer or pre-tokenizer, and those nested in it, add a prefix space."""
    step = step or {}
    if step.get("type") in ("ByteLevel", "Metaspace") and "add_prefix_space" in step:
        yield step["add_prefix_space"]
    elif step.get("type") in ("Metaspace", "Prepend"):
        yield step.get("prepend_scheme") != "never"
    for inner in step.get("pretokenizers") or step.get("normalizers") or ():
        yield from _prefix_choices(inner)
