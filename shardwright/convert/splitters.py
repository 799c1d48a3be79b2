"""The well-known ways in which a BPE splits text: a byte-level one's, by llama.cpp's names, and SentencePiece's."""

import json
from typing import Any

from shardwright.data.tokenizer import Tokenizer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the steps of the pre-tokenizer, and whether a word of the vocabulary is taken whole.
_SPLITTERS: dict[tuple[tuple[str | None, ...], bool], str] = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
}
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_SPACE = "\u2581"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_AND_REPLACE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": _SPACE}, _REPLACE]}


def sentencepiece_adds_space(definition: dict[str, Any]) -> bool | None:
    """Whether it puts a space before a text. None unless it encodes as SentencePiece's BPE with byte fallback does."""
    model, normalizer, first = definition["model"], definition.get("normalizer"), definition.get("pre_tokenizer")
    if not model.get("byte_fallback") or "merges" not in model or not set(BYTE_TOKENS) <= model["vocab"].keys():
        return None
    # SentencePiece joins any two tokens that make a third, so each such pair must be a merge.
    vocabulary, merges = model["vocab"], set(map(tuple, model["merges"]))
    pairs = ((token[:cut], token[cut:]) for token in {"".join(pair) for pair in merges} for cut in range(1, len(token)))
    if any(pair not in merges for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary):
        return None
    if first is None:
        return normalizer == _PREPEND_AND_REPLACE if normalizer in (_PREPEND_AND_REPLACE, _REPLACE) else None
    is_plain = (first["type"], first.get("replacement"), first.get("split"), normalizer) == (
        "Metaspace",
        _SPACE,
        False,
        None,
    )
    return first["prepend_scheme"] != "never" if is_plain else None


def _step(step: dict[str, Any]) -> str | None:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step.get("use_regex", True) else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    if step.get("type") == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex")
    return None


def splitter_of(tokenizer: Tokenizer) -> str | None:
    definition = json.loads(tokenizer.definition)
    model, first = definition["model"], definition.get("pre_tokenizer") or {}
    if "merges" not in model or definition.get("normalizer") not in (None, {"type": "NFC"}):
        return None
    steps = tuple(_step(step) for step in first.get("pretokenizers", [first]))
    return _SPLITTERS.get((steps, model.get("ignore_merges", False)))
