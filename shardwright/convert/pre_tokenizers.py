"""Recognizing the well-known ways in which a BPE tokenizer splits text: byte-level ones, and SentencePiece's."""

import json
from typing import Any, NamedTuple

from shardwright.data.tokenizer import Tokenizer

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_SPACE = "\u2581"  # SentencePiece writes a space as this character.
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_AND_REPLACE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": _SPACE}, _REPLACE_SPACES]}
# The patterns of Llama 3 and Qwen2 differ only in what stands in for DIGITS.
_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 counts combining marks as letters.
_QWEN3_5_PATTERN = (
    _WORD_PATTERN.replace("DIGITS", r"\p{N}").replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
)


class _ByteLevelScheme(NamedTuple):
    """What distinguishes one byte-level BPE's way of splitting text from another's."""

    steps: tuple[str | None, ...]  # These are the pre-tokenizer's steps, as `_describe_step` gives them.
    ignore_merges: bool  # If this is true, a word that is in the vocabulary is taken whole.


_LLAMA_CPP_NAMES = {
    _ByteLevelScheme(("words",), ignore_merges=False): "gpt-2",
    _ByteLevelScheme(("digits", "words"), ignore_merges=False): "smollm",
    _ByteLevelScheme((_WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), ignore_merges=True): "llama-bpe",
    _ByteLevelScheme((_WORD_PATTERN.replace("DIGITS", r"\p{N}"), "bytes"), ignore_merges=False): "qwen2",
    _ByteLevelScheme((_QWEN3_5_PATTERN, "bytes"), ignore_merges=False): "qwen35",
}


def pre_tokenizer_name(tokenizer: Tokenizer) -> str | None:
    """Return llama.cpp's name for the way a byte-level BPE splits text, or None if it is not a known one."""
    definition = json.loads(tokenizer.definition)
    bpe = definition["model"]
    if "merges" not in bpe or definition.get("normalizer") not in (None, {"type": "NFC"}):
        return None
    pre_tokenizer = definition.get("pre_tokenizer") or {}
    steps = tuple(_describe_step(step) for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]))
    return _LLAMA_CPP_NAMES.get(_ByteLevelScheme(steps, bpe.get("ignore_merges", False)))


def _describe_step(step: dict[str, Any]) -> str | None:
    """Describe one step of a pre-tokenizer by a word or by its regular expression. An unknown one gives None."""
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step.get("use_regex", True) else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    if step.get("type") == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex")
    return None


def sentencepiece_adds_space(definition: dict[str, Any]) -> bool | None:
    """Tell whether a tokenizer.json puts a space before a text.

    The result is None unless the tokenizer encodes as SentencePiece's BPE with byte fallback does.
    """
    if not _merges_like_sentencepiece(definition["model"]):
        return None
    normalizer = definition.get("normalizer")
    pre_tokenizer = definition.get("pre_tokenizer")
    if pre_tokenizer is None:
        if normalizer not in (_PREPEND_AND_REPLACE, _REPLACE_SPACES):
            return None
        return normalizer == _PREPEND_AND_REPLACE
    only_replaces_spaces = (
        normalizer is None
        and pre_tokenizer["type"] == "Metaspace"
        and pre_tokenizer.get("replacement") == _SPACE
        and pre_tokenizer.get("split") is False
    )
    if not only_replaces_spaces:
        return None
    return pre_tokenizer["prepend_scheme"] != "never"


def _merges_like_sentencepiece(bpe: dict[str, Any]) -> bool:
    """Tell whether a BPE falls back on bytes, and merges any two tokens that make a third, as SentencePiece does."""
    if not bpe.get("byte_fallback") or "merges" not in bpe or not set(BYTE_TOKENS) <= bpe["vocab"].keys():
        return False
    vocabulary = bpe["vocab"]
    merges = set(map(tuple, bpe["merges"]))
    for token in {"".join(pair) for pair in merges}:
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in vocabulary and right in vocabulary and (left, right) not in merges:
                return False
    return True
